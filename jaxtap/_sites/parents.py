"""Finds which sites feed which, in one pass over a program's arrays."""

from collections.abc import Sequence

from jaxtap._jaxpr.constructs import equations_within
from jaxtap._marking import marks
from jaxtap._marking.labels import Call
from jaxtap._sites.dataflow import Array, Dataflow, Role
from jaxtap._sites.nodes import Node
from jaxtap._sites.survey import Survey
from jaxtap._taps.parents import Parents

_MOST_COPIED = 8  # A larger set is referred to, or each array of a residual stream would list all earlier layers.


def may_differ_without_aliases(survey: Survey) -> bool:
    """Whether a capture, which lacks the aliases that parents need, may have other sites or shapes.

    JAX passes an array without an alias around a loop or a branch, and a scope counts it only once.
    """
    gates = (eqn for eqn, _ in equations_within(survey.jaxpr) if eqn.primitive is marks.gate_p)
    has_open_shapes = any(node.call.kind in ("scope", "loop", "op") for node in survey.sites)
    return has_open_shapes and any(gate.params["mark"].phase == "alias" for gate in gates)


def find_parents(survey: Survey, nodes: Sequence[Node], listed: Sequence[Node]) -> Parents:
    """Those of `listed`, which may be from another trace than `survey` and its `nodes`."""
    if [node.path for node in nodes] != [node.path for node in listed]:
        raise ValueError(
            "jaxtap cannot find the parents of these sites. It traced the function again to follow the arrays that "
            "sites pass on, and met other sites, as when a loop's bound passes through a site. Narrow `where`."
        )
    flow = Dataflow(survey.jaxpr)
    site_at: dict[Array, int] = {}
    for index, node in enumerate(nodes):
        if record := node.values.get(node.call.main_slot):
            site_at.update(dict.fromkeys(flow.recorded.get(record.position, ()), index))
    recomputed = _recomputed(flow, nodes)

    feeds: list[set[int]] = [set() for _ in nodes]  # As `Parents` takes them: the sites, and then the junctions.
    reaching: dict[Array, frozenset[int]] = {}
    carries: dict[Array, int] = {}
    for array in flow.arrays:
        if array.role is Role.CARRY:  # What a step ends with is not known yet.
            carries[array] = len(feeds)
            feeds.append(set())
            reaching[array] = frozenset({carries[array]})
            continue
        found = frozenset().union(*(reaching[source] for source in _inputs(array)))
        if array in site_at:
            feeds[site_at[array]] |= found
            found = frozenset({site_at[array]})
        elif array in recomputed:
            found = recomputed[array]
        elif len(found) > _MOST_COPIED:
            feeds.append(set(found))
            found = frozenset({len(feeds) - 1})
        reaching[array] = found
    for carry, junction in carries.items():
        feeds[junction].update(*(reaching[source] for source in carry.sources))
    aliases = {node.path: alias for node in nodes if (alias := node.alias)}
    return Parents([node.path for node in nodes], feeds, aliases)


def _recomputed(flow: Dataflow, nodes: Sequence[Node]) -> dict[Array, frozenset[int]]:
    """The values that `remat` computes again, with their sites. A jaxpr that is evaluated twice gives a call two."""
    sites: dict[Call, frozenset[int]] = {}
    for index, node in enumerate(nodes):
        sites[node.call] = sites.get(node.call, frozenset()) | {index}
    found = {}
    for arrays in flow.recorded.values():
        for array in arrays:
            assert array.operation is not None
            eqn, eqn_context = array.operation.eqn, array.operation.eqn_context
            if eqn_context.recomputed and marks.is_of_site_value(eqn) and eqn.params["mark"].call in sites:
                found[array] = sites[eqn.params["mark"].call]
    return found


def _inputs(array: Array) -> list[Array]:
    """A result of a `cond` or a `while` also depends on the predicate."""
    if array.role in (Role.CHOICE, Role.LAST_CARRY) and array.operation is not None:
        return [*array.sources, *array.operation.operands]
    return array.sources
