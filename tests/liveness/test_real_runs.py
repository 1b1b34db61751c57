"""The analyses on what the observer really records."""

import pytest
import torch

import graphtrack
from graphtrack.observe import merge
from graphtrack.observe.observer import Observer
from graphtrack.observe.recorder import Recorder


def record(step):
    recorder = Recorder()
    with Observer(recorder):
        result = step()
    return merge.liveness([recorder], {"result": result})


def test_a_dump_names_the_variable_that_pins_a_storage(device, tmp_path):
    def step():
        scores = torch.full((1024,), 2.0, device=device)
        return {"tail": scores[:0], "first": (scores + 1)[0], "total": scores.sum()}

    record(step).save(tmp_path / "run.json")
    run = graphtrack.load(tmp_path / "run.json")
    (pinned,) = run.pinned_by_empty_views()
    assert (pinned.nbytes, run.peak_nbytes) == (4096, 2 * 4096 + 4)
    assert [reason.holder.path for reason in run.why_alive(pinned)] == ["result['tail']"]
    assert [pin.reachable_nbytes for pin in run.pins()] == [0, 4]
    assert [op.name for op in run.uses(pinned).readers] == ["aten.add.Tensor", "aten.sum.default"]


def test_a_blob_over_a_tensor_adds_nothing_to_the_peak_and_keeps_the_tensor_alive(device):
    def step():
        owner = torch.zeros(1024, device=device)
        return graphtrack.from_blob(owner.data_ptr(), [512], dtype=torch.float32, device=device, owner=owner).add_(1)

    run = record(step)
    owner, blob = run.storages
    assert run.peak_nbytes == 4096
    assert ("result", blob) in [(reason.holder.path, reason.storage) for reason in run.why_alive(owner)]


def resnet18():
    model = pytest.importorskip("torchvision").models.resnet18().eval()
    return torch.no_grad()(lambda: model(torch.zeros(1, 3, 64, 64)))


def transformer_training():
    layer = torch.nn.TransformerEncoderLayer(32, 4, 128, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 4)
    return lambda: model(torch.ones(2, 24, 32)).square().mean().backward()


def residual_blocks_with_a_large_leftover():
    """One pass, largest first, ends 5.9% above the bound on this."""
    up, down = torch.ones(64, 256), torch.ones(256, 64)

    def step():
        x = torch.ones(512, 64)
        for index in range(12):
            x = x + (x @ up).relu() @ down
            if index == 1:
                scores = x @ x.T
        return x, scores

    return step


@pytest.mark.parametrize("build", [resnet18, transformer_training, residual_blocks_with_a_large_leftover])
def test_a_models_plan_is_within_5_percent_of_the_bytes_alive_at_once(build):
    run = record(build())
    plan = run.plan()
    planned = [run.storage(key) for key in plan.offsets]
    alive = ([s for s in planned if s.born <= at.born and (s.died is None or at.born < s.died)] for at in planned)
    assert plan.nbytes <= 1.05 * max(sum(storage.nbytes for storage in storages) for storages in alive)
    assert len(planned) > 40
