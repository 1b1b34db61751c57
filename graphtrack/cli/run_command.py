"""`graphtrack run`: a program under `track()`, and a dump however it ends."""

import contextlib
import importlib.util
import os
import signal
import sys
import threading
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import TYPE_CHECKING, Any

import click

from graphtrack.errors import GraphtrackError
from graphtrack.liveness.text import plural, printable

if TYPE_CHECKING:
    from graphtrack.checker import Tracker


class _NoProgram(GraphtrackError):
    """There is nothing to run. Any other error is the program's own."""


def _rank_path(path: Path) -> Path:
    """`run.json` becomes `run.rank3.json` in a process that torchrun started."""
    rank = os.environ.get("RANK", "")
    if not rank.isdecimal():
        return path
    zipped = ".gz" if path.suffix == ".gz" else ""
    plain = Path(path.name.removesuffix(zipped))
    return path.with_name(f"{plain.stem}.rank{rank}{plain.suffix}{zipped}")


def _check_writable(path: Path) -> None:
    """Before the run, which may take hours."""
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        pass
    except OSError as error:
        raise GraphtrackError(printable(f"cannot write {path}: {error.strerror}")) from None
    if path.exists() and not path.is_file():  # a pipe or a device is written to
        needed, fits = path, not path.is_dir()
    else:  # a file is made beside its target and renamed, so it is the folder that counts
        needed = next(folder for folder in path.resolve().parents if folder.exists())
        fits = needed.is_dir()
    if not fits or not os.access(needed, os.W_OK):
        raise GraphtrackError(printable(f"cannot write {path}: {needed} is in the way, or is not writable"))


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


def _dump(tracker: "Tracker", path: Path) -> None:
    liveness = tracker.liveness()
    liveness.save(path)
    graphs = sum(not capture.warmup for capture in liveness.recording.captures)
    counts = f"{plural(graphs, 'graph')}, {plural(len(liveness.hazards), 'hazard')}"
    hint = "" if graphs else ". Child processes are not watched: start each one under `graphtrack run`."
    click.echo(f"graphtrack: wrote {printable(str(path))} ({counts}){hint}", err=True)


@contextlib.contextmanager
def _dump_on_sigterm(tracker: "Tracker", path: Path) -> Iterator[None]:
    """The program dies as it would have, with no cleanup, unless it sets a handler of its own."""
    process = os.getpid()

    def terminate(number: int, frame: FrameType | None) -> None:
        signal.signal(number, signal.SIG_IGN)  # torchrun may send another while the dump is written
        try:
            if os.getpid() == process:
                _dump(tracker, path)
        except GraphtrackError as error:
            click.echo(f"graphtrack: {error}", err=True)
        finally:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    previous = signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is terminate:
            signal.signal(signal.SIGTERM, previous)


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option(
    "-o",
    "--output",
    type=click.Path(readable=False, path_type=Path),
    default="graphtrack.json",
    show_default=True,
    help="The dump to write. Under torchrun each rank adds its number: graphtrack.rank0.json.",
)
@click.option("-m", "--module", "is_module", is_flag=True, help="PROGRAM is a module, as for `python -m`.")
@click.option(
    "--on-hazard",
    type=click.Choice(["raise", "warn", "record"]),
    default="raise",
    show_default=True,
    help="Stop the program at a hazard, or let it go on.",
)
@click.argument("program")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def command(output: Path, is_module: bool, on_hazard: Any, program: str, arguments: tuple[str, ...]) -> None:
    """Run a Python program, watch its CUDA graphs and write a dump.

    The dump is also written after an exception, SIGINT or SIGTERM. The exit code is the program's own,
    or 1 if that is 0 and there was a hazard.

    \b
    Examples:
      graphtrack run serve.py --batch 8
      graphtrack run -o run.json -m engine.server
      torchrun --nproc-per-node 2 --no-python graphtrack run train.py
    """
    path, process = _rank_path(output.absolute()), os.getpid()
    _check_writable(path)
    if path.resolve() == Path(program).resolve():
        raise GraphtrackError(printable(f"{output} is the program itself. Give `-o` another file."))
    from graphtrack.checker import track  # not at the top, so that `--help` need not wait for torch

    sys.argv = [program, *arguments]
    with track(on_hazard) as tracker, _dump_on_sigterm(tracker, path):
        status = _execute(program, is_module)
        if os.getpid() == process:  # a forked child comes by here too
            _dump(tracker, path)
    sys.exit(status or (1 if tracker.hazards else 0))
