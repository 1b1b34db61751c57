"""A tracker for a whole process, which leaves a dump however the process ends."""

import atexit
import multiprocessing
import os
import sys
import time
import weakref
from collections.abc import Hashable
from pathlib import Path
from typing import Any, Self

import click

from graphtrack.checker import Tracker
from graphtrack.cli.run_options import RunOptions, check_writable, dump_path, is_stream, parse_variable
from graphtrack.cli.worker_reports import WorkerReport
from graphtrack.compat.graph_hooks import process_hooks
from graphtrack.errors import GraphtrackError
from graphtrack.liveness.records import Hazard
from graphtrack.liveness.text import plural, printable
from graphtrack.observe.recorder import Recorder

_ALWAYS_SAVED = 8  # hazards; after those, a dump is written each time that their number has doubled
_PAUSE = 20  # between two dumps that no hazard calls for, in multiples of the time that the last one took

_running: weakref.WeakSet["ProcessTracker"] = weakref.WeakSet()


class ProcessTracker(Tracker):
    """That of the program which `graphtrack run` starts has a `path`. Any other process is a worker, as is a fork.

    Engines end their workers by signals. A handler in Python would keep one that hangs in a collective from dying, so
    a worker writes its dump beforehand: at a hazard, and at a replay once it has new graphs. With none it writes none.
    """

    def __init__(self, options: RunOptions, path: Path | None = None) -> None:
        super().__init__(options.on_hazard, stale=options.stale, ignore=options.ignore)
        self._options, self._path, self.is_worker = options, path, path is None
        self._has_graphs = self._is_due = self._is_finished = False
        self._next_save = 0.0
        self._hooks = process_hooks(replay=self._replay, exit=self._exit)

    def __enter__(self) -> Self:
        super().__enter__()
        self._hooks.acquire()
        _running.add(self)
        return self

    def __exit__(self, *error: object) -> None:
        if self in _running:
            _running.remove(self)
            self._hooks.release()
        super().__exit__(*error)

    def finish(self) -> None:
        """Write the last dump. Raises `GraphtrackError` if that fails, except in a worker, which only says so."""
        if self._is_finished:
            return
        self._is_finished = True
        if not self.is_worker:
            click.echo(f"graphtrack: {self._save()}", err=True)
        elif self._has_graphs:
            self._report(aloud=True)

    def _save(self) -> str:
        self._path = self._path or dump_path(self._options.output, pid=os.getpid())  # by now it knows its rank
        liveness = self.liveness()
        if self.is_worker:
            liveness.recording.about |= {"process": _process_name(), "pid": str(os.getpid())}
        liveness.save(self._path)
        graphs = sum(not capture.warmup for capture in liveness.recording.captures)
        counts = f"{plural(graphs, 'graph')}, {plural(len(liveness.hazards), 'hazard')}"
        return f"wrote {printable(str(self._path))} ({counts})"

    def _report(self, *, aloud: bool) -> None:
        """A full disk must not end the program, nor hide its hazards."""
        report, folder = WorkerReport(os.getpid(), _process_name(), list(self.hazards)), self._options.report_to
        self._is_due, start = False, time.monotonic()
        try:
            report.send(folder)
            try:
                report.outcome = self._save()
            except GraphtrackError as error:
                report.outcome, aloud = f"left no dump: {error}", True
            if not report.send(folder) and aloud:
                click.echo(report.headline(), err=True)
        except GraphtrackError as error:
            click.echo(f"graphtrack: {error}", err=True)
        self._next_save = (now := time.monotonic()) + _PAUSE * (now - start)

    def _save_early(self) -> None:
        if self.is_worker:
            self._report(aloud=True)
        elif self._path is not None and not is_stream(self._path):
            try:
                self._save()
            except GraphtrackError as error:
                click.echo(f"graphtrack: {error}", err=True)

    def _note_recorder(self, recorder: Recorder) -> None:
        super()._note_recorder(recorder)
        self._has_graphs, self._is_due = True, self.is_worker

    def _note_hazard(self, hazard: Hazard, keys: set[Hashable], *, innermost: bool) -> None:
        super()._note_hazard(hazard, keys, innermost=innermost)
        if (count := len(self.hazards)) <= _ALWAYS_SAVED or count.bit_count() == 1:
            self._save_early()

    def _replay(self, replay: Any, graph: Any) -> Any:
        result = replay(graph)
        if self._is_due and time.monotonic() >= self._next_save:
            self._report(aloud=False)
        return result

    def _exit(self, exit: Any, *args: Any, **kwargs: Any) -> None:
        try:
            self.finish()
        except GraphtrackError as error:
            click.echo(f"graphtrack: {error}", err=True)
        finally:
            exit(*args, **kwargs)

    def _become_worker(self) -> None:
        self._path, self.is_worker, self._next_save = None, True, 0.0
        self._has_graphs = self._is_due = self._is_finished = False
        self.hazards, self.own_hazards = [], []


def _after_fork() -> None:
    for tracker in _running:
        tracker._become_worker()


os.register_at_fork(after_in_child=_after_fork)


def _process_name() -> str:
    if multiprocessing.parent_process() is not None:
        return multiprocessing.current_process().name
    return os.path.basename(sys.argv[0] if sys.argv and sys.argv[0].endswith(".py") else sys.executable)


def watch_process(variable: str) -> None:
    """Track until the process ends, with the options in the text of `GRAPHTRACK_RUN`."""
    options = parse_variable(variable)
    if options.report_to is None:
        check_writable(dump_path(options.output, pid=os.getpid()))
    tracker = ProcessTracker(options).__enter__()
    atexit.register(tracker.__exit__)
    atexit.register(tracker.finish)
