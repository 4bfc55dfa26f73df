"""The user's reducers, filters and edits within a program that may be kept for later calls.

They are closures, so the same object may compute something else at the next call:

    reduce=lambda hidden: head(hidden)      # `head` is trained between the calls.

Each use of one is therefore traced apart, and the arrays and numbers that it reads become operands of the program.
The next call traces the same uses again. If their jaxprs are unchanged, it runs the kept program on the new operands.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
from jax.core import ShapedArray, Tracer
from jax.extend.core import Literal, Var
from jax.sharding import AbstractMesh

from jaxtap._jax import compat
from jaxtap._jaxpr.fingerprints import jaxpr_key, value_key
from jaxtap._jaxpr.interpreter import Staged, stage
from jaxtap._trees import Template, cut, is_array, joined


@dataclasses.dataclass(frozen=True, eq=False)
class OptionCall:
    """One place where a program calls the options."""

    key: Hashable  # The same for the same place in another lowering of one marked program.
    fn: Callable[..., Any]  # Takes the options' values, and then the arguments.
    arguments: Template
    avals: tuple[Any, ...]
    mesh: AbstractMesh
    named_axes: Hashable
    precision: str | None  # Of matrix products, which the function may have set.
    order: int  # How many differentiations it is within, the function's own too.

    def trace(self, values: Sequence[Any]) -> Traced:
        # A later call traces it outside the program. The jitted functions that it calls must find the same context.
        with (
            jax.sharding.use_abstract_mesh(self.mesh),
            compat.with_named_axes(self.named_axes),
            jax.default_matmul_precision(self.precision),
        ):
            staged = stage(lambda *leaves: cut(self.fn(values, *self.arguments.fill(leaves)), is_array), self.avals)
        staged = _without_literals(staged)
        rest, order = staged.avals[1], self.order
        return Traced(staged, (jaxpr_key(staged.jaxpr, order), rest.structure, value_key(rest.leaves, order)))


class Traced(NamedTuple):
    staged: Staged  # Its result comes cut into its arrays and the rest.
    fingerprint: Hashable


def _without_literals(staged: Staged) -> Staged:
    """Makes constants of the numbers that a function spells out, so that a sweep over one compiles once."""
    numbers: dict[Var, Any] = {}

    def replaced(atoms: Sequence[Any]) -> list[Any]:
        variables = [Var(atom.aval) if isinstance(atom, Literal) else atom for atom in atoms]
        numbers.update((var, atom.val) for var, atom in zip(variables, atoms, strict=True) if var is not atom)
        return variables

    eqns = [eqn.replace(invars=replaced(eqn.invars)) for eqn in staged.jaxpr.eqns]
    outvars = replaced(staged.jaxpr.outvars)
    jaxpr = staged.jaxpr.replace(invars=[*numbers, *staged.jaxpr.invars], eqns=eqns, outvars=outvars)
    return Staged(jaxpr, [*numbers.values(), *staged.consts], staged.tree)


class Options:
    """Calls the options as they are, for a program that runs once."""

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = values
        self._traced: dict[Hashable, Traced | Exception] = {}

    def call(self, name: Hashable, fn: Callable[..., Any], *args: Any) -> Any:
        """`fn(self.values, *args)`, where `fn` closes over no traced value. `name` says which option and site it is."""
        return fn(self.values, *args)

    def traced(self, option_call: OptionCall) -> Traced:
        """None is traced twice, since an option may draw a random number each time."""
        if option_call.key not in self._traced:
            try:
                self._traced[option_call.key] = option_call.trace(self.values)
            except Exception as error:
                self._traced[option_call.key] = error
        traced = self._traced[option_call.key]
        if isinstance(traced, Exception):
            raise traced
        return traced

    def fingerprint(self, option_call: OptionCall) -> Hashable:
        """`None` if the option raises. A lowering says what is wrong, and at which site."""
        with contextlib.suppress(Exception):
            return self.traced(option_call).fingerprint
        return None


class Recorder(Options):
    """Notes each use, and gives the program a stand-in for each of that use's constants."""

    def __init__(self, options: Options) -> None:
        super().__init__(options.values)
        self.options: Options | None = options
        self.option_calls: list[tuple[OptionCall, Hashable, list[Tracer]]] = []  # Each with its fingerprint.
        self.is_reusable = True  # Whether all that the options read has a stand-in.
        self._counts: collections.Counter[Hashable] = collections.Counter()

    def close(self) -> None:
        """A derivative rule may run after the program is finished. It then calls the options as they are."""
        self.options, self.option_calls = None, []

    def call(self, name: Hashable, fn: Callable[..., Any], *args: Any) -> Any:
        if self.options is None:
            return super().call(name, fn, *args)
        leaves, arguments = cut(args, is_array)
        avals, mesh = tuple(map(jax.typeof, leaves)), jax.sharding.get_abstract_mesh()
        self._counts[name] += 1
        context = mesh, compat.named_axes(), jax.default_matmul_precision.value, compat.derivative_order()
        key = name, self._counts[name], arguments.structure, value_key(arguments.leaves, 0), avals, context
        option_call = OptionCall(key, fn, arguments, avals, *context)
        if self.options.fingerprint(option_call) is None:  # The lowering may go on without this use.
            self.option_calls.append((option_call, None, []))
        traced = self.options.traced(option_call)
        variables = traced.staged.jaxpr.invars[: len(traced.staged.consts)]
        if not all(isinstance(var.aval, ShapedArray) for var in variables):  # A ref or a hijax value is an object.
            self.is_reusable = False
            return joined(traced.staged(*leaves))
        stand_ins = [compat.stand_in(var.aval) for var in variables]
        self.option_calls.append((option_call, traced.fingerprint, stand_ins))
        return joined(traced.staged.with_consts(stand_ins)(*leaves))
