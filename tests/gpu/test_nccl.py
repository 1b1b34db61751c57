"""Two real ranks, each a process that runs this file. With one GPU they share it, and talk over the loopback."""

import datetime
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import graphtrack

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not (dist.is_available() and dist.is_nccl_available()), reason="needs NCCL"),
]

NO_NCCL = 77


def _step(x):
    total, gathered = x * 2, x.new_empty(2 * len(x))
    work = dist.all_gather_into_tensor(gathered, x, async_op=True)
    dist.all_reduce(total)
    work.wait()
    collectives = torch.ops._c10d_functional
    return total, gathered, collectives.wait_tensor(collectives.all_reduce(x, "max", dist.group.WORLD.group_name))


def _rank(rank, store, ending):
    torch.cuda.set_device(rank % torch.cuda.device_count())
    try:
        backend = None if ending == "destroy" else "nccl"
        dist.init_process_group(backend, f"file://{store}", datetime.timedelta(seconds=60), world_size=2, rank=rank)
        dist.all_reduce(torch.ones(1, device="cuda"))
    except RuntimeError as error:
        print(error, flush=True)
        os._exit(NO_NCCL)

    step = graphtrack.capture(_step, strict=True)
    for at in range(5):
        shares = [torch.full((8,), at + 10.0 * other, device="cuda") for other in range(2)]
        torch.testing.assert_close(step(shares[rank]), (2 * sum(shares), torch.cat(shares), shares[1]))
        if (rank, at) == (0, 2):
            larger = graphtrack.capture(lambda x: x[:1].expand(1 << 24).sin().sum(), strict=True)
            larger(shares[0]), larger(shares[0])
    assert (step.stats.captures, step.stats.replays) == (1, 4), step.explain()
    if ending == "destroy":
        dist.destroy_process_group()
    elif ending == "abort":
        dist.distributed_c10d._abort_process_group()
    return step


@pytest.mark.parametrize("ending", ["destroy", "abort", "exit"])
def test_ranks_replay_one_capture_and_end_with_their_graphs_alive(tmp_path, ending):
    ranks = []
    for rank in range(2):
        environment = os.environ | {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        if torch.cuda.device_count() < 2:  # NCCL refuses two ranks on one GPU of one host
            environment["NCCL_HOSTID"] = f"rank{rank}"
        ranks.append(
            subprocess.Popen([sys.executable, __file__, str(rank), tmp_path / "store", ending], env=environment)
        )
    try:
        codes = [rank.wait(timeout=120) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    if NO_NCCL in codes:
        pytest.skip("needs a device on which plain NCCL works")
    assert codes == [0, 0]


if __name__ == "__main__":
    alive = _rank(int(sys.argv[1]), *sys.argv[2:])
