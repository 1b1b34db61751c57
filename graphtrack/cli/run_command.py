"""`graphtrack run`: a program and its workers under `track()`, and their dumps however they end."""

import contextlib
import importlib.util
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from importlib.machinery import SourceFileLoader
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import TYPE_CHECKING, Any

import click

from graphtrack.cli import worker_reports
from graphtrack.cli.run_options import RunOptions, check_writable, dump_path, run_options
from graphtrack.errors import GraphtrackError
from graphtrack.liveness.text import printable

if TYPE_CHECKING:
    from graphtrack.cli.process_tracker import ProcessTracker


class _NoProgram(GraphtrackError):
    """There is nothing to run. Any other error is the program's own."""


def _load_script(script: str, main: ModuleType) -> CodeType:
    path = os.path.abspath(script)
    if os.path.isdir(path):
        path = os.path.join(path, "__main__.py")
    loader = SourceFileLoader("__main__", path)
    try:
        source = loader.get_data(path)
    except OSError as error:
        raise _NoProgram(printable(f"cannot read {script}: {error.strerror}")) from None
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    main.__file__, main.__loader__ = path, loader
    return compile(source, path, "exec", dont_inherit=True)


def _find_module(name: str) -> Any:
    package = name.rpartition(".")[0]
    # `find_spec` would import it too, and an error in its `__init__.py` would pass for a missing module.
    if package and _find_module(package) is not None:
        importlib.import_module(package)
    try:
        return importlib.util.find_spec(name)
    except (ImportError, ValueError) as error:
        raise _NoProgram(printable(f"cannot find module {name}: {error}")) from None


def _load_module(name: str, main: ModuleType) -> CodeType:
    sys.path.insert(0, os.getcwd())
    spec = _find_module(name)
    if spec is not None and spec.submodule_search_locations is not None:
        spec = _find_module(name := f"{name}.__main__")
    code: CodeType | None = spec.loader.get_code(spec.name) if spec and hasattr(spec.loader, "get_code") else None
    if code is None:
        raise _NoProgram(printable(f"there is no module {name} to run"))
    main.__file__, main.__loader__, main.__spec__, main.__package__ = spec.origin, spec.loader, spec, spec.parent
    sys.argv[0] = spec.origin
    return code


def _exit_code(error: BaseException) -> int:
    """Report the end of the program as Python would."""
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return error.code or 0
        print(error.code, file=sys.stderr)
        return 1
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_globals is globals():
        trace = trace.tb_next
    sys.excepthook(type(error), error.with_traceback(trace), trace)
    sys.last_value = error  # its frames are holders
    return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1


def _execute(program: str, is_module: bool) -> int:
    main = sys.modules["__main__"] = ModuleType("__main__")
    earlier = set(threading.enumerate())
    status = 0
    try:
        exec((_load_module if is_module else _load_script)(program, main), vars(main))
    except _NoProgram:
        raise
    except BaseException as error:
        status = _exit_code(error)
    if any(not thread.daemon for thread in set(threading.enumerate()) - earlier):
        from graphtrack.compat.graph_hooks import wait_for_threads

        try:
            wait_for_threads()
        except KeyboardInterrupt as error:
            status = _exit_code(error)
    return status


def _wait_for_workers(earlier: list[BaseProcess]) -> int:
    """Python would do so only after this command has summed up."""
    from graphtrack.compat.graph_hooks import run_exit_functions

    try:
        if set(multiprocessing.active_children()).difference(earlier):
            run_exit_functions()
    except KeyboardInterrupt as error:
        return _exit_code(error)
    return 0


def _sum_up(tracker: "ProcessTracker", options: RunOptions) -> bool:
    """Returns whether any process had a hazard."""
    reports = worker_reports.received(options.report_to)
    for line in worker_reports.summary_lines(reports, len(tracker.hazards)):
        click.echo(line, err=True)
    return bool(tracker.hazards) or any(report.hazards for report in reports)


@contextlib.contextmanager
def _on_sigterm(last_words: Callable[[], None]) -> Iterator[None]:
    """The program dies as it would have, with no cleanup, unless it sets a handler of its own."""

    def terminate(number: int, frame: FrameType | None) -> None:
        signal.signal(number, signal.SIG_IGN)  # torchrun may send another while the dump is written
        try:
            last_words()
        except GraphtrackError as error:
            click.echo(f"graphtrack: {error}", err=True)
        finally:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def restore() -> None:
        if signal.getsignal(signal.SIGTERM) is terminate:
            signal.signal(signal.SIGTERM, previous)

    previous = signal.signal(signal.SIGTERM, terminate)
    os.register_at_fork(after_in_child=restore)
    try:
        yield
    finally:
        restore()


@click.command("run", context_settings={"allow_interspersed_args": False})
@run_options
@click.option("-m", "--module", "is_module", is_flag=True, help="PROGRAM is a module, as for `python -m`.")
@click.argument("program")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def command(output: Path, is_module: bool, program: str, arguments: tuple[str, ...], **given: Any) -> None:
    """Run a Python program, watch its CUDA graphs and write a dump.

    The Python processes that it starts are watched too, and each that has graphs writes a dump of its own.
    A dump is also written at a hazard, and after an exception, SIGINT or SIGTERM. The exit code is the
    program's own, or 1 if that is 0 and any process had a hazard.

    \b
    Examples:
      graphtrack run serve.py --batch 8
      graphtrack run -o run.json -m engine.server
      graphtrack run --stale --ignore num_tokens train.py
      torchrun --nproc-per-node 2 --no-python graphtrack run train.py

    Where the command line is not yours, put the options in GRAPHTRACK_RUN.
    """
    path, earlier = dump_path(output.absolute()), multiprocessing.active_children()
    check_writable(path)
    if path.resolve() == Path(program).resolve():
        raise GraphtrackError(printable(f"{output} is the program itself. Give `-o` another file."))
    # Not at the top, so that `--help` need not wait for torch.
    from graphtrack.cli.process_tracker import ProcessTracker

    sys.argv = [program, *arguments]
    with contextlib.ExitStack() as cleanup:
        options = cleanup.enter_context(worker_reports.following_workers(RunOptions(output.absolute(), **given)))
        tracker = cleanup.enter_context(ProcessTracker(options, path))

        def last_words() -> None:
            tracker.finish()
            _sum_up(tracker, options)
            cleanup.close()

        with _on_sigterm(last_words):
            status = _execute(program, is_module)
            tracker.finish()
            if tracker.is_worker:  # a forked child comes by here too
                sys.exit(status)
            status = _wait_for_workers(earlier) or status
            has_hazards = _sum_up(tracker, options)
    sys.exit(status or int(has_hazards))
