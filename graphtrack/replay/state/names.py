"""The names that a function's calls could have read or written: the bound on what needs a guard."""

import sys
import weakref
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch

from graphtrack.compat.nn_modules import unread_names
from graphtrack.compat.references import MODULE_TABLES
from graphtrack.observe.children import attribute
from graphtrack.observe.sites import is_installed, is_library
from graphtrack.replay.state import libraries
from graphtrack.replay.state.lazy_uses import LazyUses
from graphtrack.replay.state.mentions import Chain, Keys, Mentions, attributes_in, mentions_of, merge_keys
from graphtrack.replay.state.readings import Readings

_MUTATORS = frozenset(("update", "setdefault", "pop", "append", "extend", "insert", "clear", "setattr"))


@dataclass(slots=True)
class Names:
    """Gathered from every code object that has run in an observed call. It only grows."""

    codes: dict[int, CodeType] = field(default_factory=dict)
    loaded: set[str] = field(default_factory=set)
    called: set[str] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)  # by the user's code, on objects that existed before
    mentioned: set[str] = field(default_factory=set)  # in any way at all
    assigned: set[str] = field(default_factory=set)  # by any code, on any object
    own: set[str] = field(default_factory=set)  # by code that is not torch's or Python's
    imports: set[str] = field(default_factory=set)
    keys: dict[str, Keys] = field(default_factory=dict)
    globals: dict[int, tuple[dict[str, Any], set[str]]] = field(default_factory=dict)  # a namespace, the names read
    reflected: set[type] = field(default_factory=set)  # types of which any attribute may have been used
    tagged: set[type] = field(default_factory=set)  # of tensors and functions, whose own attributes are used
    owners: set[tuple[str, str]] = field(default_factory=set)  # see `Mentions`
    closures: dict[int, list[weakref.ref[FunctionType]] | None] = field(default_factory=dict)  # by code; None: unknown
    classes: dict[int, type] = field(default_factory=dict)  # torch's, whose methods have run
    nested: set[int] = field(default_factory=set)  # the code of functions that the call itself defines
    stores_items: bool = False  # the user's code does
    readings: Readings = field(default_factory=Readings)
    lazy: LazyUses = field(default_factory=LazyUses)
    asks_types: bool = False  # see `Mentions`
    traced: bool = False  # a callee went through torch.compile, so code had its effect without running
    traced_names: set[str] = field(default_factory=set)  # those in Dynamo's guards
    runs_backward: bool = False  # so `.grad` and tensor hooks are used, though no code names them
    takes_gradients: bool = False  # with `autograd.grad`, which runs the hooks of its inputs

    @property
    def size(self) -> int:
        flags = self.traced + self.runs_backward + self.takes_gradients + self.lazy.size
        tables = self.codes, self.loaded, self.stored, self.reflected, self.tagged, self.imports, self.readings.readers
        return sum(map(len, tables)) + sum(len(read) for _, read in list(self.globals.values())) + flags

    @property
    def may_store(self) -> bool:
        """Whether the program's own code may change a container or an object that it was given."""
        return self.stores_items or bool(self.stored) or not _MUTATORS.isdisjoint(self.own)

    def add(self, code: CodeType, namespace: dict[str, Any]) -> Mentions:
        mentions = mentions_of(code)
        if id(code) in self.codes:
            return mentions
        self.codes[id(code)] = code
        self.loaded |= mentions.loaded - unread_names(code)
        self.called |= mentions.called
        self.assigned.update(mentions.stored, mentions.strings)
        self.mentioned.update(code.co_names, mentions.loaded)
        for name, keys in mentions.keys.items():
            merge_keys(self.keys, name, keys)
        if not is_library(code.co_filename):
            self.imports.update(*(_modules_meant(name, namespace) for name in mentions.imports))
            self.owners |= mentions.owners
            self.stores_items |= mentions.stores_items
            self.nested.update(id(inner) for inner in code.co_consts if type(inner) is CodeType)
            is_written = not is_installed(code.co_filename) and not code.co_qualname.startswith("__create_fn__")
            if set(code.co_freevars) - {"__class__"} and is_written:  # by the user, and not by `dataclasses`
                self.closures[id(code)] = None
            self.asks_types |= mentions.asks_types and is_written
            self.own.update(code.co_names)
            if mentions.reflects_on_anything and not is_installed(code.co_filename):
                self.reflected.add(object)
            self._globals_read(namespace).update(mentions.globals)
            if code.co_name not in ("__init__", "__post_init__"):
                self.stored |= mentions.stored
        elif libraries.is_modelling(namespace.get("__name__")):
            self._globals_read(namespace).update(mentions.globals)
            if isinstance(cls := namespace.get(code.co_qualname.partition(".")[0]), type):
                self.classes[id(cls)] = cls
        return mentions

    def add_stores(self, code: CodeType) -> None:
        self.stored |= mentions_of(code).stored

    def add_template(self, template: str) -> None:
        """`str.format` reads the attributes that its template names."""
        names = attributes_in(template)
        self.loaded |= names
        self.mentioned |= names
        self.keys |= dict.fromkeys(names)

    def add_traced(self, names: set[str], namespace: dict[str, Any]) -> None:
        """`names` are those in the guards of a frame that Dynamo has compiled."""
        self.traced_names |= names
        self.loaded |= names
        self.mentioned |= names
        self.keys |= dict.fromkeys(names)
        if names and not libraries.is_library_namespace(namespace):
            self._globals_read(namespace).update(names & namespace.keys())

    def add_if_traced(self, function: FunctionType) -> None:
        """Of an installed function that Dynamo may have traced. All of its names would lead too far."""
        code = function.__code__
        self.keys |= dict.fromkeys(code.co_freevars)
        if read := self.traced_names.intersection(code.co_names):
            self._globals_read(function.__globals__).update(read & function.__globals__.keys())

    def _globals_read(self, namespace: dict[str, Any]) -> set[str]:
        return self.globals.setdefault(id(namespace), (namespace, set()))[1]

    def _read_globals(self, namespace: dict[str, Any], name: object = None) -> None:
        """Note a global that is looked up by a computed name: any of them, if that is not known."""
        if not libraries.is_library_namespace(namespace):
            read = [name] if isinstance(name, str) else [key for key in list(namespace) if not key.startswith("_")]
            self._globals_read(namespace).update(read)
            self.keys |= dict.fromkeys(read)
            self.assigned.update(read)

    def resolve_reflection(self, frame: FrameType, mentions: Mentions) -> None:
        """Find out from a running frame what its `getattr(x, name)` and `vars(x)` refer to."""
        variables = frame.f_locals
        for variable in mentions.naming_variables:
            if isinstance(name := variables.get(variable), str):
                self.loaded.add(name)
                self.mentioned.add(name)
                self.assigned.add(name)
                self.keys[name] = None
        for root, *attributes in mentions.reflected:
            value = variables.get(root, frame.f_globals.get(root))
            for name in attributes:
                value = getattr(value, name, None)
            if type(value) is ModuleType:
                self._read_globals(vars(value))
            self.reflected.add(value if isinstance(value, type) else type(value))
        for chain in mentions.global_names:
            self._read_globals(frame.f_globals, _find(chain, variables, frame) if chain else None)
        for chain in mentions.compared:
            if issubclass(cls := type(_find(chain, variables, frame)), SimpleNamespace):  # C code reads all of it
                self.reflected.add(cls)
        for chain, name in mentions.touched:
            if not hasattr(torch.Tensor, str(name)):
                found = [type(_find(chain, variables, frame))] if chain else [torch.Tensor, torch.nn.Parameter]
                self.tagged.update(cls for cls in found if cls is FunctionType or issubclass(cls, torch.Tensor))
        if mentions.finds_modules:
            texts = [value for value in variables.values() if type(value) is str]
            texts += [str(frame.f_globals.get("__name__"))] if "__name__" in mentions.globals else []
            texts += [value for name in mentions.globals if type(value := frame.f_globals.get(name)) is str]
            self.imports.update(text for text in texts if text in sys.modules)


def _find(chain: Chain, variables: Any, frame: FrameType) -> Any:
    """What a chain of names leads to, where that takes none of the user's code."""
    value = variables.get(chain[0], frame.f_globals.get(chain[0]))
    for name in chain[1:]:
        own = attribute(value, "__dict__")
        tables = [own, *map(own.get, MODULE_TABLES)] if isinstance(own, dict) else []
        value = next((table[name] for table in tables if isinstance(table, dict) and name in table), None)
    return value


def _modules_meant(name: str, namespace: dict[str, Any]) -> list[str]:
    """An import may be relative, and `import a.b` gives `a`."""
    parts = str(namespace.get("__package__") or "").split(".")
    packages = [".".join(parts[: at + 1]) for at in range(len(parts)) if parts[0]]
    return [name, name.partition(".")[0], *(f"{package}.{name}".rstrip(".") for package in packages)]
