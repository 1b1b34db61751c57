"""What a release has pickled must load in every later one."""

from typing import Any


class GainsFields:
    """For a dataclass without slots. A field that a pickle lacks has its default, so give each new field one."""

    def __setstate__(self, state: dict[str, Any] | list[Any]) -> None:
        """graphtrack 0.1 saved a list, in the order of the fields."""
        vars(self).update(state if isinstance(state, dict) else zip(self.__match_args__, state, strict=False))  # type: ignore[attr-defined]
