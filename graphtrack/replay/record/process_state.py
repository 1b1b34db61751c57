"""How to ask the process again for what a call asked it for, so that the answer can be guarded."""

import contextlib
import functools
import logging
import sys
import warnings
from collections.abc import Callable
from types import CodeType
from typing import Any

import numpy as np

from graphtrack.observe.sites import is_own
from graphtrack.replay.state.mentions import mentions_of
from graphtrack.replay.state.readings import Readings
from graphtrack.replay.state.slots import Slot


def read_python_call(readings: Readings, name: str, given: dict[str, Any], own: set[str]) -> None:
    """`given` are the function's arguments, and `own` the names that the program's own code uses."""
    owner: Any = given.get("self")
    if name == "os._Environ.__getitem__":
        with contextlib.suppress(TypeError):
            get, key = owner._data.get, owner.encodekey(given["key"])
            readings.add((name, key), f"os.environ[{given['key']!r}]", lambda _: get(key))
    elif name == "logging.Logger.isEnabledFor":
        is_enabled, level = owner.isEnabledFor, given["level"]
        readings.add((owner, level), f"getLogger({owner.name!r}).isEnabledFor({level})", lambda _: is_enabled(level))
    elif name == "logging.Logger.getEffectiveLevel":
        readings.add(owner, f"getLogger({owner.name!r}).getEffectiveLevel()", lambda _: owner.getEffectiveLevel())
    elif name == "logging.getLogger":
        with contextlib.suppress(TypeError):
            _read_logger(readings, logging.getLogger(given["name"]), own)
    elif name.startswith("abc."):
        _read_registry(readings, given["cls"], given["subclass"] if "subclass" in given else type(given["instance"]))
    elif name.startswith("numpy."):
        function = name.rpartition(".")[2]
        readings.add(name, f"np.{function}()", reader(getattr(np, function), is_plain=False))
    else:
        _read_filters(readings)


def read_c_call(readings: Readings, name: str, callee: Any) -> None:
    if name == "warnings.warn":
        _read_filters(readings)
    elif name in ("sys.exc_info", "sys.exception"):
        readings.add(sys.exception, "sys.exception()", lambda _: type(sys.exception()).__name__)
    elif name == "builtins.type.__subclasses__":
        readings.add(callee, f"{callee.__self__.__name__}.__subclasses__()", lambda _: callee())
    else:
        readings.add(name, f"{callee.__name__}()", lambda _: callee())


def read_without_call(readings: Readings, slots: list[Slot], own: set[str]) -> None:
    """What code can read with no event: a logger's attributes, which have no slots, and the modes of arithmetic."""
    classes = {type(slot.value) for slot in slots}
    if loggers := {cls for cls in classes if issubclass(cls, logging.Logger)}:
        for logger in (slot.value for slot in slots if type(slot.value) in loggers):
            _read_logger(readings, logger, own)
    has_arrays = np.ndarray in classes and any(map(_is_array_in_state, slots))
    if "np" in own or "numpy" in own or has_arrays or any(issubclass(cls, np.number) for cls in classes):
        readings.add(np.seterr, "np.geterr()", lambda _: " ".join(map(str, np.geterr().values())))
    if (decimal := sys.modules.get("decimal")) and (decimal.Decimal in classes or own & {"Decimal", "getcontext"}):
        for name in ("prec", "rounding"):
            readings.add((decimal, name), f"decimal.getcontext().{name}", _field_of(decimal.getcontext, name))


def read_imported(readings: Readings, code: CodeType) -> None:
    """`import backend`, and `"apex" in sys.modules`."""
    for name in sorted(mentions_of(code).imports) if is_own(code.co_filename) else ():
        readings.add(
            (sys.modules.get, name), f"sys.modules[{name!r}]", reader(functools.partial(sys.modules.get, name))
        )
    if "modules" in code.co_names and "sys" in code.co_names:
        for name in (each for each in code.co_consts if type(each) is str and each.replace(".", "").isidentifier()):
            has = functools.partial(sys.modules.__contains__, name)
            readings.add((sys, name), f"{name!r} in sys.modules", reader(has))


def reader(get: Callable[[], Any], is_plain: bool = True) -> Callable[[Any], Any]:
    def read(_: object) -> Any:
        try:
            return get() if is_plain else repr(get())
        except RuntimeError:  # TF32's older getters, after a use of the newer setter
            return None

    return read


def _is_array_in_state(slot: Slot) -> bool:
    return type(slot.value) is np.ndarray and slot.argument is None


def _field_of(get: Callable[[], Any], name: str) -> Callable[[Any], Any]:
    return lambda _: getattr(get(), name)


def _read_logger(readings: Readings, logger: logging.Logger, own: set[str]) -> None:
    for name in sorted((own & vars(logger).keys()) - {"name", "manager", "_cache"}):
        get = functools.partial(vars(logger).get, name)
        readings.add((logger, name), f"getLogger({logger.name!r}).{name}", reader(get))


def _read_registry(readings: Readings, base: type, cls: Any) -> None:
    """`register` can make a class a subclass of an abstract one, and nothing undoes that."""
    if isinstance(cls, type) and not issubclass(cls, base):
        readings.add((base, cls), f"issubclass({cls.__name__}, {base.__name__})", lambda _: issubclass(cls, base))


def read_filters_list(readings: Readings) -> None:
    """A warning that is shown only once is shown again after `catch_warnings` has put another list in place."""
    known: list[Any] = [None, 0]

    def read(_: object) -> Any:
        if warnings.filters is not known[0]:
            known[:] = warnings.filters, known[1] + 1
        return known[1]

    readings.add(warnings.catch_warnings, "the list in warnings.filters", read)


def _read_filters(readings: Readings) -> None:
    """A warning that is not shown stays so while the filters do."""
    known: list[Any] = [None, 0]

    def read(_: object) -> Any:
        if warnings.filters != known[0]:  # hashing them takes microseconds
            known[:] = list(warnings.filters), hash(tuple(warnings.filters))
        return known[1]

    readings.add(warnings, "warnings.filters", read)
