"""Everything that graphtrack raises or warns with."""


class GraphtrackError(Exception):
    """The root of graphtrack's errors."""


class UncapturableError(GraphtrackError):
    """With `strict=True`: the call cannot be graphed, and would otherwise run eagerly."""


class HazardError(GraphtrackError):
    """A graph is about to use memory, or a value, that is not what the program expects.

    `kind` is one of `freed`, `moved`, `rebound`, `overwritten`, `not_captured` and `stale`.
    """

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(kind, message)
        self.kind = kind
        self.message = message

    def __str__(self) -> str:
        return f"({self.kind}) {self.message}"


class GraphtrackWarning(UserWarning):
    """Something works, but more slowly or less safely than was asked for."""
