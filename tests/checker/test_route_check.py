"""The check of many deep paths by their words of memory, which starts after a few replays."""

import types

import pytest
import torch
from torch import nn

import graphtrack
from graphtrack.checker import route_check

from .programs import full, graphed

pytestmark = pytest.mark.cuda


def layer():
    module = nn.Module()
    module.weight, module.state = nn.Parameter(full(1, 4)), types.SimpleNamespace(caches=[{"keys": full(1, 4)}])
    return module


CHANGES = {
    "parameter": lambda model: setattr(model[7], "weight", nn.Parameter(full(2, 4))),
    "data": lambda model: setattr(model[7].weight, "data", full(2, 4)),
    "move": lambda model: model[7].weight.untyped_storage().resize_(1 << 16),
    "module": lambda model: model.__setitem__(7, layer()),
    "table": lambda model: vars(model[7]).update(_parameters=dict(layer()._parameters)),
    "dict": lambda model: setattr(model[7], "__dict__", vars(layer())),
    "attribute": lambda model: setattr(model[7].state, "caches", layer().state.caches),
    "item": lambda model: model[7].state.caches.insert(0, {"keys": full(2, 4)}),
    "entry": lambda model: model[7].state.caches[0].update(keys=full(2, 4)),
    "first hop": lambda model: vars(model).update(_modules=model._modules | {"7": layer()}),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=list(CHANGES))
def test_a_change_at_any_depth_is_found_and_an_idle_one_is_not(change, monkeypatch):
    model, compared, compare = nn.ModuleList(layer() for _ in range(20)), [], route_check.is_unchanged
    monkeypatch.setattr(route_check, "is_unchanged", lambda words: (compared.append(compare(words)), compared[-1])[1])
    with graphtrack.track(), torch.no_grad():
        graph, _ = graphed(lambda: torch.cat([t + 1 for m in model for t in (m.weight, m.state.caches[0]["keys"])]))
        for step in range(48):
            if step == 8:
                model[3].state.note = step
            model.steps = step
            graph.replay()
        assert compared[-1]
        _kept = [tensor.detach() for tensor in (model[7].weight, model[7].state.caches[0]["keys"])]
        change(model)
        with pytest.raises(graphtrack.HazardError, match=r"model\[7\]"):
            graph.replay()
