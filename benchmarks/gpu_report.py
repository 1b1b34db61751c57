"""`make gpu`: the tests and the benchmarks in stages, the most telling first, and one report of them all."""

import contextlib
import importlib.metadata
import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import click
import torch

ROOT = Path(__file__).parents[1]
PACKAGES = ("torch", "triton", "transformers", "tensordict")
GRACE_SECONDS = 20  # after Ctrl-C, for pytest to say what had failed
TAIL_LINES = 15


@dataclass(frozen=True, slots=True)
class Stage:
    commands: list[list[str]]  # Python's arguments
    is_table: bool = False
    folder: Path = ROOT


def stages(folder: Path, workers: str, quick: bool) -> dict[str, Stage]:
    def tests(*selection: str) -> Stage:
        return Stage([["-m", "pytest", "-q", "-rsfE", "--tb=short", "--dist=worksteal", "-n", workers, *selection]])

    def table(part: str) -> Stage:
        return Stage([["-m", "benchmarks", "--markdown", part, *["--quick"] * quick]], is_table=True)

    def alone_and_compared(part: str) -> Stage:
        """`capture` alone first, so that there is a table even if the compiler uses up the stage's time."""
        (command,) = table(part).commands
        return Stage([[*command, "--peer", "capture"], *[command] * (not quick)], is_table=True)

    dump = [["demo"], ["check", "graphtrack-demo.json"], ["html", "--force", "graphtrack-demo.json"]]
    return {
        "cuda": tests("-m", "cuda"),
        "dump": Stage([["-m", "graphtrack", *command] for command in dump], folder=folder),
        "replay": tests("-m", "not cuda", "tests/replay"),
        "rest": tests("-m", "not cuda", "--ignore=tests/replay"),
        **{part: table(part) for part in ("bandwidth", "throughput", "calls", "memory", "startup", "track")},
        **{part: alone_and_compared(part) for part in ("programs", "hostile")},
    }


def machine(quick: bool) -> str:
    """The card, the driver and the versions."""
    card = torch.cuda.get_device_properties(0)
    driver = "no nvidia-smi to name the driver"
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0"]
        driver = f"driver {subprocess.run(query, capture_output=True, text=True).stdout.strip()}"
    installed = {found.name.lower(): found.version for found in reversed([*importlib.metadata.distributions()])}
    versions = [f"{name} {installed[name]}" if name in installed else f"no {name}" for name in PACKAGES]
    facts = [
        f"{torch.cuda.device_count()} x {card.name}, {card.total_memory >> 30} GiB, sm_{card.major}{card.minor}",
        f"{driver}, CUDA {torch.version.cuda}",
        f"Python {platform.python_version()}, {', '.join(versions)}",
        f"{len(os.sched_getaffinity(0))} CPU cores",
        *["quick sizes: these figures only show that the benchmarks run"] * quick,
    ]
    return f"# graphtrack on {card.name}\n\n" + "".join(f"- {fact}\n" for fact in facts)


def run(stage: Stage, log: Path, limit_seconds: int) -> tuple[str, str]:
    """Returns the verdict, and what the commands printed. The log has their standard error too."""
    deadline, printed = time.monotonic() + limit_seconds, []
    with log.open("w", encoding="utf-8") as errors:
        for command in stage.commands:
            print(f"$ python {shlex.join(command)}", file=errors, flush=True)
            output, code = _run_until(deadline, [sys.executable, "-u", *command], stage.folder, errors.fileno())
            print(output, file=errors, flush=True)
            printed.append(output)
            if code != 0:
                return f"stopped at its limit of {limit_seconds} s" if code is None else "failed", "".join(printed)
    return "passed", "".join(printed)


def _run_until(deadline: float, command: list[str], folder: Path, errors: int) -> tuple[str, int | None]:
    """The exit code is None if time ran out. Nothing that the command started is left running."""
    process = subprocess.Popen(
        command, cwd=folder, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors, encoding="utf-8",
        errors="replace", process_group=0,
    )  # fmt: skip
    try:
        return process.communicate(timeout=max(deadline - time.monotonic(), 0))[0], process.returncode
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=GRACE_SECONDS)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return process.communicate()[0], None


def section(name: str, stage: Stage, verdict: str, seconds: float, printed: str, log: Path) -> str:
    text = f"## {name}: {verdict} ({seconds:.0f} s)\n\n"
    if stage.is_table:
        text += printed
    if not stage.is_table or verdict != "passed":
        lines = (printed if verdict == "passed" else log.read_text(encoding="utf-8", errors="replace")).splitlines()
        shown = [line for line in lines if line.strip()][-1 if verdict == "passed" else -TAIL_LINES :]
        text += "".join(f"    {line}\n" for line in shown)
    return text.rstrip() + "\n"


@click.command()
@click.argument("names", metavar="[STAGE]...", nargs=-1)
@click.option("--folder", type=click.Path(file_okay=False, resolve_path=True, path_type=Path), default="build/gpu")
@click.option("--workers", default="2", help="pytest-xdist's processes.")
@click.option("--limit", default=540, type=click.IntRange(1), help="Seconds for each stage.")
@click.option("--quick", is_flag=True, help="Run the benchmarks at small sizes.")
def main(names: tuple[str, ...], folder: Path, workers: str, limit: int, quick: bool) -> None:
    """Run the stages (by default all), and write FOLDER/report.md. It keeps those of earlier runs on this machine."""
    known = stages(folder, workers, quick)
    if unknown := [name for name in names if name not in known]:
        raise click.UsageError(f"No stage is called {unknown[0]!r}. The stages are: {', '.join(known)}.")
    if not torch.cuda.is_available():
        raise click.ClickException(f"torch {torch.__version__} finds no CUDA device. `make test` needs none.")
    folder.mkdir(parents=True, exist_ok=True)
    report, header, failed = folder / "report.md", machine(quick), []
    earlier, *parts = re.split(r"\n(?=## )", report.read_text(encoding="utf-8")) if report.exists() else [""]
    sections = {part[3:].partition(":")[0]: part for part in parts if earlier == header}
    click.echo(header)
    for name in names or known:
        start, log = time.monotonic(), folder / f"{name}.log"
        click.echo(f"Running {name}. Its log is {log}.")
        verdict, printed = run(known[name], log, limit)
        sections[name] = section(name, known[name], verdict, time.monotonic() - start, printed, log)
        click.echo(sections[name])
        failed += [name] * (verdict != "passed")
        ordered = (sections.get(each, f"## {each}: not run\n") for each in known)
        report.write_text("\n".join([header, *ordered]), encoding="utf-8")
    click.echo(f"Wrote {report}.")
    if failed:
        raise click.ClickException(f"These stages did not pass: {', '.join(failed)}.")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the stage under way is stopped too
    main()
