"""A storage's own shape. A recording has the views that ops used, and a weight is often used only as its transpose."""

from collections import defaultdict

from msgspec.structs import replace

from graphtrack.liveness.queries import view_nbytes
from graphtrack.liveness.records import Recording, View
from graphtrack.liveness.text import format_view


def describe_shapes(recording: Recording) -> dict[int, str]:
    """Map the id of each storage that has a view to `float32[8, 64]`, or failing that `viewed as float32[2, 64]`."""
    views = defaultdict(list)
    for view in recording.views:
        views[view.storage].append(view)
    made_by = {view: op.name for op in recording.ops for view in op.aliases}
    held = {holder.view for holder in recording.holders}

    def describe(own: list[View], nbytes: int) -> str:
        whole = [view for view in own if view_nbytes(view) == nbytes]
        if known := [view for view in whole if view.id in held or view.id not in made_by]:
            return format_view(min(known, key=lambda view: (view.id not in held, view.id in made_by)))
        # Only the first view is sure to come straight from the tensor.
        if own[0] in whole and made_by[own[0].id] == "aten.t.default":
            return format_view(replace(own[0], sizes=own[0].sizes[::-1]))
        return f"viewed as {format_view(max(own, key=view_nbytes))}"

    return {s.id: describe(views[s.id], s.nbytes) for s in recording.storages if s.id in views}
