"""The names that a function's calls could have read or written: the bound on what needs a guard."""

from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

from graphtrack.observe.sites import is_installed, is_library
from graphtrack.replay.state.mentions import Keys, Mentions, mentions_of, merge_keys
from graphtrack.replay.state.readings import Readings


@dataclass(slots=True)
class Names:
    """Gathered from every code object that has run in an observed call. It only grows."""

    codes: dict[int, CodeType] = field(default_factory=dict)
    loaded: set[str] = field(default_factory=set)
    called: set[str] = field(default_factory=set)
    stored: set[str] = field(default_factory=set)  # by the user's code, on objects that existed before
    mentioned: set[str] = field(default_factory=set)  # in any way at all
    own: set[str] = field(default_factory=set)  # by code that is not torch's or Python's
    imports: set[str] = field(default_factory=set)
    keys: dict[str, Keys] = field(default_factory=dict)
    globals: dict[int, tuple[dict[str, Any], set[str]]] = field(default_factory=dict)  # a namespace, the names read
    reflected: set[type] = field(default_factory=set)  # types of which any attribute may have been used
    readings: Readings = field(default_factory=Readings)
    traced: bool = False  # a callee went through torch.compile, so code had its effect without running
    runs_backward: bool = False  # so `.grad` and tensor hooks are used, though no code names them
    takes_gradients: bool = False  # with `autograd.grad`, which runs the hooks of its inputs

    @property
    def size(self) -> int:
        flags = self.traced + self.runs_backward + self.takes_gradients
        return len(self.codes) + len(self.loaded) + len(self.reflected) + len(self.readings.readers) + flags

    def add(self, code: CodeType, namespace: dict[str, Any]) -> Mentions:
        mentions = mentions_of(code)
        if id(code) in self.codes:
            return mentions
        self.codes[id(code)] = code
        self.loaded |= mentions.loaded
        self.called |= mentions.called
        self.mentioned.update(code.co_names, mentions.loaded)
        for name, keys in mentions.keys.items():
            merge_keys(self.keys, name, keys)
        if not is_library(code.co_filename):
            self.imports |= mentions.imports
            self.own.update(code.co_names)
            if mentions.reflects_on_anything and not is_installed(code.co_filename):
                self.reflected.add(object)
            self.globals.setdefault(id(namespace), (namespace, set()))[1].update(mentions.globals)
            if code.co_name not in ("__init__", "__post_init__"):
                self.stored |= mentions.stored
        return mentions

    def resolve_reflection(self, frame: FrameType, mentions: Mentions) -> None:
        """Find out from a running frame what its `getattr(x, name)` and `vars(x)` refer to."""
        variables = frame.f_locals
        for variable in mentions.naming_variables:
            if isinstance(name := variables.get(variable), str):
                self.loaded.add(name)
                self.mentioned.add(name)
                self.keys[name] = None
        for root, *attributes in mentions.reflected:
            value = variables.get(root, frame.f_globals.get(root))
            for attribute in attributes:
                value = getattr(value, attribute, None)
            self.reflected.add(value if isinstance(value, type) else type(value))
