"""The plain records that a run leaves behind. A dump is one `Recording`.

Steps come from one counter for the whole process, so recordings can be merged. Ranges are half-open:
a storage is alive at step `s` if `born <= s < died`.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

# The bounds are checked only when a dump is loaded. They keep a damaged file's numbers within 64-bit arithmetic.
Natural = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Step = Annotated[int, Meta(ge=0, le=2**62)]
Shape = Annotated[tuple[Natural, ...], Meta(max_length=1024)]
Origin = Literal["input", "external", "intermediate", "output", "blob"]
HazardKind = Literal["freed", "moved", "rebound", "overwritten", "not_captured", "stale"]


class Site(Struct, frozen=True, gc=False):
    """A line of the user's program."""

    file: str
    line: int
    function: str = ""
    text: str = ""


class Storage(Struct, omit_defaults=True, gc=False):
    """One allocation. Its identity is `id`, a serial number: addresses get reused."""

    id: int
    device: str
    address: Natural
    nbytes: Natural
    origin: Origin
    born: Step
    died: Step | None = None
    born_at: Site | None = None
    died_at: Site | None = None
    pool: int | None = None
    owner: str | None = None  # in words: a blob's, or that of a pool's block which no op accounts for
    names: tuple[str, ...] = ()  # the paths by which tracked graphs reached it, which outlast its holders


class View(Struct, omit_defaults=True, gc=False):
    """A tensor's window on a storage. `offset` and `strides` count elements."""

    id: int
    storage: int
    dtype: str
    itemsize: Natural
    sizes: Shape
    strides: Shape
    offset: Natural = 0
    made_at: Site | None = None


class Op(Struct, omit_defaults=True, gc=False):
    """An operator call or a kernel launch. `reads`, `writes` and `aliases` are view ids."""

    step: Step
    name: str
    reads: tuple[int, ...] = ()
    writes: tuple[int, ...] = ()
    aliases: tuple[int, ...] = ()  # views that it made without touching their bytes
    site: Site | None = None
    capture: int | None = None


class Capture(Struct, omit_defaults=True, gc=False):
    """One recorded graph, or the warm-up call before it."""

    id: int
    name: str
    site: Site | None = None
    pool: int | None = None
    warmup: bool = False
    replays: Natural = 0
    plan: tuple[str, ...] = ()  # what a replay does, in lines of words
    inputs: tuple[str, ...] = ()  # the tensors that it is given, as `x: float32[8, 64]`


class Segment(Struct, frozen=True, gc=False):
    address: Natural
    nbytes: Natural


class Pool(Struct, omit_defaults=True, gc=False):
    """Memory reserved for the intermediates of one or more graphs."""

    id: int
    device: str
    segments: tuple[Segment, ...] = ()


class Holder(Struct, omit_defaults=True, gc=False):
    """A Python path that held a view when the recording was taken, such as `model.cache.layers[0].keys`."""

    path: str
    view: int
    site: Site | None = None  # of the frame where the path starts


class Hazard(Struct, omit_defaults=True, gc=False):
    kind: HazardKind
    message: str
    storage: int | None = None
    capture: int | None = None


class Recording(Struct, omit_defaults=True):
    storages: list[Storage] = []
    views: list[View] = []
    ops: list[Op] = []
    captures: list[Capture] = []
    pools: list[Pool] = []
    holders: list[Holder] = []
    hazards: list[Hazard] = []
    about: dict[str, str] = {}  # versions, device names, the rank
