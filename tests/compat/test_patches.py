import importlib
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from graphtrack.compat.patches import Patch, Patches, ThreadPatch


@pytest.fixture
def patches(tmp_path, monkeypatch):
    (tmp_path / "late.py").write_text("class Base:\n    def f(self): return 1\nclass Late(Base):\n    pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield Patches(Patch("late", "Late", "f", lambda f, self: f(self) + 10), Patch("late", "Late", "absent", print))
    sys.modules.pop("late", None)


def test_a_class_that_is_imported_later_is_patched_until_the_last_release(patches):
    finders = list(sys.meta_path)
    patches.acquire()
    patches.acquire()
    late = importlib.import_module("late").Late
    patches.release()
    assert late().f() == 11
    patches.release()
    assert "f" not in vars(late)
    assert sys.meta_path == finders


def test_someone_elses_later_patch_survives_and_ours_is_never_applied_twice(patches):
    late = importlib.import_module("late").Late
    patches.acquire()
    ours = late.f
    late.f = lambda self: ours(self) + 100
    patches.release()
    assert late().f() == 101
    patches.acquire()
    assert late().f() == 111
    patches.release()


@pytest.mark.parametrize("order", [*itertools.permutations(range(2))])
def test_two_patches_of_one_method_can_be_released_in_any_order(patches, order):
    late, both = (
        importlib.import_module("late").Late,
        [patches, Patches(Patch("late", "Late", "f", lambda f, x: -f(x)))],
    )
    for each in both:
        each.acquire()
    assert late().f() == -11
    both[order[0]].release()
    assert late().f() == [11, -1][order[1]]
    both[order[1]].release()
    assert "f" not in vars(late)


def test_a_threads_patch_leaves_other_threads_the_original(patches):
    late, patch = importlib.import_module("late").Late, ThreadPatch("late", "Late", "f")

    def doubled():
        with patch.around(lambda f, self: 2 * f(self)):
            return late().f()

    with patch.around(lambda f, self: f(self) + 10), ThreadPoolExecutor(1) as other:
        assert (late().f(), other.submit(late().f).result(), other.submit(doubled).result()) == (11, 1, 2)
        assert (late().f(), doubled()) == (11, 22)
    assert "f" not in vars(late)
