"""A split function means what its source means. No function here has an `assert`, which pytest would rewrite."""

import contextlib
import functools
import importlib.util
import linecache
import random
import threading
import traceback
import warnings
import weakref

import pytest
import torch
from torch import nn

import graphtrack

pytestmark = pytest.mark.filterwarnings("ignore:.* is split, but:graphtrack.GraphtrackWarning")
CALLS = range(16)


def work(x):
    """Enough ops for a graph."""
    return ((x * 0.5).sin() + 1).cos() - 0.25


def is_odd(x):
    """True for the argument of every other call."""
    return int(x[0].item()) % 2 == 1


def is_split_like_eager(bench, function, **options):
    """`function` takes a tensor and a list for its effects. What it raises is one of those."""
    logs = []

    def program(wrap):
        wrapped, results = wrap(function), []
        logs.append([])
        random.seed(0)
        for i in CALLS:
            try:
                results.append(wrapped(bench.vector(i), log := []))
            except (ValueError, NameError, IndexError) as error:
                log.append((type(error), str(error), traceback.extract_tb(error.__traceback__)[-1][:3]))
            logs[-1].append(log)
        return results

    stats = bench.same(program, **options).stats
    assert logs[1] == logs[0]
    return stats.split_calls >= len(CALLS) // 4


def imported(path, source):
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    module.work, module.is_odd = work, is_odd
    exec(compile(source, path, "exec"), vars(module))
    return module


# Control flow.


def test_a_loop_runs_as_often_as_its_test_says(bench):
    def function(x, log):
        while x.sum() > 20:
            x = x * 0.5 + work(x).abs() * 0.01
            log.append(len(log))
        return work(x)

    assert is_split_like_eager(bench, function)


def test_break_continue_and_else_go_where_they_would(bench):
    def function(x, log):
        y = x
        for i in range(4):
            y = work(y) + x
            if i == 1 and is_odd(x):
                continue
            if i == 2 and x[0] % 3 == 0:
                break
            log.append(i)
        else:
            y = work(y) * 2
        return y + i

    assert is_split_like_eager(bench, function)


def test_a_jump_inside_a_part_leaves_the_loop_around_it(bench):
    def function(x, log):
        for is_last in (False, True, False):
            log.append(x.sum().item())
            x = work(x)
            if is_last:
                break
            x = x + 1
        return x

    assert is_split_like_eager(bench, function)


def test_an_early_return_skips_the_rest(bench):
    def function(x, log):
        y = work(x)
        if is_odd(x):
            return work(y) * 2
        log.append("late")
        return work(y) * 3

    assert is_split_like_eager(bench, function)


def test_handlers_see_what_was_assigned_before_the_exception(bench):
    def function(x, log):
        index, y = 8 * is_odd(x), x
        try:
            y = work(x)
            y = work(y) + y[index]
        except IndexError:
            log.append("caught")
            y = work(y) * 2
        else:
            y = work(y) * 3
        finally:
            log.append(y.sum().item())
        return work(y)

    assert is_split_like_eager(bench, function)


def test_finally_runs_after_a_return(bench):
    def function(x, log):
        try:
            y = work(x)
            return work(y)
        finally:
            log.append(y.sum().item())

    assert is_split_like_eager(bench, function)


def test_finally_draws_one_random_number_a_call(bench):
    def function(x, log):
        try:
            y = work(x)
            log.append(random.random())
        finally:
            log.append(random.random())
        return work(y)

    assert is_split_like_eager(bench, function)


def test_a_context_is_entered_and_left_on_every_call(bench):
    @contextlib.contextmanager
    def noted(log):
        log.append("enter")
        with contextlib.suppress(ValueError):
            yield 2.0
        log.append("exit")

    def function(x, log):
        with noted(log) as gain, torch.no_grad():
            y = work(x) * gain
            if is_odd(x):
                raise ValueError
            y = work(y)
        return work(y)

    assert is_split_like_eager(bench, function)


def test_match_binds_its_names_for_the_parts_in_it(bench):
    def function(x, log):
        match is_odd(x), work(x):
            case True, y:
                z = work(y)
            case _, *rest:
                z = work(rest[0]) * 2
        return z

    assert is_split_like_eager(bench, function)


@pytest.mark.parametrize("failing", range(3))
def test_an_exception_in_any_part_leaves_the_effects_before_it_and_none_after(bench, failing):
    def function(x, total, indices):
        total.add_(work(x)[indices[0]])
        total.mul_(0.5)
        seen = total[indices[1]].item()
        total.add_(work(x))
        total.add_(work(total)[indices[2]])
        total.sub_(1)
        return seen

    def program(wrap):
        wrapped, total, totals = wrap(function), bench.vector(), []
        for i in range(20):
            indices = [8 * (at == failing and i in (1, 14, 15, 16)) for at in range(3)]
            with pytest.raises(IndexError) if any(indices) else contextlib.nullcontext():
                wrapped(bench.vector(i), total, indices)
            totals.append(total.clone())
        return totals

    assert bench.same(program).stats.split_calls >= 8


# Variables.


def test_a_closure_sees_later_assignments_and_makes_its_own(bench):
    def function(x, log):
        def accumulate(z):
            nonlocal total
            total = total + work(z) * y

        total, y = work(x), x
        accumulate(x)
        log.append(total.sum().item())
        y = work(total)
        accumulate(y)
        return work(total)

    assert is_split_like_eager(bench, function)


def test_closures_of_one_function_keep_their_own_cells(bench):
    def scaled(gain):
        def inner(x, log):
            log.append(x.sum().item())
            return work(x) * gain

        return inner

    both = scaled(2.0), scaled(3.0)

    def function(x, log):
        for inner in both:
            x = inner(x, log)
        return x

    assert is_split_like_eager(bench, function)


def test_a_closure_that_is_stored_by_a_call_sees_later_assignments(bench):
    def function(x, log):
        y = work(x)
        options = dict(key=lambda: y)  # noqa: C408
        log.append(x.sum().item())
        y = work(y)
        return options["key"]() + y

    assert is_split_like_eager(bench, function)


def test_a_generator_assigns_the_variable_that_later_parts_read(bench):
    def function(x, log):
        last = x
        steps = ((last := work(x) * i) for i in (1, 2))
        log.append(x.sum().item())
        next(steps)
        return work(last)

    assert is_split_like_eager(bench, function)


def test_a_variable_named_like_a_builtin_may_keep_a_generator(bench):
    def function(x, log, sum=iter):
        y = work(x)
        steps = sum(y * i for i in (1, 2))
        log.append(x.sum().item())
        y = work(y)
        return next(steps) + y

    assert is_split_like_eager(bench, function)


def test_an_unbound_variable_is_an_error_only_where_it_is_read(bench):
    def function(x, log):
        if is_bound := is_odd(x):
            late = work(x)
        y = work(x)
        if is_bound:
            y = y + late
        log.append(y.sum().item())
        return work(y) + late

    assert is_split_like_eager(bench, function)


def test_a_variable_survives_a_part_that_only_might_have_deleted_it(bench):
    def function(x, log):
        spare, reuses = x, is_odd(x)
        y = work(x)
        if reuses:
            spare = y * 2
            y = y + spare
            del spare
        log.append(y.sum().item())
        return y + spare

    assert is_split_like_eager(bench, function)


def test_a_handler_unbinds_its_name(bench):
    def function(x, log):
        error, index = "none", 8 * is_odd(x)
        y = work(x)
        try:
            y = y + (1, 2)[index]
        except IndexError as error:  # noqa: F841
            y = y * 2
        log.append(y.sum().item())
        log.append(error)
        return work(y)

    assert is_split_like_eager(bench, function)


class Resource:
    pass


@pytest.mark.parametrize("make", [lambda x: Resource(), work], ids=["object", "tensor"])
def test_an_object_lives_as_long_as_its_variable(bench, make):
    def function(x, log):
        resource = make(x)
        reference = weakref.ref(resource)
        log.append(x.sum().item())
        log.append(reference() is None)
        return work(x)

    assert is_split_like_eager(bench, function)


# Callees.


class Base(nn.Module):
    def forward(self, x, log):
        return work(x)


class Implicit(Base):
    __gain = 2.0

    def forward(self, x, log):
        __y = super().forward(x, log) * self.__gain
        log.append(__y.sum().item())
        return super().forward(__y, log)


class Explicit(Base):
    def forward(self, x, log):
        y = super(Explicit, self).forward(x, log)  # noqa: UP008
        log.append(y.sum().item())
        return super(Explicit, self).forward(y, log)  # noqa: UP008


class Private(Base):
    def forward(self, x, log):
        global __last

        class Local:
            __gain = 2.0

        __last = work(x) * Local._Local__gain
        log.append(x.sum().item())
        return work(__last)


@pytest.mark.parametrize("kind", [Implicit, Explicit, Private])
def test_a_method_keeps_super_and_its_private_names(bench, kind):
    assert is_split_like_eager(bench, kind())


def test_a_method_that_defines_a_private_function_stays_whole(bench):
    class Defining(Base):
        def forward(self, x, log):
            def __twice(z):
                return work(work(z))

            log.append(x.sum().item())
            return work(__twice(x))

    with pytest.warns(graphtrack.GraphtrackWarning, match="runs eagerly"):
        assert not is_split_like_eager(bench, Defining(), graphed=False)


def test_super_works_outside_a_class(bench):
    module = Implicit()

    def function(x, log):
        log.append(super(Implicit, module).forward(x, log).sum().item())
        return super(Implicit, module).forward(x, log)

    assert is_split_like_eager(bench, function)


def test_decorators_defaults_and_keywords_reach_a_callee_that_is_cut(bench):
    def passed_on(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs)

        return wrapper

    @passed_on
    @torch.no_grad()
    def callee(x, /, gain=2.0, *more, log, bias=0.5, **others):
        y = work(x) * gain + sum(more)
        log.append((y.sum().item(), others))
        return work(y) + bias

    def function(x, log):
        y = callee(x, log=log)
        y = callee(y, 3.0, 1, 2, log=log, bias=1.5, x=7)
        return functools.partial(callee, gain=4.0)(y, log=log)

    assert is_split_like_eager(bench, function)


def test_a_function_may_call_itself(bench):
    def function(x, log, depth=2):
        log.append(x.sum().item())
        return function(work(x) * 2, log, depth - 1) if depth else work(x)

    assert is_split_like_eager(bench, function)


def test_a_lambda_on_the_line_of_a_def_is_not_taken_for_it(bench):
    def function(x, log, then=lambda x, log: is_odd(x) and work(x)):
        y = x + then(x, log)
        return work(y) * 2

    assert is_split_like_eager(bench, function)


# No usable source.


def reading(x, log):
    y = work(x)
    log.append(y.sum().item())
    return work(y)


def test_the_callees_of_a_lambda_are_graphed(bench):
    assert is_split_like_eager(bench, lambda x, log: work(reading(x, log)) * x.max().item())


def test_the_callees_of_a_function_made_by_exec_are_graphed(bench):
    source = "def function(x, log):\n y = work(x) * x.max().item()\n return reading(y, log)"
    exec(source, namespace := {"work": work, "reading": reading})
    assert is_split_like_eager(bench, namespace["function"])


def test_a_generator_advances_between_the_parts_of_its_loop(bench):
    def steps(x, log):
        for i in range(2):
            log.append(x[i].item())
            yield work(x) + i

    def function(x, log):
        for y in steps(x, log):
            x = work(x) + y
            log.append("body")
        return x

    assert is_split_like_eager(bench, function)


def test_a_function_that_reads_its_own_frame_sees_its_own_variables(bench):
    def function(x, log):
        y = work(x)
        log.append(y.sum().item())
        log.append(sorted(locals()))
        return work(y)

    with pytest.warns(graphtrack.GraphtrackWarning, match="runs eagerly"):
        assert not is_split_like_eager(bench, function, graphed=False)


SOURCE = "def function(x, log):\n    y = work(x) * 2\n    log.append(y.sum().item())\n    return work(y) + 1\n"


@pytest.mark.parametrize("edited", [SOURCE.replace("* 2", "* 3"), "\n" + SOURCE, "def function(", ""])
def test_a_file_edited_since_its_import_is_not_believed(bench, tmp_path, edited):
    module = imported(path := tmp_path / "edited.py", SOURCE)
    path.write_text(edited)
    assert is_split_like_eager(bench, module.function)


def test_a_file_edited_and_imported_again_is_read_again(bench, tmp_path):
    imported(path := tmp_path / "reloaded.py", SOURCE)
    linecache.getlines(str(path))
    module = imported(path, SOURCE.replace("work(x)", "x.sin().cos().exp()").replace("work(y)", "y.sin().cos().exp()"))
    assert is_split_like_eager(bench, module.function)


def test_equal_functions_in_two_files_keep_their_own_file(bench, tmp_path):
    source = (
        "def function(x, log):\n    def inner(y):\n        if is_odd(x):\n            raise ValueError\n"
        "        return work(y)\n    return inner(work(x))\n"
    )
    first = graphtrack.capture(imported(tmp_path / "first.py", source).function)
    for _ in CALLS:
        first(bench.vector(), [])
    assert is_split_like_eager(bench, imported(tmp_path / "second.py", source).function)


# Tracebacks and warnings.


def test_a_traceback_has_the_users_own_lines(bench):
    def callee(x, index):
        x.sum().item()
        y = work(x)
        return y[index]

    def function(x, index):
        y = work(x)
        return callee(y, index)

    def frames(called):
        with pytest.raises(IndexError) as raised:
            called(bench.vector(), 8)
        return [(f.name, f.lineno, f.colno, f.line) for f in traceback.extract_tb(raised.tb) if f.filename == __file__]

    wrapped = graphtrack.capture(function)
    for i in CALLS:
        wrapped(bench.vector(i), 0)
    expected, found = frames(function), frames(wrapped)
    assert wrapped.stats.split_calls
    assert found[-1] == expected[-1]
    assert [frame for frame in found if frame in expected] == expected


def warning(x, log):
    y = work(x)
    warnings.warn("here" if y.isfinite().all() else "", UserWarning, stacklevel=1)
    warnings.warn("the caller" if y.isfinite().all() else "", UserWarning, stacklevel=2)
    return work(y)


def calls_warning(x, log):
    y = work(x)
    return warning(y, log)


def shown(bench, function, action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter(action)
        for i in CALLS:
            function(bench.vector(i), [])
    return [(str(each.message), each.filename, each.lineno) for each in caught if each.category is UserWarning]


@pytest.mark.parametrize("has_source", [True, False])
def test_the_users_warnings_come_on_every_call_from_their_own_lines(bench, has_source):
    exec("def function(x, log): return warning(work(x), log)", namespace := dict(globals()))
    function = calls_warning if has_source else namespace["function"]
    wrapped = graphtrack.capture(function)
    assert shown(bench, wrapped, "always") == shown(bench, function, "always")
    assert wrapped.stats.split_calls


@pytest.mark.parametrize("has_source", [True, False])
def test_a_warning_that_is_shown_once_is_not_shown_on_every_call(bench, has_source):
    exec("def function(x, log): return warning(work(x), log)", namespace := dict(globals()))
    wrapped = graphtrack.capture(calls_warning if has_source else namespace["function"])
    shown(bench, wrapped, "ignore")
    assert [message for message, *_ in shown(bench, wrapped, "default")] == ["here", "the caller"]
    assert wrapped.stats.split_calls


def test_the_compilers_warnings_are_not_given_again(bench, tmp_path):
    with pytest.warns(SyntaxWarning):
        module = imported(tmp_path / "warned.py", SOURCE.replace("* 2", "* (len(log) is 0)"))
    with warnings.catch_warnings():
        warnings.simplefilter("error", SyntaxWarning)
        assert is_split_like_eager(bench, module.function)


def test_reading_the_source_silences_no_other_threads_warning(tmp_path, monkeypatch):
    module, parse, sent = imported(tmp_path / "read.py", SOURCE + f"# {tmp_path}\n"), compile, []

    def compile_while_another_thread_warns(*args, **kwargs):
        thread = threading.Thread(target=warnings.warn, args=("from afar",))
        thread.start(), thread.join(), sent.append("from afar")
        return parse(*args, **kwargs)

    wrapped = graphtrack.capture(module.function)
    with warnings.catch_warnings(record=True, action="always") as caught, monkeypatch.context() as patch:
        patch.setattr("builtins.compile", compile_while_another_thread_warns)
        for _ in range(4):
            wrapped(torch.ones(8), [])
    assert [str(each.message) for each in caught if each.category is UserWarning] == sent != []
