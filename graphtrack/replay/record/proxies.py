"""What a capture finds in the place of a large container. It notes each use, and stops the capture before one that
needs slots which the snapshot lacks. To other threads, and once the capture has ended, it is the container.
"""

import collections
import operator
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from graphtrack.compat import autograd
from graphtrack.observe.sites import PACKAGE
from graphtrack.replay.obstacle import Obstacle
from graphtrack.replay.record.journal import Assignment, Journal
from graphtrack.replay.state import lazy
from graphtrack.replay.state.lazy_uses import LazyUses, Reading
from graphtrack.replay.state.slots import ABSENT, PLAIN_DICTS, SEQUENCES, Kind, Slot, is_value, same_value
from graphtrack.replay.state.snapshot import Snapshot

_LAYOUT = ("shape", "dtype", "ndim", "size")
_LONGEST_SLICE = 128


class Restart(Obstacle):
    """The capture has to begin again, with a new snapshot."""


class Proxies:
    """Of one capture."""

    def __init__(self, journal: Journal, uses: LazyUses) -> None:
        self.by_slot = {slot: _new_proxy(self, slot) for slot in journal.snapshot.of_kind(Kind.LAZY)}
        self.restart: Restart | None = None  # in case the user's code swallows it
        self._journal, self._uses, self._thread = journal, uses, threading.get_ident()
        self._alive = {slot: weakref.ref(proxy) for slot, proxy in self.by_slot.items()}
        self._appended: dict[Slot, list[Any]] = {}
        self._unguarded: dict[tuple[Slot, Reading], Any] = {}  # plain values, which get their slots afterwards
        self._is_open = True

    # During the call.

    def is_watching(self) -> bool:
        return self._is_open and (threading.get_ident() == self._thread or autograd.in_backward())

    def use_whole(self, slot: Slot) -> None:
        if self.is_watching():
            self._uses.use_whole(slot.path)
            raise self._stop(slot.path)

    def read(self, slot: Slot, *readings: Reading) -> list[Any]:
        if slot in self._appended:
            self.use_whole(slot)
        found, needs_slots = [], False
        for reading in readings:
            if (child := slot.children.get(("read", reading))) is not None:
                found.append(self._journal.current(child))
            else:
                self._uses.add(slot.path, reading)
                found.append(value := self._unguarded.setdefault((slot, reading), reading(slot.value)))
                needs_slots |= not is_value(value)  # the journal could not undo a change to it
        if needs_slots or slot.path in self._uses.whole:
            raise self._stop(slot.path)
        return found

    def append(self, slot: Slot, item: Any) -> None:
        self._appended.setdefault(slot, []).append(item)

    def _stop(self, path: str) -> Obstacle:
        if self.restart is None:
            self._uses.note_stop(path)
            self.restart = Restart(f"it uses other parts of `{path}` in each capture", "Pass in what it needs.")
        return self.restart.bare()

    # After it.

    def close(self) -> list[Assignment]:
        """Returns the appends, which have not been made."""
        self._is_open, appended, self._appended = False, self._appended, {}
        return [Assignment(slot, slice(len(slot.value), None), [], items) for slot, items in appended.items()]

    def note_error(self, error: Exception) -> None:
        """C code that takes no proxy raises with no sign of which it was given. Most often that was an array's."""
        if self.by_slot and isinstance(error, TypeError | ValueError | KeyError):
            suspects = [slot for slot in self.by_slot if isinstance(slot.value, lazy.BUFFERS)] or [*self.by_slot]
            for slot in suspects:
                self._uses.use_whole(slot.path)
            self._stop(suspects[0].path)

    def extend(self, snapshot: Snapshot, wider: Snapshot) -> None:
        """Adopt the slots that the capture has led to. Raises `Restart` if it may have got around a proxy."""
        for path in sorted(lazy.paths(snapshot) ^ lazy.paths(wider)) if wider.obstacle is None else ():
            raise self._stop(path)
        snapshot.extend(wider)
        for (slot, reading), value in self._unguarded.items() if wider.obstacle is None else ():
            if not same_value(slot.children["read", reading].value, value):  # another thread has changed it
                raise self._stop(slot.path)

    def release(self) -> None:
        self._is_open = False
        self.by_slot.clear()
        self._unguarded.clear()

    def kept(self) -> list[Slot]:
        """Once they are released."""
        return [slot for slot, proxy in self._alive.items() if proxy() is not None]

    def check_released(self) -> None:
        """Raises `Restart` if the call has left a proxy where a later use would go unseen, as in a backward's hook."""
        if kept := self.kept():
            for slot in kept:
                self._uses.use_whole(slot.path)
            raise self._stop(kept[0].path)


class _ProxyType(type):
    """A library that looks `type(x)` up in a table, as pytree does, would take a proxy for a leaf and never touch it.

    So each proxy has a class of its own, and a use of that is one of the whole container.
    """

    instance: Callable[[], "_Proxy | None"] = type(None)

    def __hash__(cls) -> int:
        _note_type_use(cls)
        return object.__hash__(cls)

    def __eq__(cls, other: object) -> bool:
        _note_type_use(cls)
        return cls is other

    def __ne__(cls, other: object) -> bool:
        _note_type_use(cls)
        return cls is not other

    def __repr__(cls) -> str:
        _note_type_use(cls)
        return super().__repr__()

    def __getattribute__(cls, name: str) -> Any:
        if name in ("__name__", "__qualname__"):
            _note_type_use(cls)
        return super().__getattribute__(name)


def _note_type_use(cls: _ProxyType) -> None:
    if (proxy := cls.instance()) is not None and not sys._getframe(2).f_code.co_filename.startswith(PACKAGE):
        _whole(proxy)


def _new_proxy(proxies: Proxies, slot: Slot) -> "_Proxy":
    cls = _ProxyType(_Proxy.__name__, (_Proxy,), {"__slots__": ()})
    proxy: _Proxy = cls(proxies, slot)
    cls.instance = weakref.ref(proxy)
    return proxy


class _Proxy:
    """It is no subclass of the container, whose items C code would then read with no call."""

    __slots__ = ("__weakref__", "_parts")

    def __init__(self, proxies: Proxies, slot: Slot) -> None:
        object.__setattr__(self, "_parts", (weakref.ref(proxies), slot, slot.value))

    def __getattribute__(self, name: str) -> Any:
        proxies, slot, real = _parts(self)
        if proxies is None or type(real) not in lazy.PLAIN:
            return getattr(_whole(self), name)
        getattr(real, name)  # whether there is one follows from its type
        if name == "get" or (name == "append" and type(real) in lazy.APPENDABLE):
            return types.MethodType(_get if name == "get" else _append, self)
        if name in _LAYOUT:
            return proxies.read(slot, Reading("attribute", name))[0]
        return getattr(_whole(self), name)

    def __len__(self) -> int:
        return _ask(self, Reading("len"))  # type: ignore[no-any-return]

    def __bool__(self) -> bool:
        return bool(_whole(self) if type(_parts(self)[2]) is np.ndarray else _ask(self, Reading("bool")))

    def __contains__(self, key: Any) -> bool:
        is_hashed = type(_parts(self)[2]) in (*PLAIN_DICTS, set) and _is_key(key)
        return bool(_ask(self, Reading("contains", key)) if is_hashed else key in _whole(self))

    def __getitem__(self, key: Any) -> Any:
        proxies, slot, real = _parts(self)
        cls = type(real)
        if proxies is None:
            return real[key]
        if type(key) is slice and cls in (list, tuple) and is_value(key):
            if len(positions := range(len(self))[key]) <= _LONGEST_SLICE:
                return cls(proxies.read(slot, *(Reading("item", at) for at in positions)))
        elif _is_key(key) if cls in PLAIN_DICTS else cls in SEQUENCES and issubclass(type(key), int | np.integer):
            if (found := _ask(self, Reading("item", key if cls in PLAIN_DICTS else int(key)))) is not ABSENT:
                return found
            if cls is not collections.defaultdict:
                return real[key]  # which raises
        return _whole(self)[key]

    def __iter__(self) -> Any:
        return iter(_whole(self))


def _parts(proxy: _Proxy) -> tuple[Proxies | None, Slot, Any]:
    """The first is None unless this use is the capture's."""
    reference, slot, real = object.__getattribute__(proxy, "_parts")
    return proxies if (proxies := reference()) is not None and proxies.is_watching() else None, slot, real


def _whole(proxy: _Proxy) -> Any:
    proxies, slot, real = _parts(proxy)
    if proxies is not None:
        proxies.use_whole(slot)
    return real


def _ask(proxy: _Proxy, reading: Reading) -> Any:
    proxies, slot, real = _parts(proxy)
    if proxies is None or type(real) not in lazy.PLAIN:
        return reading(_whole(proxy))
    return proxies.read(slot, reading)[0]


def _is_key(key: Any) -> bool:
    return is_value(key) and type(key) is not slice and key == key


def _get(proxy: _Proxy, key: Any, default: Any = None) -> Any:
    if not _is_key(key):
        return _whole(proxy).get(key, default)
    return default if (found := _ask(proxy, Reading("item", key))) is ABSENT else found


def _append(proxy: _Proxy, item: Any) -> None:
    proxies, slot, real = _parts(proxy)
    real.append(item) if proxies is None else proxies.append(slot, item)


def _forwarding(function: Callable[..., Any], *, is_reflected: bool = False) -> Callable[..., Any]:
    return lambda proxy, *args: function(*args, _whole(proxy)) if is_reflected else function(_whole(proxy), *args)


def _define_operators() -> None:
    binary = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
    others = "eq ne lt le gt ge neg pos abs invert setitem delitem".split()  # noqa: SIM905
    functions = {name: getattr(operator, f"__{name}__") for name in (*binary, *(f"i{n}" for n in binary), *others)}
    functions |= {each.__name__: each for each in (repr, str, format, hash, reversed, dir, setattr, delattr)}
    for name, function in functions.items():
        setattr(_Proxy, f"__{name}__", _forwarding(function))
    for name in binary:
        setattr(_Proxy, f"__r{name}__", _forwarding(functions[name], is_reflected=True))


_define_operators()
