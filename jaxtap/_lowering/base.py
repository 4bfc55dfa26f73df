"""What the lowerings share: they act at marks, and remove them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.core import eval_jaxpr
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn

from jaxtap._interpreter.core import RULES, Context, Frame, Harvest, Interpreter, Position, Staged, bind
from jaxtap._lowering.stripping import without
from jaxtap._sites import marks
from jaxtap._sites.labels import hidden
from jaxtap._sites.session import listening

# Takes the operands of a mark. At a gate it returns them, perhaps changed.
Action = Callable[[list[Any], Frame], Any]


class Lowering(Interpreter):
    """Without actions, it only removes the marks."""

    def __init__(self, containers: set[Position]) -> None:
        self.containers = containers
        self.keeps_marks = bool(listening())  # An enclosing jaxtap call needs them too.
        self.before: dict[Position, list[Action]] = defaultdict(list)
        self.after: dict[Position, list[Action]] = defaultdict(list)

    def evaluate(self, program: Staged, args: Sequence[Any], operands: Any = None) -> tuple[Any, Harvest]:
        frame = Frame(context=Context(operands=operands))
        return program.tree.unflatten(self.run(program.jaxpr, [*program.consts, *args], frame)), frame.reap()

    def enters(self, eqn: JaxprEqn, frame: Frame) -> bool:
        return frame.position in self.containers

    def counts_steps(self, loop: JaxprEqn) -> bool:
        return True

    def scopes(self, entries: tuple[Any, ...]) -> tuple[Any, ...]:
        if self.keeps_marks:
            return entries
        return tuple(entry for entry in entries if getattr(entry.name, "role", "name") == "name")

    def equation(self, eqn: JaxprEqn, args: list[Any], frame: Frame) -> list[Any]:
        if eqn.primitive.name not in RULES and frame.position in self.containers and not self.keeps_marks:
            return bind(eqn, args, without(marks.is_mark, eqn.params))  # It may not tolerate an effect.
        if not marks.is_mark(eqn):
            return super().equation(eqn, args, frame)
        count = len(eqn.outvars)
        for action in self.before.get(frame.position, ()):
            args = action(args, frame) or args
        if self.keeps_marks:
            args = bind(eqn, args) + args[count:]
        for action in self.after.get(frame.position, ()):
            args = action(args, frame)
        return args[:count]

    def acts_within(self, position: Position) -> list[Position]:
        return [where for where in (*self.before, *self.after) if where[: len(position)] == position]

    def custom_call(self, eqn: JaxprEqn, primal: Staged, args: list[Any], frame: Frame) -> list[Any]:
        position = frame.position  # The rule outlives this trace, so it must not hold the frame.
        if not self.acts_within(position):
            return super().custom_call(eqn, primal, args, frame)

        def differentiate(primals: Any, tangents: Any, run: Callable[[], list[Any]]) -> tuple[list[Any], list[Any]]:
            """By the user's rule. That yields no taps, so the function runs once more for them."""
            self.check_bypass(position)
            outputs, dots = jvp_of(lambda *values: bind(eqn, values), primals, tangents)
            with hidden():
                return outputs + run()[len(outputs) :], dots

        return call_with_derivative(primal, args, differentiate)

    def check_bypass(self, position: Position) -> None:
        """Called when a custom derivative rule is about to replace the function at `position`."""


def call_with_derivative(staged: Staged, args: Sequence[Any], differentiate: Callable[..., Any]) -> list[Any]:
    """Calls a function that returns results and a harvest, flat. The harvest carries no gradient.

    `differentiate(primals, tangents, run)` gives all that, and the tangents of the results. `run()` calls the
    function, undifferentiated.
    """
    jaxpr, count = staged.jaxpr, len(staged.consts)

    @jax.custom_jvp
    def call(*operands: Any) -> list[Any]:
        return eval_jaxpr(jaxpr, (), *operands)

    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        outputs, dots = differentiate(
            primals[count:], tangents[count:], lambda: call(*map(jax.lax.stop_gradient, primals))
        )
        return outputs, dots + [SymbolicZero(jax.typeof(tap).to_tangent_aval()) for tap in outputs[len(dots) :]]

    call.defjvp(jvp, symbolic_zeros=True)
    return call(*staged.consts, *args)


def jvp_of(
    fn: Callable[..., list[Any]], primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[list[Any], list[Any]]:
    """`jax.jvp`, where symbolic zeros stay undifferentiated."""
    moving = [index for index, tangent in enumerate(tangents) if type(tangent) is not SymbolicZero]

    def of_moving(*values: Any) -> list[Any]:
        return fn(*marks.replaced(primals, moving, values))

    return jax.jvp(of_moving, [primals[index] for index in moving], [tangents[index] for index in moving])
