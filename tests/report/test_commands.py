import json
import os
import pty
import random
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from graphtrack.cli import main
from graphtrack.liveness import Liveness
from graphtrack.liveness.records import Recording

MIB = 2**20
READERS = [("summary",), ("why",), ("check",), ("diff", "run.json")]
WRITERS = {
    ("html",): "run.html",
    ("export", "dot"): "run.dot",
    ("export", "graphml"): "run.graphml",
    ("export", "perfetto"): "run.trace.json",
    ("export", "snapshot"): "run.pickle",
}
COMMANDS = [*READERS, *WRITERS]


def test_summary_puts_hazards_first_then_the_pin_with_its_line(cli):
    result = cli("summary", "run.json")
    expected = [
        "(freed) replay of `decode` would read a freed storage",
        "64.0 MiB is kept alive only by `model.tail`, a 0-sized view",
        "model.py:42  self.tail = scores[:0]",
        "cuda:0: peak 125.0 MiB at step 130, 92.0 MiB alive at the end",
        "Pool 7 on cuda:0: reserves 128.0 MiB, needed 104.0 MiB (81%)",
        "warm-up of decode",
    ]
    places = [result.stdout.index(text) for text in expected]
    assert (places, result.exit_code, result.stderr) == (sorted(places), 0, "")


def test_summary_says_which_lines_a_pool_is_made_of_and_counts_what_it_leaves_out(cli):
    (pool,) = json.loads(cli("summary", "run.json", "--json", "--top", "2").stdout)["pools"]
    assert [(share["site"]["line"], share["nbytes"]) for share in pool["at_peak"]] == [(41, 64 * MIB), (43, 32 * MIB)]
    assert (pool["share_count"], pool["captures"]) == (3, [2])
    assert "and 1 more" in cli("summary", "run.json", "--top", "2").stdout


@pytest.mark.parametrize(
    ("wanted", "ids"),
    [
        ((), [3, 2, 6, 1, 7, 8]),
        (("4",), [4]),
        (("tail",), [3]),
        (("model.",), [3, 2]),
        (("model.py:42",), [3]),
        (("app/model.py:44",), [6, 5, 4]),  # 6 was made there, 5 first used, and 4 freed
    ],
)
def test_why_finds_storages_by_id_holder_or_line(cli, wanted, ids):
    stories = json.loads(cli("why", "run.json", *wanted, "--json").stdout)["storages"]
    assert [story["storage"]["id"] for story in stories] == ids


@pytest.mark.parametrize("wanted", ["99", "nobody", "del.py:42", "model.py:4"])
def test_why_says_so_when_nothing_matches(cli, wanted):
    result = cli("why", "run.json", wanted)
    assert (result.exit_code, result.stdout) == (2, "")
    assert wanted in result.stderr


@pytest.mark.parametrize(
    ("wanted", "texts"),
    [
        ("3", ["`model.tail` (in serve, serve.py:90)", "float32[0, 4096] view made at model.py:42", "aten.relu"]),
        ("5", ["first used at step 120", "freed at step 5000, serve.py:88  del bias", "triton.add_kernel"]),
        ("7", ["`window`", "of blob 8"]),
        ("8", ["belong to a numpy.ndarray", "storage 7: 4.0 KiB"]),
        ("1", ["No Python name leads to it"]),
    ],
)
def test_why_tells_a_storages_story(cli, wanted, texts):
    output = cli("why", "run.json", wanted).stdout
    assert [text for text in texts if text not in output] == []


def test_check_fails_on_a_hazard_in_any_dump(cli, run):
    run.hazards.clear()
    run.save("clean.json")
    assert cli("check", "clean.json").exit_code == 0
    result = cli("check", "clean.json", "run.json")
    assert result.exit_code == 1
    assert re.match(r"clean.json: ok.*\nrun.json: FAILED: 1 hazard\n\(freed\)", result.stdout)


@pytest.mark.parametrize(
    ("options", "exit_code"),
    [
        (f"--max-bytes {125 * MIB + 4096}", 0),
        (f"--max-bytes {125 * MIB + 4095}", 1),
        ("--max-bytes 0", 1),
        ("--max-bytes 125MiB --device cuda:0", 0),
        ("--max-pinned 64MiB", 0),
        ("--max-pinned 64MB", 1),
        ("--max-pinned 0 --device cpu", 0),
        ("--max-bytes 1 --device cuda", 2),
        ("--max-bytes lots", 2),
    ],
)
def test_check_fails_from_the_first_byte_past_a_limit(cli, run, options, exit_code):
    run.hazards.clear()
    run.save("run.json")
    result = cli("check", "run.json", "--json", *options.split())
    assert result.exit_code == exit_code
    assert exit_code == 2 or json.loads(result.stdout)["passed"] == (exit_code == 0)


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
def test_a_bad_dump_gets_one_line_and_exit_code_2(cli, command):
    Path("cut.json").write_bytes(Path("run.json").read_bytes()[:500])
    for arguments in ["cut.json"], ["absent.json"], ["."], ["run.json", "--size-limit", "1kB"]:
        result = cli(*command, *arguments)
        assert (result.exit_code, result.stdout) == (2, "")
        assert re.fullmatch("graphtrack: cannot read .*\n", result.stderr)
    assert sorted(os.listdir()) == ["cut.json", "run.json"]


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
def test_an_empty_recording_is_no_error(cli, command):
    Liveness(Recording()).save("empty.json")
    assert cli(*command, "empty.json").exit_code == 0


@pytest.mark.parametrize(("command", "name"), WRITERS.items(), ids=WRITERS.values())
def test_nothing_is_overwritten_without_force_and_the_dump_never(cli, command, name):
    Path(name).write_text("mine")
    dump = Path("run.json").read_bytes()
    refused = cli(*command, "run.json")
    assert (refused.exit_code, Path(name).read_text()) == (2, "mine")
    assert "--force" in refused.stderr
    assert cli(*command, "run.json", "--force").exit_code == 0
    assert Path(name).read_bytes() != b"mine"
    assert cli(*command, "run.json", "--force", "-o", "./run.json").exit_code == 2
    assert Path("run.json").read_bytes() == dump


@pytest.mark.parametrize("command", READERS, ids=" ".join)
def test_names_with_markup_or_escapes_stay_text_in_the_terminal(cli, marked_up, markup, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "1000")
    marked_up.save("marked.json")
    output = cli(*command, "marked.json").stdout
    assert markup[1] in output
    assert output.replace("\n", "").isprintable()
    as_json = cli(*command, "marked.json", "--json").stdout
    assert json.dumps(markup[0])[1:-1] in as_json
    assert as_json.replace("\n", "").isprintable()


@pytest.mark.parametrize("name", ["summary", "why", "check", "diff", "html", "export"])
def test_the_examples_in_each_help_parse(cli, name):
    examples = re.findall(r"^ +graphtrack \w+ ([^|\n]*)", cli(name, "--help").stdout, re.M)
    assert len(examples) >= 2
    for example in examples:
        main.get_command(None, name).make_context(name, shlex.split(example))


def test_no_command_imports_torch(cli):
    program = f"""
import sys
from graphtrack.cli import main
for command in {[*COMMANDS, ("--help",)]}:
    main([*command, "run.json"], standalone_mode=False)
sys.exit("torch" in sys.modules or "triton" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert set(WRITERS.values()) <= set(os.listdir())


def test_a_terminal_shows_progress_and_one_limited_to_ascii_still_gets_the_report(cli, run):
    run.recording.holders[0].path = "modèle.tail"
    run.save("run.json")
    screen, terminal = pty.openpty()
    done = subprocess.run(
        [sys.executable, "-c", "from graphtrack.cli import main; main()", "why", "run.json", "3"],
        stdout=subprocess.PIPE,
        stderr=terminal,
        env=os.environ | {"PYTHONIOENCODING": "ascii", "TERM": "xterm"},
    )
    os.close(terminal)
    with open(screen, "rb", buffering=0) as shown:
        assert b"Reading run.json" in shown.read(2**16)
    assert rb"mod\xe8le.tail" in done.stdout


def test_the_page_names_the_extra_that_it_needs(cli, monkeypatch):
    monkeypatch.delattr("graphtrack.report.chart", raising=False)
    monkeypatch.delitem(sys.modules, "graphtrack.report.chart", raising=False)
    monkeypatch.setitem(sys.modules, "bokeh", None)
    result = cli("html", "run.json")
    assert result.exit_code == 2
    assert "pip install 'graphtrack[html]'" in result.stderr


def mutate(document, rng):
    """Change, repeat or remove one value, anywhere."""
    values = [0, 1, 2, 3, 7, -1, 102, 2**31, 2**62, 2**63 - 1, 2**64, 0.5, None, True, "", "cuda:999", "meta", [], {}]
    parent, key = document, rng.choice(list(document))
    while isinstance(parent[key], dict | list) and parent[key] and rng.random() < 0.97:
        parent = parent[key]
        key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
    if rng.random() < 0.15:
        del parent[key]
    elif isinstance(parent, list) and rng.random() < 0.3:
        parent.append(parent[key])
    else:
        alike = [value for value in values if type(value) is type(parent[key])]
        parent[key] = rng.choice(alike if alike and rng.random() < 0.8 else values)


def test_whatever_a_damaged_dump_holds_every_command_reports_on_it_or_refuses_it(cli):
    loaded, rounds = 0, int(os.environ.get("FUZZ_ROUNDS", "150"))
    for seed in range(rounds):
        rng, document = random.Random(seed), json.loads(Path("run.json").read_text())
        for _ in range(rng.choice([1, 1, 1, 2, 4])):
            mutate(document, rng)
        Path("damaged.json").write_text(json.dumps(document))
        if (result := cli("summary", "damaged.json")).exit_code:
            assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
            continue
        loaded += 1
        for command in READERS[1:]:
            assert cli(*command, "damaged.json").exit_code in (0, 1)
        for command in list(WRITERS)[bool(loaded % 10) :]:  # Bokeh takes long, so one time in ten
            assert cli(*command, "damaged.json", "--force").exit_code == 0
    assert rounds / 5 < loaded < rounds * 4 / 5
