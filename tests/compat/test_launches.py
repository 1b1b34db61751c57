"""Real launches are in tests/observe. These fail when something that is hooked has been renamed."""

import importlib

import pytest

from graphtrack.compat import launches


@pytest.mark.parametrize("patch", launches.HOOKS._patches, ids=lambda patch: patch.owner)
def test_each_hooked_method_exists_and_is_put_back(patch):
    pytest.importorskip(patch.module.partition(".")[0])
    owner = getattr(importlib.import_module(patch.module), patch.owner)
    original = vars(owner)[patch.method]
    launches.HOOKS.acquire()
    try:
        assert vars(owner)[patch.method].__wrapped__ is original
    finally:
        launches.HOOKS.release()
    assert vars(owner)[patch.method] is original


def test_the_text_of_a_kernel_is_found_with_and_without_the_interpreter():
    jit = pytest.importorskip("triton.runtime.jit")
    from triton.runtime.interpreter import InterpretedFunction

    def kernel(pointer):
        pass

    for wrapped in (jit.JITFunction(kernel), InterpretedFunction(kernel)):
        text, scope = launches.kernel_source(wrapped)
        assert (launches.kernel_name(wrapped), wrapped.arg_names) == ("kernel", ["pointer"])
        assert text.startswith("def kernel(pointer):")
        assert scope is globals()
    assert launches.kernel_source(kernel) is None
