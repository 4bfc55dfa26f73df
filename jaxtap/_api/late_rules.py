"""Warns of the sites in a custom derivative rule that a gradient outside `stream` runs.

Such a rule runs after the stream's program is finished, so its sites can have no path and no step, and send nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any

from jaxtap._api.invocation import Invocation
from jaxtap._api.running import Job, Marked, run
from jaxtap._errors import warn
from jaxtap._lowering.base import Lowering
from jaxtap._lowering.options import Options
from jaxtap._paths import listed
from jaxtap._sites.selection import Selection


class LateRules:
    """Runs the rules of one traced function. `streamed` has the names of that function's own sites."""

    def __init__(self, selection: Selection) -> None:
        self.selection = selection
        self.streamed: set[str] = set()

    def __call__(self, function: str, rule: Callable[..., Any], args: Sequence[Any], *, is_backward: bool) -> Any:
        # A rule of the forward pass mostly calls its function, which sends events of its own.
        search = _Search(self.selection, function, set() if is_backward else self.streamed)
        return run(search, Invocation(lambda: rule(*args), (), {}))[0]


class _Search(Job):
    """Runs a rule as it is, and warns of the sites in it that `where` may mean."""

    def __init__(self, selection: Selection, function: str, streamed: set[str]) -> None:
        self.selection, self.function, self.streamed = selection, function, streamed
        self.needs = selection.needs

    def lower(self, marked: Marked, options: Options) -> Lowering:
        sites = [node for node in marked.survey.sites if not node.call.is_unlisted]
        selected = [node for node in sites if self.selection.could_match(node.call, node.name)]
        if missing := [node.path for node in selected if node.call.name not in self.streamed]:
            warn(
                f"No events will come for {listed(missing, 4)} in the derivative rule of {self.function!r}, since the "
                "derivative is taken outside the stream. Take it inside, as in jaxtap.stream(jax.grad(fn))."
            )
        return _Unmarking(marked.survey.holding_marks)


class _Unmarking(Lowering):
    def unmarked(self, params: dict[str, Any]) -> dict[str, Any]:
        """JAX has yet to transpose the rule. Equinox then knows the jaxprs in a primitive's tuple by their identity."""
        return super().unmarked(params) | {name: param for name, param in params.items() if type(param) is tuple}
