"""What the lowerings share: they act at marks, and remove them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from jaxtap._jax.meshes import moved_here, on_mesh_of
from jaxtap._jaxpr.constructs import Construct, Kind, construct_of
from jaxtap._jaxpr.derivative_rules import call_with_derivative, call_with_vjp, is_jvp_call, jvp_of
from jaxtap._jaxpr.interpreter import Ambient, ExtraOutputs, Frame, Interpreter, Position, Staged, Value, bind
from jaxtap._jaxpr.stream_tags import refuse_second_run
from jaxtap._jaxpr.stripping import without
from jaxtap._lowering.extras import Extras
from jaxtap._marking import marks
from jaxtap._marking.labels import hidden
from jaxtap._marking.session import begin_marking
from jaxtap._sites.nodes import Node
from jaxtap._sites.selection import describe
from jaxtap._trees import cut, is_array

# Takes the operands of a mark. At a gate it returns them, perhaps changed.
Action = Callable[[list[Any], Frame], Any]


class Lowering(Interpreter):
    """Without actions, it only removes the marks."""

    def __init__(self, holding_marks: set[Position]) -> None:
        self.holding_marks = holding_marks
        self.keeps_marks = bool(begin_marking())  # An enclosing jaxtap call needs them too.
        self.before: dict[Position, list[Action]] = defaultdict(list)
        self.after: dict[Position, list[Action]] = defaultdict(list)

    def __call__(self, program: Staged, arrays: Sequence[Value], args: tuple[Any, ...]) -> tuple[Any, ...]:
        """What the program returns, and then what the pass adds. `args` is for the options that ask for it.

        A pass runs once. Its actions refer back to it, and that cycle would keep the whole trace in memory.
        """
        arguments, self._args = cut(args, is_array)
        frame = Frame(ambient=Ambient(operands=self.operands(), arguments=arguments))
        results = self.evaluate(program, arrays, frame)
        del self.before, self.after
        return *results, *self.added(frame.take_extra_outputs(), frame.ambient)

    def operands(self) -> Any:
        """The value of `Ambient.operands`."""

    def added(self, extra_outputs: ExtraOutputs, ambient: Ambient) -> Sequence[Any]:
        return ()

    def extras(self, asked: Sequence[str], node: Node, attribute: str, ambient: Ambient) -> Extras:
        """What the options at one site have asked for."""
        answers = {
            "site": lambda: describe(node),
            "attribute": lambda: attribute,
            "step": lambda: tuple(ambient.steps),
            "args": lambda: self._args.fill(ambient.arguments),
        }
        return {name: answers[name]() for name in asked}

    def enters(self, eqn: JaxprEqn, construct: Construct, frame: Frame) -> bool:
        return frame.position in self.holding_marks

    def counts_steps(self, loop: Construct) -> bool:
        return True

    def scopes(self, entries: tuple[Any, ...]) -> tuple[Any, ...]:
        if self.keeps_marks:
            return entries
        return tuple(entry for entry in entries if getattr(entry.name, "role", "name") in ("name", "setup"))

    def equation(self, eqn: JaxprEqn, args: list[Any], frame: Frame) -> list[Any]:
        if frame.position in self.holding_marks and not self.keeps_marks and construct_of(eqn).kind is Kind.OPAQUE:
            return bind(eqn, args, self.unmarked(eqn.params))
        if not marks.is_mark(eqn):
            return super().equation(eqn, args, frame) if frame.position in self.holding_marks else bind(eqn, args)
        leaves = eqn.params["mark"].split(args)[0]
        with on_mesh_of(leaves):
            return self._at_mark(eqn, [*leaves, *moved_here(args[len(leaves) :])], frame.on_this_mesh())

    def unmarked(self, params: dict[str, Any]) -> dict[str, Any]:
        """For an opaque primitive, which may not tolerate an effect."""
        return without(marks.is_mark, params)

    def _at_mark(self, eqn: JaxprEqn, args: list[Any], frame: Frame) -> list[Any]:
        count = len(eqn.outvars)
        for action in self.before.get(frame.position, ()):
            args = action(args, frame) or args
        if self.keeps_marks:
            args = bind(eqn, args) + args[count:]
        for action in self.after.get(frame.position, ()):
            args = action(args, frame)
        return args[:count]

    def acts_within(self, position: Position) -> list[Position]:
        return [where for where in self.acts_at() if where[: len(position)] == position]

    def acts_at(self) -> Iterable[Position]:
        return *self.before, *self.after

    def custom_call(self, eqn: JaxprEqn, primal: Staged, args: list[Any], frame: Frame) -> list[Any]:
        position = frame.position  # The rule outlives this trace, so it must not hold the frame.
        if not self.acts_within(position):
            return super().custom_call(eqn, primal, args, frame)

        def by_rule(*values: Any) -> list[Any]:
            """The user's rule yields no taps, so the function runs once more for them."""
            self.check_bypass(position)
            refuse_second_run(construct_of(eqn))
            return bind(eqn, values)

        def differentiate(primals: Any, tangents: Any, run: Callable[[], list[Any]]) -> tuple[list[Any], list[Any]]:
            outputs, dots = jvp_of(by_rule, primals, tangents)
            with hidden():
                return outputs + run()[len(outputs) :], dots

        if is_jvp_call(eqn):
            return call_with_derivative(primal, args, differentiate)
        return call_with_vjp(primal, args, by_rule, hidden)

    def check_bypass(self, position: Position) -> None:
        """Called when a custom derivative rule is about to replace the function at `position`."""
