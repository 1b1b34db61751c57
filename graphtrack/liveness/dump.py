"""The dump format: a recording as versioned JSON, plain or gzipped. See docs/dump-format.md."""

import gzip
import json
import os
import zlib
from typing import Annotated, Any, BinaryIO

import msgspec
from msgspec import structs

from graphtrack.errors import GraphtrackError
from graphtrack.liveness.files import StrPath, write_atomically
from graphtrack.liveness.integrity import check_integrity
from graphtrack.liveness.records import Capture, Hazard, Holder, Op, Pool, Recording, Site, Storage, View
from graphtrack.liveness.text import format_nbytes, printable

FORMAT = "graphtrack"
VERSION = 2
SIZE_LIMIT = 512 * 2**20

# Version 2 only adds kinds of hazard, which a reader of version 1 would take for damage.
_KINDS_OF_VERSION_1 = {"freed", "moved", "rebound", "overwritten", "not_captured"}

_TABLES: dict[str, type[msgspec.Struct]] = {
    "storages": Storage,
    "views": View,
    "ops": Op,
    "captures": Capture,
    "pools": Pool,
    "holders": Holder,
    "hazards": Hazard,
}
_SITE_FIELDS = {
    table: [field.name for field in structs.fields(record) if field.type == Site | None]
    for table, record in _TABLES.items()
}


def _row_type(table: str) -> type[msgspec.Struct]:
    """A record as the file has it: a few source lines recur in most records, so each is an index into `sites`."""
    index = Annotated[int, msgspec.Meta(ge=0, description="An index into `sites`.")]
    fields: list[Any] = [
        (field.name, index | None if field.name in _SITE_FIELDS[table] else field.type, field.default)
        for field in structs.fields(_TABLES[table])
    ]
    return msgspec.defstruct(_TABLES[table].__name__, fields, gc=False)


_Dump: Any = msgspec.defstruct(
    "Dump",
    [
        ("format", str),
        ("version", int),
        *((table, list[_row_type(table)]) for table in _TABLES),  # type: ignore[misc]
        ("sites", list[Site]),
        ("about", dict[str, str], {}),
    ],
)


class _Envelope(msgspec.Struct):
    format: Any = None
    version: Any = None


def schema() -> dict[str, Any]:
    """Return the JSON Schema of a dump."""
    return msgspec.json.schema(_Dump)


def _oldest_version(recording: Recording) -> int:
    """The oldest that can hold the recording, so that earlier releases open all that they can."""
    return 1 if _KINDS_OF_VERSION_1.issuperset(hazard.kind for hazard in recording.hazards) else VERSION


def write_dump(recording: Recording, path: StrPath) -> None:
    sites: dict[Site, int] = {}
    document: dict[str, Any] = {"format": FORMAT, "version": _oldest_version(recording), "about": recording.about}
    for table, names in _SITE_FIELDS.items():
        rows = document[table] = []
        for record in getattr(recording, table):
            indices = {name: sites.setdefault(site, len(sites)) for name in names if (site := getattr(record, name))}
            rows.append(structs.replace(record, **indices))
    document["sites"] = list(sites)
    try:
        data = msgspec.json.encode(document)
    except UnicodeEncodeError:
        # Python gives a file name that is not UTF-8 lone surrogates, which JSON cannot hold.
        data = json.dumps(msgspec.to_builtins(document), ensure_ascii=False).encode(errors="replace")
    write_atomically(path, gzip.compress(data, 6, mtime=0) if os.fspath(path).lower().endswith(".gz") else data)


def read_dump(path: StrPath, size_limit: int = SIZE_LIMIT) -> Recording:
    """Read a dump, or raise `GraphtrackError` with one line that says what is wrong with the file."""
    try:
        with open(path, "rb") as file:
            data = _read(file, size_limit)
        recording = _decode(_as_utf8(data))
        check_integrity(recording)
        return recording
    except GraphtrackError as error:
        reason = str(error)
    except EOFError:
        reason = "it is cut short: the gzip stream ends early"
    except (gzip.BadGzipFile, zlib.error) as error:
        reason = f"its gzip stream is damaged ({error})"
    except OSError as error:
        reason = error.strerror or str(error)
    except UnicodeDecodeError as error:
        at_end = error.encoding != "utf-8" and error.end == len(error.object)
        reason = "it is cut short in a character" if at_end else "it is not UTF-8, UTF-16 or UTF-32 text"
    except RecursionError:
        reason = "it is not a graphtrack dump: its JSON nests too deeply"
    except msgspec.ValidationError as error:
        reason = f"it is damaged: {str(error)[-200:]}"
    except msgspec.DecodeError as error:
        reason = "it is cut short: the JSON ends early" if "truncated" in str(error) else f"it is damaged: {error}"
    except ValueError as error:  # a name that no file can have
        reason = str(error)
    raise GraphtrackError(printable(f"cannot read {os.fspath(path)}: {reason}"))


def _read(file: Any, size_limit: int) -> bytearray:
    too_large = GraphtrackError(
        f"it is past the size limit of {format_nbytes(size_limit)} of JSON; "
        "raise the limit with --size-limit, or with load(path, size_limit=...)"
    )
    if os.fstat(file.fileno()).st_size > size_limit:
        raise too_large
    stream: BinaryIO | gzip.GzipFile = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    data = bytearray(stream.read(4096))
    _check_opening(bytes(data))
    while len(data) <= size_limit and (chunk := stream.read(2**22)):
        data += chunk
    if len(data) > size_limit:
        raise too_large
    return data


def _check_opening(opening: bytes) -> None:
    """Refuse a foreign file by its first bytes, however long it is."""
    if not opening:
        raise GraphtrackError("it is empty")
    if opening.startswith((b"\x80", b"PK")):
        raise GraphtrackError("it is not a graphtrack dump: it looks like a pickle or a zip file, and dumps are JSON")
    if opening.decode(json.detect_encoding(opening), "replace").lstrip()[:1] not in "{":
        raise GraphtrackError("it is not a graphtrack dump: it does not start with a JSON object")


def _as_utf8(data: bytearray) -> bytes | bytearray:
    encoding = json.detect_encoding(bytes(data[:4]))
    return data if encoding == "utf-8" else data.decode(encoding).encode()


def _decode(data: bytes | bytearray) -> Recording:
    header = msgspec.json.decode(data, type=_Envelope)
    if header.format != FORMAT:
        raise GraphtrackError(f'it is not a graphtrack dump: it lacks "format": "{FORMAT}"')
    if type(header.version) is not int or header.version < 1:
        raise GraphtrackError('it is damaged: "version" is not a positive whole number')
    if header.version > VERSION:
        raise GraphtrackError(
            f"it has format version {header.version}, and this graphtrack reads up to {VERSION}; upgrade graphtrack"
        )
    document = msgspec.json.decode(data, type=_Dump)
    tables = {table: _records(table, getattr(document, table), document.sites) for table in _TABLES}
    return Recording(**tables, about=document.about)


def _records(table: str, rows: list[Any], sites: list[Site]) -> list[Any]:
    """Turn rows into records, in place so that a large dump is not held twice."""
    record_type, names = _TABLES[table], _SITE_FIELDS[table]
    for i, row in enumerate(rows):
        for name in names:
            if (index := getattr(row, name)) is not None:
                if index >= len(sites):
                    raise GraphtrackError(f"it is damaged: {table}[{i}] names site {index}, which is not in the file")
                setattr(row, name, sites[index])
        rows[i] = record_type(*structs.astuple(row))
    return rows
