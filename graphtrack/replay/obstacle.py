"""Why a call cannot be graphed."""

from graphtrack.liveness.records import Site
from graphtrack.liveness.text import format_site, printable
from graphtrack.observe.sites import user_site

# Remedies that many obstacles share.
MOVE_OUT = "Move it out of the captured function."
ON_DEVICE = "Return the tensor and read it outside, or keep the logic on the device (`torch.where`)."


class Obstacle(BaseException):
    """Stops a capture. Not an `Exception`, so that the user's `except Exception` lets it through.

    With `retry`, the failed capture taught us something, and another one may succeed.
    """

    def __init__(
        self, cause: str, remedy: str, *, site: Site | None = None, retry: bool = False, out_of_memory: bool = False
    ) -> None:
        super().__init__(cause)
        self.cause = cause
        self.remedy = remedy
        self.site = site or user_site()
        self.retry = retry
        self.out_of_memory = out_of_memory

    def bare(self) -> "Obstacle":
        """A copy without the traceback, whose frames would keep the capture's tensors alive."""
        return Obstacle(self.cause, self.remedy, site=self.site, retry=self.retry, out_of_memory=self.out_of_memory)

    def describe(self, lead: str) -> str:
        lines = [f"{lead}: {self.cause}."]
        if self.site is not None:
            lines.append(f"  at {format_site(self.site)}   {self.site.text}".rstrip())
        return "\n".join(map(printable, [*lines, self.remedy]))
