import errno
import gzip
import json
import os
import pickle
import re
import resource
import threading
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

import graphtrack
from graphtrack import GraphtrackError
from graphtrack.liveness import Liveness, dump
from graphtrack.liveness.records import Recording, Site, Storage


@pytest.mark.parametrize("name", ["run.json", "new/folder/run.json.gz"])
def test_a_saved_recording_loads_equal(random_runs, tmp_path, name):
    for run in random_runs[:30]:
        run.save(tmp_path / name)
        assert graphtrack.load(str(tmp_path / name)).recording == run.recording
    assert (tmp_path / name).read_bytes().startswith(b"\x1f\x8b") == name.endswith(".gz")


def test_a_version_1_file_still_loads(version1):
    run = graphtrack.load(version1)
    made = Site("/srv/app/model.py", 41, "forward", "scores = x @ self.weight")
    assert run.pinned_by_empty_views() == [
        Storage(3, "cuda:0", 127 << 40, 2**26, "intermediate", 102, None, made, pool=7)
    ]
    assert [str(reason) for reason in run.why_alive(3)] == [
        "`model.tail` holds a float32[0, 4096] view made at model.py:42, of storage 3 (64.0 MiB)"
    ]
    assert [(hazard.kind, hazard.storage) for hazard in run.hazards] == [("freed", 5)]
    assert run.peak_nbytes == (4 + 16 + 64 + 32 + 1 + 8) * 2**20 + 4096


def test_todays_writer_still_writes_version_1(version1, tmp_path):
    graphtrack.load(version1).save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(version1.read_text())


def test_the_format_page_documents_exactly_the_schemas_fields():
    page = (Path(__file__).parents[2] / "docs" / "dump-format.md").read_text()
    sections = dict(re.findall(r"^### (\w+)\n(.*?)(?=^#|\Z)", page, re.M | re.S))
    for name, definition in dump.schema()["$defs"].items():
        assert set(re.findall(r"^\| `(\w+)`", sections[name], re.M)) == definition["properties"].keys()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("style", [{}, {"indent": "\t", "sort_keys": True}, {"indent": 4, "ensure_ascii": False}])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_dump_saved_again_by_an_editor_loads_the_same(version1, tmp_path, encoding, style, pack):
    document = json.loads(version1.read_text())
    document["about"]["note"] = "größe 重み 🙂"
    text = "\n" + json.dumps(document, **style) + "\n"
    (tmp_path / "run").write_bytes(pack(text.replace("\n", "\r\n").encode(encoding)))
    expected = graphtrack.load(version1).recording
    expected.about["note"] = document["about"]["note"]
    assert graphtrack.load(tmp_path / "run").recording == expected


def test_fields_added_by_a_later_release_are_ignored(version1, tmp_path):
    document = json.loads(version1.read_text())
    document["streams"] = document["storages"][0]["stream"] = [1]
    (tmp_path / "run.json").write_text(json.dumps(document))
    assert graphtrack.load(tmp_path / "run.json").recording == graphtrack.load(version1).recording


def refusal(path, **options):
    with pytest.raises(GraphtrackError) as caught:
        graphtrack.load(path, **options)
    assert str(caught.value).isprintable()
    return str(caught.value)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "it is empty"),
        (b"step,bytes\n1,2\n", "not a graphtrack dump"),
        (b"[]", "not a graphtrack dump"),
        (b'{"traceEvents": []}', "not a graphtrack dump"),
        (b"<!DOCTYPE html>", "not a graphtrack dump"),
        (pickle.dumps({"segments": []}), "pickle"),
        (b'{"a":' * 2_000_000, "nests too deeply"),  # Python 3.14 goes as deep as the stack allows
        (b'{"format": "graphtrack", "version": 3, "storages": "all new"}', "version 3.*upgrade"),
        (b'{"format": "graphtrack", "version": "1"}', "version"),
        (b'{"format": "graphtrack", "version": 1}', "missing required field"),
        (b'{"format": "graphtrack", "version": 1, "about": {"a": "\xe9"}}', "UTF-8"),
        (b"\x1f\x8bnonsense at some length", "gzip stream is damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_foreign_or_newer_file_gets_a_reason(tmp_path, content, reason):
    (tmp_path / "run.json").write_bytes(content)
    assert re.search(f"run.json: .*{reason}", refusal(tmp_path / "run.json"))


def test_a_missing_file_or_a_folder_gets_a_reason(tmp_path):
    assert "No such file" in refusal(tmp_path / "absent\n.json")
    assert "directory" in refusal(tmp_path)
    assert "null" in refusal(tmp_path / "nul\0")


@pytest.mark.parametrize("pack", [bytes, gzip.compress, lambda data: data.decode().encode("utf-16")])
def test_a_file_cut_anywhere_is_called_cut(version1, tmp_path, pack):
    data = pack(version1.read_bytes().strip())
    for length in range(5, len(data), 7):
        (tmp_path / "run.json").write_bytes(data[:length])
        assert "cut short" in refusal(tmp_path / "run.json")


@pytest.mark.parametrize(
    ("table", "field", "value", "reason"),
    [
        ("storages", "pool", 99, "a storage names pool 99"),
        ("storages", "born_at", 99, r"storages\[0\] names site 99"),
        ("storages", "born_at", -1, "born_at"),
        ("storages", "id", 2, "several storages have id 2"),
        ("storages", "died", 3, "before its birth"),
        ("storages", "nbytes", -1, r"\$.storages\[0\].nbytes"),
        ("storages", "nbytes", 10**400, "nbytes"),
        ("storages", "origin", "\x1b[2J", "origin"),
        ("views", "storage", 99, "a view names storage 99"),
        ("views", "strides", [1], "2 sizes and 1 strides"),
        ("ops", "reads", [99], "an op names view 99"),
        ("ops", "aliases", [99], "an op names view 99"),
        ("ops", "capture", 99, "an op names capture 99"),
        ("ops", "step", 102, "several ops have step 102"),
        ("captures", "pool", 99, "a capture names pool 99"),
        ("holders", "view", 99, "a holder names view 99"),
        ("hazards", "storage", 99, "a hazard names storage 99"),
        ("hazards", "capture", 99, "a hazard names capture 99"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_dangling_id_or_an_impossible_value_is_named(version1, tmp_path, table, field, value, reason):
    document = json.loads(version1.read_text())
    document[table][0][field] = value
    (tmp_path / "run.json").write_text(json.dumps(document))
    assert re.search(reason, refusal(tmp_path / "run.json"))


def test_a_file_past_the_size_limit_is_refused_unread(tmp_path):
    with open(tmp_path / "run.json", "wb") as file:
        file.truncate(2**29 + 1)  # sparse, and all zeros: reading any of it would give another reason
    assert "size limit of 512.0 MiB" in refusal(tmp_path / "run.json")


def test_the_size_limit_counts_bytes_after_decompression(version1, tmp_path):
    data = version1.read_bytes() + b" " * 100_000
    (tmp_path / "run.json.gz").write_bytes(gzip.compress(data))
    assert "size limit" in refusal(tmp_path / "run.json.gz", size_limit=len(data) - 1)
    assert len(graphtrack.load(tmp_path / "run.json.gz", size_limit=len(data)).storages) == 9


def test_damaged_bytes_load_or_get_a_one_line_reason(version1, tmp_path):
    plain, path, outcomes = version1.read_bytes(), tmp_path / "run.json", Counter()
    tokens = [b"7", b"-", b"e999", b"9" * 30, b"null", b"[", b'"', b"\\n", b"\\ud800"]
    splice = st.tuples(st.integers(0, len(plain)), st.integers(0, 2), st.binary(max_size=2) | st.sampled_from(tokens))

    @seed(0)
    @settings(max_examples=1500, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow])
    @given(st.sampled_from(["plain", "gzip", "utf-16"]), st.lists(splice, min_size=1, max_size=3))
    def damage(form, splices):
        forms = {"plain": plain, "gzip": gzip.compress(plain, mtime=0), "utf-16": plain.decode().encode("utf-16")}
        data = bytearray(forms[form])
        for at, removed, inserted in splices:
            at %= len(data)
            data[at : at + removed] = inserted
        path.write_bytes(data)
        try:
            graphtrack.load(path)
            outcomes["loaded"] += 1
        except GraphtrackError as error:
            assert str(error).startswith(f"cannot read {path}: ")
            assert str(error).isprintable()
            outcomes["refused"] += 1

    damage()
    assert min(outcomes["loaded"], outcomes["refused"]) > 20


def test_a_file_name_that_is_not_utf8_does_not_stop_a_dump(tmp_path):
    site = Site(os.fsdecode(b"/caf\xe9/model.py"), 3)
    Liveness(Recording([Storage(1, "cpu", 64, 8, "external", 0, born_at=site)])).save(tmp_path / "run.json")
    assert graphtrack.load(tmp_path / "run.json").storages[0].born_at == Site("/caf?/model.py", 3)


def test_a_disk_that_fills_midway_leaves_the_old_dump_and_nothing_else(version1, tmp_path):
    run, path = graphtrack.load(version1), tmp_path / "run.json"
    path.write_text("old")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))  # the kernel then takes 1,000 bytes and no more
    try:
        with pytest.raises(GraphtrackError, match=r"cannot write .*run.json: File too large"):
            run.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (os.listdir(tmp_path), path.read_text()) == (["run.json"], "old")
    run.save(path)
    assert graphtrack.load(path).recording == run.recording


@pytest.mark.parametrize(
    ("fault", "seen"),
    [(OSError(errno.ENOSPC, "No space left on device"), GraphtrackError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_fault_at_the_last_moment_leaves_no_file(version1, tmp_path, monkeypatch, fault, seen):
    def fail(descriptor):
        raise fault

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(seen):
        graphtrack.load(version1).save(tmp_path / "run.json")
    assert os.listdir(tmp_path) == []


def test_saving_where_no_file_can_be_is_an_error(tmp_path):
    (tmp_path / "file").touch()
    for path in tmp_path, tmp_path / "file" / "run.json", tmp_path / "nul\0":
        with pytest.raises(GraphtrackError, match="cannot write"):
            Liveness(Recording()).save(path)


def test_saving_keeps_a_link_a_link_and_a_private_file_private(tmp_path):
    (tmp_path / "real.json").touch(0o600)
    (tmp_path / "link.json").symlink_to("real.json")
    Liveness(Recording(about={"rank": "1"})).save(tmp_path / "link.json")
    assert graphtrack.load(tmp_path / "real.json").recording.about == {"rank": "1"}
    assert (tmp_path / "link.json").is_symlink()
    assert (tmp_path / "real.json").stat().st_mode & 0o777 == 0o600


def test_a_dump_passes_through_a_pipe(version1, tmp_path):
    run, pipe = graphtrack.load(version1), tmp_path / "pipe.gz"
    os.mkfifo(pipe)
    writer = threading.Thread(target=run.save, args=[pipe], daemon=True)
    writer.start()
    assert graphtrack.load(pipe).recording == run.recording
    writer.join()
    assert pipe.is_fifo()
