"""Once a split has stopped changing: inlines callees where that joins parts, and bypasses cuts that gain nothing."""

import ast
from collections.abc import Collection, Iterator

from graphtrack.replay.eager_mark import MARKED
from graphtrack.replay.split import variables
from graphtrack.replay.split.chain import Chain
from graphtrack.replay.split.cuts import CallSite, Cut
from graphtrack.replay.split.flat_steps import calls_its_item
from graphtrack.replay.split.parts import MIN_OPS, Context

_DEEPEST = 32  # calls; a recursion can go on for hundreds


def settle(site: CallSite, context: Context, inlined: Collection[Cut] = (), depth: int = 0) -> None:
    site.bypass_idle_callees(inlined)
    for cut in filter(None, site.cuts.values() if depth < _DEEPEST else ()):
        if (
            cut not in inlined
            and cut.may_be_joined
            and _can_inline(cut)
            and _joins_parts(cut, callees := [*_callees(cut)])
        ):
            cut.join(Chain(cut, callees, context))
        cut.bypass_idle_parts()
        for inner in list(cut.sites.values()):
            settle(inner, context, inlined if cut.chain is None else cut.chain.inlined, depth + 1)


def _can_inline(cut: Cut) -> bool:
    """Registers stand for a frame's variables, but not for its cells, nor for the handlers of `try` and `with`."""
    if cut.names is None or cut.namespace is None or cut.names.pinned or not cut.eager or cut.chain is not None:
        return False
    if any(getattr(node, "arg", "") == "stacklevel" for statement in cut.eager for node in variables.header(statement)):
        return False  # its warning is about its caller's frame
    others = (
        s for s in cut.names.statements if variables.blocks(s) and not isinstance(s, ast.If | ast.For | ast.While)
    )
    is_open = (s for s in others if any(inner in cut.eager for inner in variables.statements_in([s])))
    return not any(part.has_graphs for statement in is_open for part in cut.parts_in(statement))


def _callees(cut: Cut, depth: int = 0) -> Iterator[Cut]:
    for site in cut.flat_sites() if depth < _DEEPEST else ():
        for callee in filter(None, site.cuts.values()):
            if _can_inline(callee) and sum(part.op_count for part in callee.parts_in()) >= MIN_OPS:
                yield from (callee, *_callees(callee, depth + 1))


def _joins_parts(root: Cut, callees: list[Cut]) -> bool:
    cuts = [root, *callees]
    if sum(any(part.op_count for _, part in cut.parts.values()) for cut in cuts) > 1:
        return True
    for cut in cuts:
        loops = (s for s in (cut.names.statements if cut.names else ()) if isinstance(s, ast.For) and calls_its_item(s))
        if any(sum(bool(part.op_count) for part in cut.parts_in(loop)) > 1 for loop in loops):
            return True
    marked = (site for cut in cuts for site in cut.flat_sites() if MARKED in site.cuts)
    return any(part.op_count for site in marked for part in site.parts())
