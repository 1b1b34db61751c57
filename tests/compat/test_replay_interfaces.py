"""The private torch and CPython interfaces that replay rests on. Each test fails if one of them changes."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.multiprocessing import reductions
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import graphtrack
from graphtrack import compat
from graphtrack.compat import (
    autograd,
    container_layout,
    dynamo,
    graphs,
    modes,
    nn_modules,
    object_layout,
    schemas,
    storage_swap,
)
from graphtrack.compat.address_space import MEMORY, WORD
from graphtrack.replay.runtime.cuda import live_blocks

aten = torch.ops.aten


@pytest.mark.parametrize("version", ["2.10.0+cpu", "2.17.0a0+git1"])
def test_a_torch_outside_the_range_gets_a_warning(version):
    compat.check_version("2.11.0+cu130")
    compat.check_version("2.16.0+cu132")
    with pytest.warns(graphtrack.GraphtrackWarning, match="2.11 to 2.16"):
        compat.check_version(version)


def test_the_witness_words_are_found_and_ignore_what_changes_no_guard():
    layout, tensor = object_layout.layout(), torch.ones(3, 4)
    words = [address // WORD - 1 for stage in layout.tensor_words(tensor) for address in stage]
    before = MEMORY[words].tolist()
    alias = tensor.add_(1)[1:]
    assert MEMORY[words].tolist() == before
    tensor.data = alias
    assert MEMORY[words[:-1]].tolist() != before[:-1]


def test_a_tensor_layout_that_hides_a_change_is_refused_with_a_warning(monkeypatch):
    found = object_layout.layout()
    monkeypatch.setattr(object_layout, "_find_layout", lambda: dataclasses.replace(found, strides=found.sizes))
    with pytest.warns(graphtrack.GraphtrackWarning, match="keeps tensors in memory"):
        assert object_layout.layout.__wrapped__() is None


@torch.no_grad()
@pytest.mark.parametrize("missing", [(object_layout, "layout", lambda: None), (container_layout, "LAYOUT", None)])
def test_guards_work_without_witness_words(monkeypatch, missing):
    monkeypatch.setattr(*missing)
    function, x = graphtrack.capture(net := nn.Linear(2, 2)), torch.ones(2)
    for step in range(8):
        if step == 4:
            old, net.weight.data = net.weight.data, net.weight.data + 1
        assert torch.equal(function(x), net(x))
    assert (function.stats.captures, old.shape) == (2, (2, 2))


def test_the_tensor_check_sees_layout_but_not_address():
    check = dynamo.tensor_check([torch.ones(1, 4, 2)])
    assert check(torch.ones(3, 4, 2)[1::5])
    others = torch.ones(1, 2, 4).mT, torch.ones(1, 4, 2).double(), torch.ones(1, 4, 2).requires_grad_(), 1.0
    assert not any(map(check, others))
    one, pair = torch.ones(2), dynamo.tensor_check([torch.ones(2), torch.ones(2)])
    assert pair(one, one.detach()) and not pair(one, one)


def test_the_global_check_and_the_getters_see_modes():
    check, before = dynamo.global_state_check(), [getter() for getter in modes.ALL.values()]
    math = nn.attention.sdpa_kernel(nn.attention.SDPBackend.FLASH_ATTENTION)
    for mode, is_global in ((torch.no_grad(), True), (torch.autocast("cpu"), True), (math, False)):
        with mode:
            assert check() is not is_global
            assert [getter() for getter in modes.ALL.values()] != before
    assert check()


def test_checkpoints_hooks_are_recognised_in_both_passes():
    seen = []

    def function(x):
        seen.append(autograd.checkpoint_of(modes.saved_tensor_hooks()[0]))
        return x.sin()

    checkpoint(function, torch.ones(2, requires_grad=True), use_reentrant=False).sum().backward()
    assert seen == [(seen[0][0], False), (seen[0][0], True)]
    with torch.autograd.graph.save_on_cpu():
        assert autograd.checkpoint_of(modes.saved_tensor_hooks()[0]) is None


def test_histories_versions_and_hooks():
    leaf = torch.ones(2, requires_grad=True)
    loss = leaf.sin().sum()
    assert [autograd.leaf_of(node) is leaf for node in autograd.nodes_behind(loss.grad_fn)] == [False, False, True]
    assert not autograd.is_spent(loss) and not autograd.is_hooked(loss)
    loss.register_hook(lambda grad: kept.append(autograd.keeps_graph()))
    kept = []
    loss.backward(retain_graph=True), loss.backward()
    assert autograd.is_spent(loss) and autograd.is_hooked(loss) and kept == [True, False]
    autograd.bump_versions((leaf,))
    assert autograd.version(leaf) == 1


def test_modules_keep_their_hooks_where_we_look():
    module = nn.Identity()
    assert vars(module).keys() >= nn_modules.BOOKKEEPING and not nn_modules.has_hooks(module)
    module.register_forward_hook(print)
    with nn.modules.module.register_module_forward_hook(print):
        assert nn_modules.has_hooks(module) and any(nn_modules.global_hooks().values())


def test_operators_are_classified_and_out_variants_give_the_same_bits():
    assert schemas.is_random(aten.rand.default) and schemas.has_dynamic_shape(aten.nonzero.default)
    assert schemas.reads_to_host(aten.equal.default) and schemas.changes_metadata(aten.t_.default)
    x, image, channel = torch.randn(5, 5), torch.randn(2, 3, 6, 6), torch.rand(3)
    calls = [(aten.relu.default, [x]), (aten.mul.Tensor, [x, 3]), (aten._softmax.default, [x, 1, False])]
    for batch in (image, image.to(memory_format=torch.channels_last), image[:, :, ::2], image.mT, image.bfloat16()):
        calls.append((aten.max_pool2d_with_indices.default, [batch, [2, 2]]))
        calls.append((aten.native_batch_norm.default, [batch, channel, None, channel, channel, False, 0.1, 1e-5]))
    for op, args in calls:
        (function, names), expected = schemas.out_variant(op, args), tree_leaves(op(*args))
        outs = [torch.empty_like(result) for result in expected]
        function(*args, **dict(zip(names, outs, strict=True)))
        assert all(map(torch.equal, outs, expected))
    assert schemas.out_variant(aten.native_batch_norm.default, [image, *[None] * 4, True, 0.1, 1e-5]) is None


def test_views_follow_an_exchange_of_addresses(device):
    one, other = torch.zeros(4, device=device), torch.ones(4, device=device)
    view, address = one[2:], other.data_ptr()
    assert storage_swap.can_exchange()
    storage_swap.exchange_addresses(one.untyped_storage(), other.untyped_storage())
    assert (one.data_ptr(), view.tolist()) == (address, [1, 1])


def test_an_export_holds_a_storage_in_cpp_and_a_view_does_not(device):
    tensor = torch.zeros(4, device=device)
    storage, views = tensor.untyped_storage(), [tensor[1:], tensor.detach()]
    assert not storage_swap.is_held_in_cpp([storage], [tensor])
    for export in (torch.from_dlpack, torch.utils.dlpack.to_dlpack):
        for source in (tensor, *views):
            exported = export(source)
            assert storage_swap.is_held_in_cpp([storage], [tensor])
            del exported
    assert not storage_swap.is_held_in_cpp([storage], [])


def test_a_storage_that_was_sent_to_another_process_is_shared(device):
    tensor = torch.zeros(4, device=device)
    assert not storage_swap.is_shared(tensor.untyped_storage())
    try:
        _, (*_, counter, offset, _, _) = reductions.reduce_tensor(tensor) if tensor.is_cuda else (0, [0] * 4)
    except RuntimeError:
        pytest.skip("needs CUDA IPC")
    assert storage_swap.is_shared(tensor.share_memory_().untyped_storage())
    if tensor.is_cuda:
        torch.UntypedStorage._release_ipc_counter(counter, offset, device=device)  # as the receiver would


@pytest.mark.cuda
def test_a_private_stream_is_none_of_torchs():
    private = graphs.private_stream(torch.device("cuda", 0)).cuda_stream
    assert private not in {torch.cuda.Stream(priority=p).cuda_stream for p in (0, -1) for _ in range(40)}


@pytest.mark.cuda
def test_a_pool_goes_back_to_an_earlier_state_and_its_blocks_get_owners():
    device, graph = torch.device("cuda", 0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kept = torch.ones(100, device=device)
    blocks, state = live_blocks(graph.pool()), graphs.pool_state(device, graph.pool())
    assert blocks == {kept.data_ptr(): 400}
    del kept
    owners = graphs.restore_pool(device, state, blocks)
    assert live_blocks(graph.pool()).keys() == blocks.keys() == owners.keys()
    del owners
    assert not live_blocks(graph.pool())
