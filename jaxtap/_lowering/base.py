"""What the lowerings share: they act at marks, and remove them."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn

from jaxtap._interpreter.core import Context, Frame, Harvest, Interpreter, Position, Staged, bind
from jaxtap._sites import marks
from jaxtap._sites.labels import Label
from jaxtap._sites.session import listening
from jaxtap._sites.survey import Survey

# Takes the operands of a mark. At a gate it returns them, perhaps changed.
Action = Callable[[list[Any], Frame], Any]


def hidden() -> Any:
    """A scope for jaxtap's own operations, in which an enclosing jaxtap call finds no sites."""
    return jax.named_scope(Label("jaxtap", role="hidden"))


class Lowering(Interpreter):
    def __init__(self, survey: Survey) -> None:
        self.containers = survey.containers
        self.keeps_marks = bool(listening())  # An enclosing jaxtap call needs them too.
        self.before: dict[Position, list[Action]] = defaultdict(list)
        self.after: dict[Position, list[Action]] = defaultdict(list)

    def evaluate(self, program: Staged, args: Sequence[Any], operands: Any = None) -> tuple[Any, Harvest]:
        frame = Frame(context=Context(operands=operands))
        return program.tree.unflatten(self.run(program.jaxpr, [*program.consts, *args], frame)), frame.harvest

    def enters(self, eqn: JaxprEqn, frame: Frame) -> bool:
        return frame.position in self.containers

    def scopes(self, entries: tuple[Any, ...]) -> tuple[Any, ...]:
        if self.keeps_marks:
            return entries
        return tuple(entry for entry in entries if getattr(entry.name, "role", "name") == "name")

    def equation(self, eqn: JaxprEqn, args: list[Any], frame: Frame) -> list[Any]:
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
        if not self.acts_within(frame.position):
            return super().custom_call(eqn, primal, args, frame)
        count = len(primal.consts)

        @jax.custom_jvp
        def call(*operands: Any) -> list[Any]:
            return jax.tree.leaves(dataclasses.replace(primal, consts=list(operands[:count]))(*operands[count:]))

        def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            """Differentiates by the user's rule. That yields no taps, so the function runs once more for them."""
            self.check_bypass(frame.position)
            outputs, dots = _original_jvp(eqn, primals[count:], tangents[count:])
            with hidden():
                taps = call(*map(jax.lax.stop_gradient, primals))[len(outputs) :]
            return outputs + taps, dots + [SymbolicZero(jax.typeof(tap).to_tangent_aval()) for tap in taps]

        call.defjvp(jvp, symbolic_zeros=True)
        return call(*primal.consts, *args)

    def check_bypass(self, position: Position) -> None:
        """Called when a custom derivative rule is about to replace the function at `position`."""


def _original_jvp(eqn: JaxprEqn, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    moving = [index for index, tangent in enumerate(tangents) if type(tangent) is not SymbolicZero]

    def call(*values: Any) -> list[Any]:
        return bind(eqn, marks.replaced(primals, moving, values))

    return jax.jvp(call, [primals[index] for index in moving], [tangents[index] for index in moving])
