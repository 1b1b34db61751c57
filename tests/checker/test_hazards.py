"""Each program has one hazard, which `bug=False` removes. Without it the program must equal its untracked self."""

import collections
import contextlib
import copy
import dataclasses
import functools
import sys
import threading
import types

import pytest
import torch
from torch import nn

import graphtrack

from .programs import N, full, graphed

pytestmark = pytest.mark.cuda

if torch.cuda.is_available():
    import triton
    import triton.language as tl

    @triton.jit
    def add_one(out, source, BLOCK: tl.constexpr):
        at = tl.arange(0, BLOCK)
        tl.store(out + at, tl.load(source + at) + 1)

    @triton.jit
    def add_one_at_address(out, address, BLOCK: tl.constexpr):
        at = tl.arange(0, BLOCK)
        tl.store(out + at, tl.load(address.to(tl.pointer_type(tl.float32)) + at) + 1)


PROGRAMS = []
GLOBAL_SCALE = None
HIDDEN = types.SimpleNamespace()


def hazard(kind, *culprits):
    def register(program):
        PROGRAMS.append(pytest.param(program, kind, culprits, id=program.__name__))
        return program

    return register


def alias_of(tensor):
    storage = torch._C._construct_storage_from_data_pointer(tensor.data_ptr(), tensor.device, tensor.nbytes)
    return tensor.new_empty(0).set_(storage)


def linear():
    torch.manual_seed(0)
    return nn.Linear(N, N).cuda().requires_grad_(False)


@torch.library.custom_op("tracking_tests::add_hidden", mutates_args=())
def add_hidden(x: torch.Tensor) -> torch.Tensor:
    return x + HIDDEN.cache


@hazard("freed", "static_input")
def a_variable_is_assigned_where_it_should_be_copied_into(bug):
    static_input = full(1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = static_input * 2
    static_input = full(5) if bug else static_input.copy_(full(5))
    graph.replay()
    return y


@hazard("freed", "tables['rope']")
def a_whole_dict_is_dropped(bug):
    tables = {"rope": full(2)}
    graph, y = graphed(lambda: tables["rope"] + 1)
    if bug:
        tables = None
    graph.replay()
    return y


@hazard("freed", "state.w")
def a_new_tensor_lands_on_the_address_of_the_freed_one(bug):
    state = types.SimpleNamespace(w=full(2))
    graph, y = graphed(lambda: state.w + 1)
    graph.replay()
    if bug:
        state.w = None
        state.w = full(3)
    graph.replay()
    return y


@hazard("freed", "model.weight", "model.bias")
def a_module_is_cast(bug):
    model, x = linear(), full(1)
    graph, y = graphed(model, x)
    model.to(torch.float16 if bug else torch.float32)
    graph.replay()
    return y


@hazard("freed", "model.weight.grad")
def gradients_are_set_to_none(bug):
    model = linear()
    model.weight.grad = torch.ones_like(model.weight)
    graph, _ = graphed(lambda: model.weight.sub_(model.weight.grad))
    model.zero_grad(set_to_none=bug)
    graph.replay()
    return model.weight


@hazard("freed", "state.hidden")
def state_is_replaced_during_the_capture(bug):
    state = types.SimpleNamespace(hidden=full(1))

    def step():
        state.hidden = state.hidden + 1 if bug else state.hidden.add_(1)

    graph, _ = graphed(step)
    graph.replay()
    return state.hidden


@hazard("freed", "log.slot", "would write")
def a_tensor_that_is_only_written_is_freed(bug):
    log, x = types.SimpleNamespace(slot=full(0)), full(1)
    graph, _ = graphed(lambda: log.slot.copy_(x).sum())
    if bug:
        del log.slot
    graph.replay()
    return x


@hazard("freed", "HIDDEN.cache")
def a_custom_operator_reads_a_tensor_that_it_was_not_given(bug):
    HIDDEN.cache, x = full(2), full(1)
    graph, y = graphed(add_hidden, x)
    if bug:
        HIDDEN.cache = None
    graph.replay()
    return y


@hazard("freed", "op.table")
def a_kernel_gets_an_address_as_an_integer(bug):
    op, y = types.SimpleNamespace(table=full(2)), full(0)
    add_one_at_address[(1,)](y, op.table.data_ptr(), BLOCK=N)
    graph, _ = graphed(lambda: add_one_at_address[(1,)](y, op.table.data_ptr(), BLOCK=N))
    if bug:
        del op.table
    graph.replay()
    return y


@hazard("freed", "op.table")
def a_precompiled_kernel_reads_a_freed_tensor(bug):
    op, y = types.SimpleNamespace(table=full(2)), full(0)
    compiled = add_one[(1,)](y, op.table, BLOCK=N)
    graph, _ = graphed(lambda: compiled[(1, 1, 1)](y, op.table, N))
    if bug:
        del op.table
    graph.replay()
    return y


@hazard("freed", "layer.scale")
def a_compiled_callee_reads_a_freed_tensor(bug):
    layer, x = types.SimpleNamespace(scale=full(2)), full(1)
    step = torch.compile(lambda x, scale: x * scale + 1)
    step(x, layer.scale)
    graph, y = graphed(lambda: step(x, layer.scale))
    if bug:
        del layer.scale
    graph.replay()
    return y


@hazard("freed", "ctx.saved")
def only_the_backward_pass_reads_the_freed_tensor(bug):
    ctx, x = types.SimpleNamespace(saved=full(3)), full(1).requires_grad_()

    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, grad: grad * ctx.saved)

    graph, (grad,) = graphed(lambda: torch.autograd.grad(Scale.apply(x).sum(), x))
    if bug:
        del ctx.saved
    graph.replay()
    return grad


@hazard("freed", "model.weight")
def a_wrapped_module_runs_inside_the_capture(bug):
    model, x = linear(), full(1)
    wrapped = graphtrack.capture(lambda x: model(x))
    for _ in range(3):
        wrapped(x)
    graph, y = graphed(wrapped, x)
    if bug:
        del model.weight
    graph.replay()
    return y


@hazard("freed", "model.weight.to(torch.bfloat16)", "cache_enabled=False")
def a_cast_from_autocasts_cache_is_dropped(bug):
    model, x = linear().requires_grad_(), full(1)
    with torch.autocast("cuda", torch.bfloat16, cache_enabled=bug):
        model(x)
        graph, y = graphed(lambda: model(x).detach())
    graph.replay()
    return y


@hazard("freed", "host.result")
def a_pinned_target_is_freed(bug):
    host, x = types.SimpleNamespace(result=torch.zeros(N, pin_memory=True)), full(1)
    graph, _ = graphed(lambda: host.result.copy_(x, non_blocking=True).shape)
    if bug:
        del host.result
    graph.replay()
    return x


@hazard("freed", "host.ring")
def the_owner_of_a_pinned_blob_is_freed(bug):
    host, x = types.SimpleNamespace(ring=torch.ones(N).pin_memory()), full(0)
    blob = graphtrack.from_blob(host.ring.data_ptr(), (N,), dtype=torch.float32)
    graph, _ = graphed(lambda: x.copy_(blob, non_blocking=True))
    if bug:
        del host.ring
    else:
        blob = None
    graph.replay()
    return x


@hazard("freed", "engine.arena")
def the_owner_of_a_blob_is_freed(bug):
    engine = types.SimpleNamespace(arena=full(2, 4 * N))
    blob = graphtrack.from_blob(engine.arena.data_ptr() + 4 * N, (N,), dtype=torch.float32, device="cuda")
    graph, y = graphed(lambda: blob + 1)
    if bug:
        del engine.arena
    else:
        blob = None
    graph.replay()
    return y


@hazard("freed", "engine.blob")
def a_blobs_deleter_has_run(bug):
    arena, engine = full(2), types.SimpleNamespace()
    deleter = (lambda _: None) if bug else None
    engine.blob = graphtrack.from_blob(arena.data_ptr(), (N,), dtype=torch.float32, device="cuda", deleter=deleter)
    graph, y = graphed(lambda: engine.blob + 1)
    del engine.blob
    graph.replay()
    return y


@hazard("freed", "foreign")
def the_driver_takes_back_memory_under_a_live_alias(bug):
    from cuda.bindings import driver

    full(0)
    _, address = driver.cuMemAlloc(4 * N)
    foreign = graphtrack.from_blob(int(address), (N,), dtype=torch.float32, device="cuda").fill_(2)
    graph, y = graphed(lambda: foreign + 1)
    if bug:
        driver.cuMemFree(address)
    else:
        foreign = None
    graph.replay()
    torch.cuda.synchronize()
    driver.cuMemFree(address)
    return y


@hazard("freed", "stage.hidden", "a graph that is gone")
def another_graphs_output_goes_with_its_pool(bug):
    stage, x = types.SimpleNamespace(), full(1)
    first, stage.hidden = graphed(lambda: x + 1)
    second, y = graphed(lambda: stage.hidden * 2)
    first.replay()
    del stage.hidden
    if bug:
        del first
    second.replay()
    return y


@hazard("freed", "stage.weak", "a graph that is gone")
def an_alias_outlives_the_pool_that_it_points_into(bug):
    stage, x = types.SimpleNamespace(), full(1)
    first, hidden = graphed(lambda: x + 1)
    stage.weak = alias_of(hidden)
    second, y = graphed(lambda: stage.weak * 2)
    first.replay()
    del first
    if bug:
        del hidden
    second.replay()
    return y


@hazard("moved", "model.weight", "resize_(0)")
def a_shard_is_released(bug):
    model, x = linear(), full(1)
    graph, y = graphed(model, x)
    graph.replay()
    if bug:
        model.weight.untyped_storage().resize_(0)
    graph.replay()
    return y


@hazard("moved", "state.scratch", "out=state.scratch")
def an_out_argument_grows(bug):
    state = types.SimpleNamespace(scratch=full(2))
    graph, y = graphed(lambda: state.scratch + 1)
    state.scratch.resize_(0)
    torch.add(full(1, 64 * N if bug else N), 1, out=state.scratch)
    graph.replay()
    return y


@hazard("moved", "state.scratch", "resize_")
def a_workspace_grows_during_the_capture(bug):
    state = types.SimpleNamespace(scratch=full(2))

    def step():
        y = state.scratch + 1
        state.scratch.resize_(64 * N if bug else N).fill_(3)
        return y

    graph, y = graphed(step)
    graph.replay()
    return y


@hazard("moved", "logits")
def an_output_is_resized(bug):
    x = full(1)
    graph, logits = graphed(lambda: x + 1)
    graph.replay()
    logits.resize_(64 * N if bug else N)
    graph.replay()
    return logits


@hazard("rebound", "GLOBAL_SCALE", "`old`")
def a_global_is_rebound(bug):
    global GLOBAL_SCALE
    old = GLOBAL_SCALE = full(2)
    graph, y = graphed(lambda: GLOBAL_SCALE + 1)
    GLOBAL_SCALE = full(3) if bug else old.fill_(3)
    graph.replay()
    return y


@hazard("rebound", "caches[1]", "spare[0]")
def a_list_entry_is_rebound(bug):
    caches = [full(1), full(2)]
    graph, y = graphed(lambda: sum(caches))
    graph.replay()
    spare = [caches[1]]
    caches[1] = full(3) if bug else caches[1].view(N)
    graph.replay()
    return y, spare


@hazard("rebound", "buffers[8]")
def an_entry_with_a_computed_key_is_rebound(bug):
    buffers, size = collections.defaultdict(list, {8: full(1), 16: full(2)}), 8
    graph, y = graphed(lambda: buffers[size] + 1)
    old = buffers[8]
    buffers[8 if bug else 16] = full(3)
    graph.replay()
    return y, old


@hazard("rebound", "engine.model.weight")
def an_object_on_the_way_is_replaced(bug):
    model, x = linear(), full(1)
    engine = types.SimpleNamespace(model=model)
    graph, y = graphed(lambda: engine.model(x))
    engine.model = linear() if bug else model
    graph.replay()
    return y


@hazard("rebound", "model[1].weight")
def weights_are_loaded_by_assignment(bug):
    model, x = nn.Sequential(nn.ReLU(), linear()), full(1)
    graph, y = graphed(model, x)
    before = model.state_dict()
    model.load_state_dict({name: value * 2 for name, value in before.items()}, assign=bug)
    graph.replay()
    return y


@hazard("rebound", "model.bias")
def a_parameters_data_is_assigned(bug):
    model, x = linear(), full(1)
    graph, y = graphed(model, x)
    old = model.bias.data
    model.bias.data = full(3) if bug else old.fill_(3)
    graph.replay()
    return y


@hazard("rebound", "model.bias")
def a_parameter_becomes_a_plain_attribute(bug):
    model, x = linear(), full(1)
    graph, y = graphed(model, x)
    old = model.bias.detach()
    del model.bias
    model.bias = full(3) if bug else old
    graph.replay()
    return y


@hazard("rebound", "state.front")
def two_captured_buffers_are_swapped(bug):
    @dataclasses.dataclass(slots=True)
    class State:
        front: torch.Tensor
        back: torch.Tensor

    state = State(full(1), full(0))
    graph, _ = graphed(lambda: torch.add(state.front, 1, out=state.back))
    graph.replay()
    if bug:
        state.front, state.back = state.back, state.front
    graph.replay()
    return state.back


@hazard("rebound", "engine.cache.keys")
def a_named_tuple_is_replaced(bug):
    old = collections.namedtuple("Cache", "keys length")(full(2), 0)
    engine = types.SimpleNamespace(cache=old)
    graph, y = graphed(lambda: engine.cache.keys + 1)
    engine.cache = old._replace(keys=full(3)) if bug else old._replace(length=1)
    graph.replay()
    return y


@hazard("rebound", "model.weight")
def a_graphed_callables_weight_is_replaced(bug):
    model, x = linear().requires_grad_(), full(1)
    torch.cuda.make_graphed_callables(model, (x,))
    if bug:
        model.weight = nn.Parameter(model.weight * 2)
    return model(x).detach()


@hazard("rebound", "layer.window")
def a_view_slides_along_its_storage(bug):
    ring = torch.arange(2.0 * N, device="cuda")
    layer = types.SimpleNamespace(window=ring[:N])
    graph, y = graphed(lambda: layer.window + 1)
    layer.window = ring[N:] if bug else ring[:N]
    graph.replay()
    return y


@hazard("rebound", "<closure scale>")
def a_closures_cell_is_rebound(bug):
    def make(scale):
        def update(new):
            nonlocal scale
            scale = new

        return (lambda: scale + 1), update

    old = full(2)
    step, update = make(old)
    graph, y = graphed(step)
    update(full(3) if bug else old.fill_(3))
    graph.replay()
    return y


@dataclasses.dataclass
class _Scaler:
    factor: torch.Tensor

    def apply(self, x):
        return x * self.factor


_BINDERS = {
    "keywords['other']": lambda factor: functools.partial(torch.mul, other=factor),
    "args[0]": lambda factor: functools.partial(torch.mul, factor),
    "<closure factor>": lambda factor: lambda x: x * factor,
    "__defaults__[0]": lambda factor: lambda x, factor=factor: x * factor,
    "__self__.factor": lambda factor: _Scaler(factor).apply,
    "__self__": lambda factor: factor.mul,
    "func.<closure factor>": lambda factor: functools.partial(lambda x: x * factor),
    "<closure inner>.args[0]": lambda factor: (lambda inner: lambda x: inner(x))(functools.partial(torch.mul, factor)),
}


@pytest.mark.parametrize("is_kept", [True, False])
@pytest.mark.parametrize(("path", "bind"), _BINDERS.items(), ids=list(_BINDERS))
def test_a_callable_that_holds_a_tensor_is_made_anew(path, bind, is_kept):
    with graphtrack.track():
        layer, x, spare = nn.Module(), full(1), [full(2)]
        layer.scale = bind(spare[0])
        graph, y = graphed(lambda: layer.scale(x))
        layer.scale = bind(spare[0].fill_(3))
        graph.replay()
        torch.testing.assert_close(y, layer.scale(x))
        layer.scale, spare = bind(full(4)), spare if is_kept else None
        with pytest.raises(graphtrack.HazardError, match="rebound" if is_kept else "freed") as caught:
            graph.replay()
    assert f"`layer.scale.{path}`" in caught.value.message.splitlines()[0]


@hazard("rebound", "`layer.apply.keywords['other']`", "it was also `layer.scale`")
def a_weight_is_reloaded_with_the_partial_that_holds_it(bug):
    layer, x = types.SimpleNamespace(scale=full(2)), full(1)
    layer.apply, old = functools.partial(torch.mul, other=layer.scale), layer.scale
    graph, y = graphed(lambda: layer.apply(x))
    layer.scale = full(3) if bug else old.fill_(3)
    layer.apply = functools.partial(torch.mul, other=layer.scale)
    graph.replay()
    return y


@hazard("rebound", "Config.table")
def a_class_attribute_is_rebound(bug):
    class Config:
        table = full(2)

    graph, y = graphed(lambda: Config.table + 1)
    old = Config.table
    Config.table = full(3) if bug else old
    graph.replay()
    return y


@hazard("rebound", "['mask']")
def a_dict_outlives_the_function_that_captured_it(bug):
    def build():
        inputs = {"mask": full(2)}
        return inputs, *graphed(lambda: inputs["mask"] + 1)

    static, graph, y = build()
    old = static["mask"]
    static["mask"] = full(3) if bug else old
    graph.replay()
    return y


@hazard("rebound", "layer.gain")
def an_attribute_that_was_passed_as_an_argument_is_rebound(bug):
    layer = types.SimpleNamespace(gain=full(2))
    graph, y = graphed(torch.neg, layer.gain)
    old = layer.gain
    layer.gain = full(3) if bug else old
    graph.replay()
    return y


def _two_graphs_in_a_pool(engine):
    engine.x = full(1)
    first, engine.total = graphed(lambda: (engine.x * 5).sum())
    second, engine.draft = graphed(lambda: engine.x + 1, pool=first.pool())
    return first, second


@hazard("overwritten", "engine.draft", "`third(float32[128])` would read", "`first(float32[128])` wrote")
def a_third_graph_reads_the_overwritten_output(bug):
    first, second = _two_graphs_in_a_pool(engine := types.SimpleNamespace())
    third, y = graphed(lambda: engine.draft * 2)
    for graph in (first, second, third, *((second, first) if bug else (first, second)), third):
        graph.replay()
    return y


@pytest.mark.parametrize(
    "read",
    [torch.Tensor.cpu, torch.Tensor.tolist, lambda t: t[3].item(), lambda t: add_one[(1,)](full(0), t, BLOCK=N)],
    ids=["cpu", "tolist", "item", "triton"],
)
def test_every_way_to_read_an_overwritten_output_is_stopped(read):
    with graphtrack.track():
        first, second = _two_graphs_in_a_pool(engine := types.SimpleNamespace())
        second.replay()
        read(engine.draft)
        first.replay()
        with pytest.raises(graphtrack.HazardError, match=r"overwritten.*engine\.draft"):
            read(engine.draft)


@hazard("overwritten", "`hidden`", "`second(float32[128])` would read", "`third(float32[128])` wrote")
def a_block_between_two_graphs_is_given_to_a_third(bug):
    x = full(1)
    first, hidden = graphed(lambda: x + 1)
    second, y = graphed(lambda: hidden * 2, pool=first.pool())
    hidden = None
    third, _ = graphed(lambda: x + 7, pool=first.pool())
    for graph in (first, third, second) if bug else (first, second, third):
        graph.replay()
    return y


@hazard("overwritten", "engine.draft")
def an_overwritten_output_is_only_half_refilled(bug):
    first, second = _two_graphs_in_a_pool(engine := types.SimpleNamespace())
    second.replay()
    first.replay()
    engine.draft[: N // 2].fill_(3)
    with torch.inference_mode():
        return engine.draft[: N if bug else N // 2].reshape(2, -1).contiguous().sum()


@hazard("overwritten", "engine.draft")
def the_graph_that_makes_the_output_never_ran(bug):
    first, second = _two_graphs_in_a_pool(engine := types.SimpleNamespace())
    for graph in (first,) if bug else (first, second):
        graph.replay()
    return engine.draft.clone()


@hazard("overwritten", "weak")
def an_alias_outlives_its_block_which_a_later_graph_takes(bug):
    x = full(1)
    first, y = graphed(lambda: x + 1)
    weak = alias_of(y)
    del y
    second, _ = graphed(lambda: x + 2, pool=first.pool())
    for graph in (first, second) if bug else (second, first):
        graph.replay()
    return weak.clone()


@hazard("overwritten", "op.counter")
def a_lazy_counter_is_updated_in_place_over_a_temporary(bug):
    op, x = types.SimpleNamespace(counter=None if bug else full(0)), full(1)

    def step():
        total = (x * 5).sum()
        op.counter = torch.empty(N, device="cuda") if op.counter is None else op.counter
        op.counter.add_(total)

    graph, _ = graphed(step)
    op.counter.zero_()
    graph.replay()
    return op.counter


@hazard("overwritten", "an eager op")
def an_eager_op_allocates_over_a_graphs_output(bug):
    pool, x = torch.cuda.MemPool(), full(1)
    stream = torch.cuda.Stream()
    graph, y = graphed(lambda: x + 1, pool=pool.id, stream=stream)
    weak, y = alias_of(y), None if bug else y
    graph.replay()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream), torch.cuda.use_mem_pool(pool):
        full(7)
    torch.cuda.synchronize()
    return weak.clone()


@hazard("overwritten", "engine.draft")
def the_program_runs_on_a_thread_of_its_own(bug):
    results = []

    def serve():
        first, second = _two_graphs_in_a_pool(engine := types.SimpleNamespace())
        for graph in (second, first) if bug else (first, second):
            graph.replay()
        try:
            results.append(engine.draft + 0)
        except graphtrack.HazardError as error:
            results.append(error)

    thread = threading.Thread(target=serve)
    thread.start()
    thread.join()
    if isinstance(results[0], Exception):
        raise results[0]
    return results


def _on_a_side_stream(work, bug):
    side = torch.cuda.Stream()

    def step():
        main, y = torch.cuda.current_stream(), x + 1
        if not bug:
            side.wait_stream(main)
        with torch.cuda.stream(side):
            result = work(out, x)
        if not bug:
            main.wait_stream(side)
        return y, result

    x, out = full(1), full(0)
    work(out, x)
    graph, _ = graphed(step, capture_error_mode="relaxed")
    x.fill_(2)
    graph.replay()
    return out


@hazard("not_captured", "add_one")
def a_kernel_is_launched_outside_the_capture(bug):
    return _on_a_side_stream(functools.partial(add_one[(1,)], BLOCK=N), bug)


@hazard("not_captured", "aten.ones")
def a_factory_runs_outside_the_capture(bug):
    return _on_a_side_stream(lambda out, x: torch.ones(N, device="cuda"), bug)


@hazard("not_captured", "aten.copy_")
def a_copy_runs_outside_the_capture(bug):
    return _on_a_side_stream(torch.Tensor.copy_, bug)


def _trained():
    model, x = linear().requires_grad_(), full(1)
    optimizer = torch.optim.Adam(model.parameters(), lr=torch.tensor(0.1, device="cuda"), capturable=True)

    def step():
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    step()
    return optimizer, step


@hazard("rebound", "optimizer.state[<Parameter>]", "checkpoint")
def an_optimizers_state_is_replaced(bug):
    optimizer, step = _trained()
    graph, _ = graphed(step)
    checkpoint = optimizer.state_dict()
    if bug:
        optimizer.load_state_dict(copy.deepcopy(checkpoint))
    graph.replay()
    return checkpoint["state"][0]["exp_avg"]


@hazard("rebound", "optimizer.param_groups[0]['lr']")
def a_tensor_is_replaced_by_a_number(bug):
    optimizer, step = _trained()
    graph, _ = graphed(step)
    group = optimizer.param_groups[0]
    group["lr"] = 0.01 if bug else group["lr"].fill_(0.01)
    graph.replay()
    return group["params"][0].detach()


@hazard("rebound", "state.scales[<ReLU>]")
def an_entry_whose_key_is_an_object_is_rebound(bug):
    layer = nn.ReLU()
    state = types.SimpleNamespace(scales={layer: full(1)})
    graph, y = graphed(lambda: state.scales[layer] + 1)
    old = state.scales[layer]
    state.scales[layer] = full(2) if bug else old.fill_(2)
    graph.replay()
    return y


@hazard("rebound", "engine._tables['rope']")
def a_container_behind_a_getter_is_replaced(bug):
    class Engine:
        def table(self, name):
            return self._tables[name]

    engine = Engine()
    engine._tables = old = {"rope": full(1)}
    graph, y = graphed(lambda: engine.table("rope") + 1)
    engine._tables = {"rope": full(2)} if bug else dict(old)
    graph.replay()
    return y


@hazard("rebound", "state.positions")
def a_window_slides_along_its_buffer(bug):
    state = types.SimpleNamespace(table=torch.arange(2.0 * N, device="cuda"))
    state.positions = state.table[:N]
    graph, y = graphed(lambda: state.positions + 1)
    state.positions = state.table[1 : N + 1] if bug else state.table[1:N]
    graph.replay()
    return y


def _from_a_worker(work, bug):
    state, y = types.SimpleNamespace(table=full(2)), full(0)

    def join(stream):
        with torch.cuda.stream(stream):
            work(y, state.table)

    def step():
        worker = threading.Thread(target=join, args=[torch.cuda.current_stream()])
        worker.start()
        worker.join()

    step()
    graph, _ = graphed(step)
    if bug:
        del state.table
    graph.replay()
    return y


@hazard("freed", "state.table")
def a_worker_thread_adds_an_op_to_the_capture(bug):
    return _from_a_worker(torch.Tensor.add_, bug)


@hazard("freed", "state.table")
def a_worker_thread_adds_a_kernel_to_the_capture(bug):
    return _from_a_worker(lambda y, table: add_one[(1,)](y, table, BLOCK=N), bug)


@pytest.mark.parametrize(("program", "kind", "culprits"), PROGRAMS)
def test_a_hazard_is_raised_with_its_kind_its_culprit_and_the_users_lines(program, kind, culprits):
    with graphtrack.track() as tracker, pytest.raises(graphtrack.HazardError) as caught:
        program(True)
    message = str(caught.value)
    assert caught.value.kind == kind == tracker.liveness().hazards[0].kind, message
    assert all(culprit in message for culprit in culprits), message
    assert message.count("test_hazards.py:") + message.count("programs.py:") >= 2, message
    assert "unknown line" not in message or "alias" in message, message


@pytest.mark.parametrize(("program", "kind", "culprits"), PROGRAMS)
def test_the_same_program_without_its_bug_is_left_alone(program, kind, culprits):
    results = []
    for context in (graphtrack.track(), contextlib.nullcontext()):
        with context:
            results.append(torch.utils._pytree.tree_map(lambda t: t.cpu(), program(False)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_script_is_checked_by_its_globals(monkeypatch):
    script = """
import torch
weight, x = torch.ones(4, device="cuda"), torch.ones(4, device="cuda")
for part in (weight, x): pass
static_x, graph, y = x, torch.cuda.CUDAGraph(), 0
with torch.cuda.graph(graph):
    for part in (weight, x):
        y = y + part * weight * x
for part in (torch.zeros(4, device="cuda"),):
    x = part + 1
    static_x.copy_(x)
    graph.replay()
finished, backup, weight = True, weight, weight * 2
graph.replay()
"""
    module = types.ModuleType("script")
    monkeypatch.setitem(sys.modules, "script", module)
    with graphtrack.track(), pytest.raises(graphtrack.HazardError, match="`weight` no longer holds"):
        exec(compile(script, "script.py", "exec"), vars(module))
    assert module.finished
