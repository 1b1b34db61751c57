import collections
import contextvars
import functools
import gc
import importlib
import threading
import types
import weakref

import pytest
import torch

from graphtrack.observe import merge
from graphtrack.observe.holders import _BOOKKEEPERS
from graphtrack.observe.observer import Observer
from graphtrack.observe.recorder import Recorder

HELD = None


def holders(recorder, **roots):
    return {holder.path for holder in merge.liveness([recorder], roots).recording.holders}


def watched(device="cpu"):
    recorder, tensor = Recorder(), torch.ones(4, device=device)
    with Observer(recorder):
        tensor.neg_()
    return recorder, tensor


class Slotted:
    __slots__ = ("unset", "value")

    def __init__(self, value):
        self.value = value


def in_module(tensor):
    module = torch.nn.Sequential(torch.nn.Module())
    module[0].register_buffer("keys", tensor)
    return module


def in_traceback(tensor):
    try:
        raise ValueError
    except ValueError as error:
        return error


def in_generator(tensor):
    yield


def in_cache(tensor):
    cached, source = functools.cache(lambda: source.pop()), [tensor]
    cached()
    return cached


def in_context_variable(tensor):
    variable = contextvars.ContextVar("variable")
    variable.set(tensor)
    return variable


def in_thread_local(tensor):
    local = threading.local()
    local.value = tensor
    return local


def in_custom_function(tensor):
    class Keep(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, kept):
            ctx.save_for_backward(kept)
            return x + 1

    return Keep.apply(torch.ones(1, requires_grad=True), tensor)


@pytest.mark.parametrize(
    ("hold", "paths"),
    [
        (lambda t: types.SimpleNamespace(cache=[{"keys": (t,)}]), {"root.cache[0]['keys'][0]"}),
        (lambda t: collections.deque([Slotted(t)]), {"root[0].value"}),
        (lambda t: {t: 1}, {"root.<key>"}),
        (lambda t: {t}, {"root.<item>"}),
        (lambda t: lambda: t, {"root.<closure t>"}),
        (lambda t: functools.partial(print, end=t), {"root.keywords['end']"}),
        (lambda t: t.add, {"root.__self__"}),
        (lambda t: t[:0], {"root", "root._base"}),
        (lambda t: t.untyped_storage(), {"root"}),
        (lambda t: t.numpy(), {"root.base"}),
        (in_module, {"root[0].keys"}),
        (in_traceback, {"root.__traceback__.tb_frame.f_locals['tensor']"}),
        (in_generator, {"root.gi_frame.f_locals['tensor']"}),
        (in_cache, {"root.<item>[()]"}),
        (in_context_variable, {"root.get()"}),
        (in_thread_local, {"root.value"}),
        (in_custom_function, {"root.grad_fn.saved_tensors[0]"}),
        (lambda t: (torch.ones(4, requires_grad=True) * t).sum(), {"root.grad_fn.next_functions[0][0]._saved_other"}),
    ],
)
def test_a_holder_is_named_by_its_path(hold, paths):
    recorder, tensor = watched()
    root = hold(tensor)
    del tensor
    assert holders(recorder) == paths
    del root


def test_globals_and_other_threads_frames_are_holders(device):
    global HELD
    recorder, HELD = watched(device)
    ready, done = threading.Event(), threading.Event()

    def work():
        borrowed = HELD.detach()
        ready.set()
        done.wait()
        del borrowed

    thread = threading.Thread(target=work)
    thread.start()
    try:
        ready.wait()
        assert holders(recorder) == {"HELD", "borrowed"}
    finally:
        HELD = None
        done.set()
        thread.join()


def test_a_search_prolongs_no_lifetime_and_spares_the_programs_own_locals():
    def search_from_a_callee():
        snapshot_of_locals = locals()
        assert holders(recorder) >= {"tensor"}
        assert "recorder" in snapshot_of_locals

    recorder, tensor = watched()
    reference = weakref.ref(tensor.untyped_storage())
    gc.disable()
    try:
        search_from_a_callee()
        del tensor
        assert reference() is None
    finally:
        gc.enable()


def test_a_search_runs_none_of_the_users_code():
    calls = []

    class Touchy(dict):
        def __getattribute__(self, name):
            calls.append(name)
            return super().__getattribute__(name)

        def __iter__(self):
            calls.append("iter")
            return super().__iter__()

    recorder, tensor = watched()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, calls.append):
        loss = torch.ones(4, requires_grad=True) * tensor
    root = Touchy(tensor=tensor)
    assert "root['tensor']" in holders(recorder)
    assert not calls
    del root, loss


def test_recordings_merge_by_storage_and_are_left_as_they_were():
    (first, tensor), second = watched(), Recorder()
    with Observer(second):
        tensor[1:]
    liveness = merge.liveness([second, first])
    del tensor
    (storage,) = liveness.storages
    assert (storage.born, storage.died) == (first.recording.storages[0].born, None)
    assert len(liveness.recording.views) == 2
    assert not first.recording.holders
    assert merge.liveness([first, second]).storages[0].died_at.text == "del tensor"


@pytest.mark.parametrize("name", _BOOKKEEPERS)
def test_each_module_that_a_search_stays_out_of_exists(name):
    assert importlib.import_module(name).__file__  # a folder that is left behind imports too, but has no file
