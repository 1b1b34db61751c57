"""Arguments as people pass them."""

import dataclasses
import weakref

import numpy as np
import pytest
import torch

import graphtrack

CALLS = range(6)


@dataclasses.dataclass
class Request:
    tokens: torch.Tensor
    extras: dict
    scale: float = 1.0


class Cache:
    keys = None

    def __init__(self, size=100_000):
        self.size = size

    def update(self, x):
        if self.keys is None:
            self.keys = x.new_zeros(self.size)
        self.keys[:8] += x
        return self.keys[:8] * 1


def test_nested_and_keyword_arguments(bench):
    def function(request, pair, *rest, bias=None, **more):
        total = request.tokens * request.scale + request.extras["a"][0] + pair[0] * pair[1][0] + sum(rest) + more["z"]
        return total if bias is None else total + bias

    def program(wrap):
        wrapped, v = wrap(function), bench.vector
        return [
            wrapped(
                Request(v(i), {"a": [v(2 * i)]}, 1 + i // 8),
                (v(i), (v(3),)),
                v(i),
                z=v(-i),
                bias=v(i) if i % 2 else None,
            )
            for i in range(16)
        ]

    assert bench.same(program).stats.captures == 4


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float8_e4m3fn, torch.complex128], ids=str
)
def test_any_dtype_and_layout_is_staged(bench, dtype):
    def program(wrap):
        function = wrap(lambda *tensors: [tensor.clone() for tensor in tensors])
        seen = []
        for i in CALLS:
            x = (bench.rows(i, 6, 40).abs() * 3).floor().to(dtype)
            views = x, x.t(), x[:, i : i + 9], x[i].expand(3, 40), x[1, 1 + i :: 7][:4], x[0, i], x[:0], x.conj()[2:]
            seen += [y.to(torch.complex128) for y in function(*views)]
        return seen

    assert bench.same(program).stats.captures == 1


def test_a_stride_that_addresses_nothing_needs_no_new_graph(bench):
    def program(wrap):
        function = wrap(lambda last: last + 1)
        return [function(bench.rows(n, 1, n + 2)[:, -1:]) for n in CALLS]

    assert bench.same(program).stats.captures == 1


@pytest.mark.parametrize(
    "convert",
    [
        lambda array, device: torch.as_tensor(array, dtype=torch.float32, device=device),
        lambda array, device: torch.from_numpy(array).float().div(2).to(device),
        lambda array, device: torch.tensor(array[None, 1:].T, device=device),
        lambda array, device: torch.Tensor(array).to(device),
    ],
)
def test_a_numpy_array_is_an_input(bench, convert):
    def program(wrap):
        function, array, seen = wrap(lambda array: convert(array, bench.device) * 2), np.zeros((4, 3), "float32"), []
        for i in CALLS:
            array += np.arange(3)
            seen.append(function(array if i % 2 else array.copy()))
        return seen

    assert bench.same(program).stats.captures == 1


@pytest.mark.parametrize(
    "compute", [lambda a: a / 255, lambda a: a.astype("float32"), lambda a: np.array(a), lambda a: [float(a[0])]]
)
def test_numpy_work_on_an_argument_is_not_frozen(bench, compute):
    def program(wrap):
        function = wrap(lambda array: torch.as_tensor(compute(array), device=bench.device) + 1)
        return [function(np.arange(3.0) + i) for i in range(12)]

    bench.same_eagerly(program, "`array` keeps changing")


def test_cpu_tensors_feed_a_cuda_graph(cuda):
    def program(wrap):
        offsets = torch.zeros(8)
        function = wrap(lambda x, index, rows: (x + (rows * 2).cuda() + offsets.cuda())[index])
        return [function(cuda.vector(i), torch.tensor([i, 1]), torch.ones(8) * offsets.add_(1)) for i in CALLS]

    assert cuda.same(program).stats.captures == 1


def test_a_cpu_scalar_is_keyed_by_value(cuda):
    def program(wrap):
        gain = torch.tensor(1.0)
        function, seen = wrap(lambda x, scale: x * scale + gain.item()), []
        for i in range(12):
            gain.fill_(i // 8)
            seen.append(function(cuda.vector(i), torch.tensor(2.0 + i // 4 % 2)))
        return seen

    assert cuda.same(program).stats.captures == 3


def test_a_new_closure_on_every_call_is_known_by_content(bench):
    def affine(weight, bias):
        return lambda x: x * weight + bias

    def program(wrap):
        function = wrap(lambda x, then: then(x))
        return [function(bench.vector(), affine(bench.vector(i), i // 4)) for i in range(8)]

    bench.same(program)


def test_meta_says_what_is_copied_and_what_is_used_in_place(bench):
    def function(x, table, cache):
        cache[:8] += x * table
        return x + 1, cache[:2]

    step, table, cache = graphtrack.capture(function, shared=["table"]), bench.vector(), bench.vector(0, 1 << 17)
    for i in CALLS:
        step(bench.vector(i), table, cache)
    meta = step.meta()
    assert [(m.path, m.is_memory_planned) for m in meta.inputs] == [("x", True), ("table", False), ("cache", False)]
    assert [(m.sizes, m.strides, m.dtype, m.nbytes) for m in meta.outputs] == [
        ((8,), (1,), torch.float32, 32),
        ((2,), (1,), torch.float32, 8),
    ]
    assert [m.is_memory_planned for m in meta.outputs] == [True, False]


def test_a_shared_input_at_a_new_address_never_replays_the_old_one(bench):
    def program(wrap):
        function, tables = wrap(lambda x, table: table.add_(x) * 2), [bench.vector(i) for i in range(3)]
        return [function(bench.vector(i), tables[i // 4 % 3]) for i in range(24)], tables

    wrapper = bench.same(program, shared="table")
    assert wrapper.stats.captures == 3


def test_a_large_input_that_moves_is_staged(bench):
    def program(wrap):
        function = wrap(lambda x: x[:4] + 1)
        return [function(bench.vector(i, 1 << 16)) for i in CALLS]

    wrapper = bench.same(program)
    assert (wrapper.stats.eager_calls, wrapper.meta().inputs[0].is_memory_planned) == (1, True)


@pytest.mark.parametrize("keep", [True, False])
def test_a_cache_for_each_request_costs_neither_captures_nor_copies(bench, keep):
    def program(wrap):
        step, seen, views = wrap(lambda x, cache: cache.update(x)), [], []
        for request in range(5):
            cache = Cache()
            seen.append(step(bench.vector(request, 1), cache))
            views += [cache.keys[2:10]] * keep
            seen += [step(bench.vector(request + i), cache) for i in CALLS]
        return seen, views

    wrapper = bench.same(program)
    assert wrapper.explain().count("x: float32[8], cache.keys") == 1
    assert [meta.is_memory_planned for meta in wrapper.meta().inputs] == [True, False]


def test_of_caches_with_sizes_of_their_own_only_the_last_is_kept(bench):
    storages = []

    def program(wrap):
        step, seen = wrap(lambda x, cache: cache.update(x)), []
        for request in range(4):
            cache = Cache(100_000 + request)
            seen += [step(bench.vector(request + i), cache) for i in CALLS]
            storages.append(weakref.ref(cache.keys.untyped_storage()))
        return seen

    wrapper = bench.same(program)
    assert [storage() is not None for storage in storages[4:]] == [False, False, False, True]
    assert wrapper.stats.captures == 4


def test_short_requests_with_caches_of_their_own_sizes_stop_costing_captures_and_are_not_split(bench):
    def decode(x, cache):
        y = x.sin().cos().exp().tanh()
        return cache.update(y)

    def program(wrap):
        step, seen = wrap(decode), []
        for request in range(24):
            cache = Cache(100_000 + request)
            seen += [step(bench.vector(request + i), cache) for i in CALLS]
        return seen

    with pytest.warns(graphtrack.GraphtrackWarning, match="Give every request's cache the same size") as caught:
        stats = bench.same(program).stats
    assert (len(caught), stats.captures < 14, stats.split_calls) == (1, True, 0), stats


def test_caches_of_two_sizes_in_turn_stop_costing_captures(bench):
    def program(wrap):
        step, seen = wrap(lambda x, cache: cache.update(x)), []
        for request in range(10):
            cache = Cache(100_000 + request % 2)
            seen += [step(bench.vector(request + i), cache) for i in CALLS]
        return seen

    assert bench.same(program).stats.captures == 5  # two are of a cache's first call, which allocates it


def test_a_dead_cache_is_let_go_once_calls_have_no_use_for_it(bench):
    step, cache = graphtrack.capture(lambda x, cache: cache.update(x) if cache else x + 1), Cache()
    for i in CALLS:
        step(bench.vector(i), cache)
    storage = weakref.ref(cache.keys.untyped_storage())
    del cache
    assert storage() is not None
    with pytest.warns(graphtrack.GraphtrackWarning, match="buckets="):
        for n in range(70):
            step(bench.vector(n=n), None)
    assert storage() is None


@pytest.mark.parametrize("part", [lambda keys: keys, lambda keys: keys[1:]], ids=["whole", "a view"])
@pytest.mark.parametrize("when", ["before its calls", "after its calls"])
def test_a_cache_that_was_exported_keeps_its_address(bench, part, when):
    def program(wrap):
        step, exported = wrap(lambda x, cache: cache.update(x)), []
        for request in range(6):
            cache = Cache()
            step(bench.vector(request, 1), cache)
            if request >= 3 and when == "before its calls":
                exported.append(torch.from_dlpack(part(cache.keys)))
            for i in CALLS:
                step(bench.vector(request + i), cache)
            if request >= 3 and when == "after its calls":
                exported.append(torch.from_dlpack(part(cache.keys)))
        return [alias[:8] for alias in exported]

    bench.same(program)


def test_two_caches_in_turn_get_a_graph_each(bench):
    def program(wrap):
        step, caches = wrap(lambda x, cache: cache.update(x)), [Cache(), Cache()]
        return [step(bench.vector(i), caches[i // 5 % 2]) for i in range(40)], [cache.keys[:8] for cache in caches]

    assert bench.same(program).stats.captures <= 3


def test_reset_lets_go_of_a_cache(bench):
    step, cache = graphtrack.capture(lambda x, cache: cache.update(x)), Cache()
    for i in CALLS:
        step(bench.vector(i), cache)
    storage = weakref.ref(cache.keys.untyped_storage())
    del cache
    step.reset()
    assert storage() is None


def test_as_strided_beyond_an_input_sees_the_real_memory(bench):
    def program(wrap):
        function, base = wrap(lambda x: x.as_strided((4,), (1,), 0) + 1), bench.vector(0, 20)
        return [function(base.add_(1)[8:16]) for _ in CALLS]

    bench.same(program)


@pytest.mark.parametrize("shape", ["deep", "cycle"])
def test_arguments_nested_too_deep_or_in_a_cycle(bench, shape):
    nest = [bench.vector()]
    if shape == "cycle":
        nest.append(nest)
        bench.same(lambda wrap: [*map(wrap(lambda n: n[1][1][0] + 1), [nest] * 4)])
        return
    for _ in range(3000):
        nest = [nest[0], nest]
    bench.same_eagerly(lambda wrap: [*map(wrap(lambda n: n[0] + 1), [nest] * 4)], "nested more than 64 deep")


@pytest.mark.parametrize("view", [lambda a: a[:, ::2], lambda a: a[:, :3], lambda a: a.T], ids=["step", "cut", "T"])
def test_an_array_with_gaps_still_has_them(bench, view):
    def program(wrap):
        step = wrap(lambda array: ((x := torch.as_tensor(array)).to(bench.device) + 1, x.is_contiguous()))
        return [step(view(np.arange(24.0).reshape(3, 8) + call)) for call in range(4)]

    bench.same(program, strict=True)


@pytest.mark.filterwarnings("ignore::graphtrack.GraphtrackWarning")
def test_a_packed_batch_is_guarded_by_its_lengths(bench):
    def program(wrap):
        gru, rows = torch.nn.GRU(8, 2).to(bench.device).requires_grad_(False), bench.rows(n=12).view(4, 3, 8)
        encode = wrap(lambda packed: gru(packed, rows[:1, :, :2].contiguous())[1])
        return [encode(torch.nn.utils.rnn.pack_padded_sequence(rows, n)) for n in [[4, 3, 1]] * 8 + [[4, 2, 2]] * 4]

    bench.same(program, tolerance=1e-5)
