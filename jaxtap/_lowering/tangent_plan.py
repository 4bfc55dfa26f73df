"""Finds the record of each site's tangent."""

from jaxtap._lowering.values import LeafLayout
from jaxtap._marking import skip_reasons
from jaxtap._sites.nodes import Node
from jaxtap._sites.survey import Survey


def check_has_tangents(survey: Survey) -> None:
    if not any(survey.forward_passes(tangent) for node in survey.sites for tangent in node.tangents):
        raise ValueError(
            "`capture` asks for 'tangents', but the function takes no jvp that reaches a site. Wrap a function that "
            "calls jax.jvp or jax.jacfwd, as in jaxtap.transform(lambda x, v: jax.jvp(f, (x,), (v,)), ...)."
        )


def find_tangent(survey: Survey, node: Node) -> LeafLayout | str:
    """That of the outermost `jvp` around a value, or the reason why it is skipped."""
    value = node.values["intermediates"]
    passes = survey.forward_passes(value)
    if not passes:
        return skip_reasons.OUTSIDE_JVP
    if not any(map(value.has_own_adjoint, range(len(value.mark.avals)))):
        return LeafLayout.of_zero_adjoint(value)  # Each leaf holds None.
    if not node.tangents:
        return skip_reasons.NO_TANGENT
    if len(node.tangents) != passes:  # A `jvp` that does not move the value leaves no record.
        return skip_reasons.UNCLEAR_JVPS
    return LeafLayout.of_adjoint(node.tangents[0], value)
