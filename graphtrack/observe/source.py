"""Generated Python, so that what runs at every replay is straight-line code."""

import builtins
import contextlib
import functools
import itertools
import keyword
import linecache
import operator
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from msgspec import Struct

GENERATED = "<graphtrack "  # how the file name of each generated function starts
_DISPLAYS = {"tuple": "({})", "list": "[{}]"}
_MOST_CELLS = 1024  # more constants are globals: the time to compile a closure grows with the square of its cells
_next_file = itertools.count(1).__next__


class Variable(Struct, frozen=True, eq=False):
    """Stands for a value that exists only when the generated function runs."""


class Expr(Variable, frozen=True):
    """`function(*args)`, evaluated once. An argument that is no `Variable` is a constant.

    "method" takes an object, a name and arguments; "dict" takes keys and values in turn; "first" gives its first
    argument, after the others have had their effects; "chain" joins tuples.
    """

    function: Callable[..., Any] | Literal["tuple", "list", "dict", "method", "first", "chain"]
    args: tuple[Any, ...] = ()


class Lookup(Expr, frozen=True):
    """One step of a path. It has no effects and may find nothing, so it is evaluated among the checks."""


class Source:
    """A function with two parts: `checks`, which have no effects and may give up with `miss`, and then `body`.

    Of the user's text only attribute names go into the source: keys and values are passed in as constants.
    """

    def __init__(self, name: str, miss: object = None, **parameters: Variable) -> None:
        self.checks: list[str] = []
        self.body: list[str] = []
        self._name, self._parameters = name, ", ".join(parameters)
        self._constants: dict[str, Any] = {"miss": miss}
        self._variables = list(parameters.values())  # kept alive, as the constants are, so that each `id` stays theirs
        self._names = {id(variable): name for name, variable in parameters.items()}  # of both
        self._read: dict[str, str] = {}  # by expression, so that paths share their common steps
        self._next_name = map("v{}".format, itertools.count(1)).__next__

    def constant(self, value: Any) -> str:
        if (name := self._names.get(id(value))) is None:
            name = self._names[id(value)] = f"c{len(self._constants)}"
            self._constants[name] = value
        return name

    def define(self, variable: Variable, name: str) -> str:
        """Say under which name the caller's own lines provide `variable`."""
        self._variables.append(variable)
        return self._names.setdefault(id(variable), name)

    def value(self, node: Any) -> str:
        """The name of a constant, or of a variable, which is evaluated here if it has not been yet."""
        if (name := self._names.get(id(node))) is not None:
            return name
        if (cls := type(node)) is Lookup:
            name = self.read(self._spell(node.function, node.args))
        elif cls is Expr:
            name = self._assign(self.body, self._spell(node.function, node.args))
        elif issubclass(cls, Variable):
            raise KeyError(node)  # it is used before it is defined
        else:
            name = f"c{len(self._constants)}"
            self._constants[name] = node
        self._variables.append(node)
        self._names[id(node)] = name
        return name

    def values(self, nodes: Iterable[Any]) -> str:
        return commas(map(self.value, nodes))

    def read(self, expression: str) -> str:
        """Evaluate `expression` among the checks, and return the variable that holds it."""
        return self._read.get(expression) or self._read.setdefault(expression, self._assign(self.checks, expression))

    def unpack(self, sequence: Variable, length: int) -> None:
        """Read all of a sequence's items at once, which also checks their number."""
        items = {f"{self.value(sequence)}[{at}]": self._next_name() for at in range(length)}
        self.checks.append(f"({commas(items.values())}) = {self.value(sequence)}")
        self._read |= items

    def require(self, condition: str) -> None:
        self.checks.append(f"if not ({condition}): return miss")

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        start = len(self.body)
        yield
        self.body[start:] = [header, *(f" {line}" for line in self.body[start:])]

    def build(self, *, holds: object = None) -> Callable[..., Any]:
        """`holds` lives as long as the function does, and so until a call of it has returned."""
        cells = self._constants if len(self._constants) <= _MOST_CELLS else {}
        lines = [
            f"def make({commas(cells)}):",
            f" def {self._name}({self._parameters}):",
            "  try:",
            "   " + "\n   ".join(self.checks or ["pass"]),
            # A step of a path is gone: a key, an index, an attribute, or the contents of a cell.
            "  except (LookupError, AttributeError, TypeError, ValueError): return miss",
            *(f"  {line}" for line in self.body),
            f" return {self._name}\n",
        ]
        function: Callable[..., Any] = _compile("\n".join(lines))(*cells.values())
        if not cells:
            function = types.FunctionType(function.__code__, self._constants | {"__builtins__": builtins})
        vars(function)["holds"] = holds
        return function

    def _assign(self, lines: list[str], expression: str) -> str:
        lines.append(f"{(name := self._next_name())} = {expression}")
        return name

    def _spell(self, function: Any, args: tuple[Any, ...]) -> str:
        if function is operator.getitem:
            return f"{self.value(args[0])}[{args[1] if type(args[1]) is int else self.value(args[1])}]"
        if function is getattr and args[1].isascii() and args[1].isidentifier() and not keyword.iskeyword(args[1]):
            return f"{self.value(args[0])}.{args[1]}"
        if function is operator.call:
            return f"{self.value(args[0])}({self.values(args[1:])})"
        if callable(function):
            return f"{self.constant(function)}({self.values(args)})"
        if function == "method":
            return f"{self.value(args[0])}.{args[1]}({self.values(args[2:])})"
        names = [*map(self.value, args)]
        if function == "chain":
            return f"({commas(map('*{}'.format, names))})"
        if function == "dict":
            return f"{{{commas(map('{}: {}'.format, names[::2], names[1::2]))}}}"
        return names[0] if function == "first" else _DISPLAYS[function].format(commas(names))


def commas(expressions: Iterable[str]) -> str:
    """Join with a comma after each, which is right for tuples of any length."""
    return ", ".join([*expressions, ""])


@functools.lru_cache(maxsize=256)  # the layers of a model all get the same text
def _compile(text: str) -> Any:
    """Tracebacks and profilers find the text for as long as a function made from it lives."""
    file, namespace = f"{GENERATED}{_next_file()}>", dict[str, Any]()
    exec(compile(text, file, "exec"), namespace)
    make = namespace.pop("make")
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    code = next(constant for constant in make.__code__.co_consts if hasattr(constant, "co_code"))
    weakref.finalize(code, linecache.cache.pop, file, None).atexit = False
    return make
