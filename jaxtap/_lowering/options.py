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
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.core import ShapedArray, Tracer
from jax.extend.core import Literal, Var
from jax.sharding import AbstractMesh

from jaxtap._jax import compat, traces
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
        return Traced(_without_literals(staged), self.order)


@dataclasses.dataclass(frozen=True)
class Traced:
    staged: Staged  # Its result comes cut into its arrays and the rest.
    order: int

    @functools.cached_property
    def fingerprint(self) -> Hashable:
        rest = self.staged.avals[1]
        return jaxpr_key(self.staged.jaxpr, self.order), rest.structure, value_key(rest.leaves, self.order)

    def is_valid_under(self, trace: object) -> bool:
        return all(compat.is_known_under(const, trace) for const in self.staged.consts)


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

    def rewound(self) -> Options:
        """For a trace that may be repeated. Each use then gives what that of the same number gave in the last one."""
        return _TracedApart(self)

    def _forget_stale(self) -> None:
        """A use that has read a value of the last trace must run again."""
        for key, traced in list(self._traced.items()):
            if isinstance(traced, Traced) and not traced.is_valid_under(traces.current_trace()):
                del self._traced[key]

    def fingerprint(self, option_call: OptionCall) -> Hashable:
        """`None` if the option raises. A lowering says what is wrong, and at which site."""
        with contextlib.suppress(Exception):
            return self.traced(option_call).fingerprint
        return None


class _TracedApart(Options):
    """Evaluates the jaxpr of each use, so that a program can be traced again and run no option twice."""

    def __init__(self, options: Options) -> None:
        super().__init__(options.values)
        self.options: Options | None = options
        self._counts: collections.Counter[Hashable] = collections.Counter()

    def rewound(self) -> Options:
        assert self.options is not None
        self._counts.clear()
        self.options._forget_stale()
        return self

    def call(self, name: Hashable, fn: Callable[..., Any], *args: Any) -> Any:
        if self.options is None:
            return super().call(name, fn, *args)
        leaves, arguments = cut(args, is_array)
        avals, mesh = tuple(map(jax.typeof, leaves)), jax.sharding.get_abstract_mesh()
        self._counts[name] += 1
        context = mesh, compat.named_axes(), jax.default_matmul_precision.value, compat.derivative_order()
        key = name, self._counts[name], arguments.structure, value_key(arguments.leaves, 0), avals, context
        return joined(self._staged(self.options, OptionCall(key, fn, arguments, avals, *context))(*leaves))

    def _staged(self, options: Options, option_call: OptionCall) -> Staged:
        return options.traced(option_call).staged


class Recorder(_TracedApart):
    """Notes each use, and gives the program a stand-in for each of that use's constants."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.option_calls: list[tuple[OptionCall, Hashable, list[Tracer]]] = []  # Each with its fingerprint.
        self.is_reusable = True  # Whether all that the options read has a stand-in.
        self._outside = traces.current_trace()  # What the function computes and hands to an option can have none.

    def close(self) -> None:
        """A derivative rule may run after the program is finished. It then calls the options as they are."""
        self.options, self.option_calls = None, []

    def _staged(self, options: Options, option_call: OptionCall) -> Staged:
        if options.fingerprint(option_call) is None:  # The lowering may go on without this use.
            self.option_calls.append((option_call, None, []))
        traced = options.traced(option_call)
        staged, fingerprint = traced.staged, traced.fingerprint
        variables = staged.jaxpr.invars[: len(staged.consts)]
        are_arrays = all(isinstance(var.aval, ShapedArray) for var in variables)  # A ref or a hijax value is an object.
        if not (are_arrays and traced.is_valid_under(self._outside)):
            self.is_reusable = False
            return staged
        stand_ins = [compat.stand_in(var.aval) for var in variables]
        self.option_calls.append((option_call, fingerprint, stand_ins))
        return staged.with_consts(stand_ins)
