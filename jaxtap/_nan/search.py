"""Evaluates a jaxpr one primitive at a time, and knows for each NaN and infinity where it began.

In `b = log a; c = select_n m b 0; d = sqrt e; c + d`, both `log` and `sqrt` may make NaNs. Each element carries the
label of its origin through the later equations, so if the `select_n` discards the first, only `sqrt` is blamed.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal
from jax.interpreters import ad

from jaxtap._jax import compat, origins
from jaxtap._jaxpr import primitives
from jaxtap._jaxpr.constructs import CALLS, LOOPS, Construct, Kind, construct_of
from jaxtap._jaxpr.interpreter import Frame, Interpreter, Position, bind, last_uses
from jaxtap._marking import marks
from jaxtap._nan.flow import (
    NO_LABEL,
    OriginLabels,
    Test,
    first_index,
    first_true,
    flow,
    has_unreduced,
    is_finite,
    is_impure,
    is_ref,
    is_spread,
    on_host,
    restricted,
)
from jaxtap._trees import is_key

# Taking a step apart is slow. After this many of a loop's, a step whose carry has its NaNs and infinities just where
# the last one had them is run as a whole.
_PATIENCE = 200

# One step of a loop: the loop's position, and the index in it and in each loop around it.
Step = tuple[Position, tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class Onset:
    """Where some NaNs or infinities began."""

    kind: str  # "computed", "constant", "argument", or "unexamined" for a loop step that was run as a whole.
    position: Position = ()  # Empty for what the program was given.
    step: tuple[int, ...] = ()
    index: tuple[int, ...] = ()  # Of the first of them.
    argument: str | None = None
    infinity: int | None = None  # The label of the one that a NaN was computed from.
    unexamined: Step | None = None


class Labelled(NamedTuple):
    array: Any
    labels: OriginLabels = None


class _At(NamedTuple):
    position: Position = ()
    step: tuple[int, ...] = ()  # In the user's loops.
    path: tuple[int, ...] = ()  # In all loops.
    given_nan: int | None = None  # Within one of JAX's functions, the label of a NaN that it was given.
    following: Sequence[JaxprEqn] = ()  # The next few equations.

    def inside(self, index: int) -> _At:
        return _At((*self.position, index), *self[1:])


def _is_inert(eqn: JaxprEqn) -> bool:
    """Whether an equation only records or prints."""
    return not eqn.outvars and not is_impure(eqn)


class Silent(Interpreter):
    """Evaluates a jaxpr without its marks and debug callbacks."""

    def enters(self, eqn: JaxprEqn, construct: Construct, frame: Frame) -> bool:
        return not construct.is_jax_function or bool(eqn.effects)

    def equation(self, eqn: JaxprEqn, args: list[Any], frame: Frame) -> list[Any]:
        if marks.is_mark(eqn) or _is_inert(eqn):
            return args[: len(eqn.outvars)]
        return super().equation(eqn, args, frame)


def _silently(eqn: JaxprEqn, *args: Any) -> list[Any]:
    with eqn.ctx.manager:
        return Silent().equation(eqn, list(args), Frame())


def _arrays(values: Sequence[Labelled]) -> list[Any]:
    return [value.array for value in values]


def _labelled(array: Any, labels: Any) -> Labelled:
    return Labelled(array, labels if labels is not None and (labels != NO_LABEL).any() else None)


def _filled(value: Labelled) -> np.ndarray:
    return np.full(np.shape(value.array), NO_LABEL, np.int32) if value.labels is None else value.labels


def first_label(values: Sequence[Labelled], test: Test = np.isnan) -> int | None:
    """The lowest label of any NaN, or of any element that passes another test."""
    found = (restricted(*value, test) for value in values)
    return min((int(labels.min()) for labels in found if labels is not None), default=None)


def _fits_on_host(array: Any) -> bool:
    return not (is_spread(array) or is_key(jax.typeof(array))) and isinstance(array, np.ndarray | jax.Array)


def _stacked(rows: Sequence[Labelled]) -> Labelled:
    arrays = _arrays(rows)
    array = np.stack(list(map(np.asarray, arrays))) if _fits_on_host(arrays[0]) else jnp.stack(arrays)
    return Labelled(array, np.stack(list(map(_filled, rows))) if any(row.labels is not None for row in rows) else None)


def _is_as_spoiled(array: Any, before: Labelled) -> bool:
    if before.labels is None:
        return is_finite(array)
    new, old = on_host(array), on_host(before.array)
    return bool((np.isnan(new) == np.isnan(old)).all() and (np.isinf(new) == np.isinf(old)).all())


def _has_same_labels(new: Labelled, old: Labelled) -> bool:
    return np.array_equal(_filled(new), _filled(old))


class Search:
    """Runs a program, perhaps several times.

    Attributes:
        origins: Those of the last run. A label is an index into them.
        trails: For each label of a NaN, the equations that took it, and whether each discarded it. The latest is last.
    """

    def __init__(self) -> None:
        self.onsets: list[Onset] = []
        self.trails: dict[int, dict[Position, bool]] = {}
        self._compiled: dict[int, Callable[..., list[Any]]] = {}
        self._last_uses: dict[int, dict[Any, int]] = {}
        self._examined: dict[Position, int] = {}
        self._written: dict[int, tuple[Any, Labelled]] = {}
        self._required: Collection[Step] = ()

    def run(
        self, jaxpr: Any, args: Sequence[Any], origins: Sequence[Onset], required: Collection[Step]
    ) -> list[Labelled]:
        """The results of `jaxpr`. `origins` stand for its arguments, and the `required` steps are taken apart."""
        self.onsets, self.trails, self._examined, self._written, self._required = [], {}, {}, {}, required
        with np.errstate(all="ignore"):
            return self._body(jaxpr, list(map(self._given, args, origins)), _At())

    def _new(self, onset: Onset) -> int:
        self.onsets.append(onset)
        return len(self.onsets) - 1

    def _given(self, array: Any, onset: Onset) -> Labelled:
        if is_finite(array):
            return Labelled(array)
        values = on_host(array)
        labels = np.full(values.shape, NO_LABEL, np.int32)
        for is_bad in (np.isinf(values), np.isnan(values)):
            if is_bad.any():
                labels[is_bad] = self._new(dataclasses.replace(onset, index=first_true(is_bad)))
        return Labelled(array, labels)

    def _constant(self, array: Any, at: _At) -> Labelled:
        if is_finite(array):
            return Labelled(array)
        # `jnp.median` and others pass a NaN on by testing for it and returning one of their own.
        if at.given_nan is not None and np.isnan(on_host(array)).all():
            return Labelled(array, np.full(np.shape(array), at.given_nan, np.int32))
        return self._given(array, Onset("constant", at.position, at.step))

    def _body(self, jaxpr: Any, args: Sequence[Labelled], at: _At) -> list[Labelled]:
        body, caller = compat.opened(jaxpr), at._replace(position=at.position[:-1])
        if id(body) not in self._last_uses:
            self._last_uses[id(body)] = last_uses(body)
        last_use = self._last_uses[id(body)]
        consts = [self._constant(const, caller) for const in compat.consts_of(jaxpr)]
        env = dict(zip([*body.constvars, *body.invars], [*consts, *args], strict=True))

        def read(atoms: Sequence[Any], at: _At) -> list[Labelled]:
            return [self._constant(atom.val, at) if isinstance(atom, Literal) else env[atom] for atom in atoms]

        for index, eqn in enumerate(body.eqns):
            here = at.inside(index)._replace(following=body.eqns[index + 1 : index + 4])
            env.update(zip(eqn.outvars, self._equation(eqn, read(eqn.invars, here), here), strict=True))
            for atom in eqn.invars:
                if not isinstance(atom, Literal) and last_use[atom] == index:
                    env.pop(atom, None)
        return read(body.outvars, caller)

    def _equation(self, eqn: JaxprEqn, args: list[Labelled], at: _At) -> list[Labelled]:
        construct = construct_of(eqn)
        if marks.is_mark(eqn) or _is_inert(eqn):
            return args[: len(eqn.outvars)]
        if construct.kind in (*CALLS, Kind.CUSTOM) or construct.classic_kind in (Kind.REMAT, Kind.CUSTOM):
            inner = at._replace(given_nan=first_label(args) if construct.is_jax_function else None)
            return self._body(construct.bodies[0], args, inner.inside(0))
        if construct.kind is Kind.BRANCH:
            branch = int(args[0].array)
            return self._body(eqn.params["branches"][branch], args[1:], at.inside(branch))
        if construct.kind in LOOPS:
            results = self._whole(eqn, functools.partial(_silently, eqn), eqn, args)
            if results is not None and all(map(is_finite, results)):
                return list(map(Labelled, results))
            return (self._scan if construct.kind is Kind.SCAN else self._while)(eqn, args, at)
        with eqn.ctx.manager:
            return self._primitive(eqn, args, at)

    def _whole(self, key: Any, fn: Callable[..., Any], eqn: JaxprEqn, args: Sequence[Labelled]) -> list[Any] | None:
        """Runs `fn`, which is part of `eqn`, compiled. `None` if it cannot be run twice."""
        if is_impure(eqn):
            return None
        if id(key) not in self._compiled:
            self._compiled[id(key)] = jax.jit(fn)
        return self._compiled[id(key)](*_arrays(args))

    def _primitive(self, eqn: JaxprEqn, args: list[Labelled], at: _At) -> list[Labelled]:
        operands = _arrays(args)
        # Outside a `jit`, JAX cannot run every primitive on unreduced values.
        compiled = self._whole(eqn, functools.partial(_silently, eqn), eqn, args) if has_unreduced(eqn) else None
        results = compiled or bind(eqn, operands)
        if any(map(is_ref, [*operands, *results])):
            args = self._through_refs(args, results)
            operands = _arrays(args)
        finite = list(map(is_finite, results))

        @functools.cache
        def reaching(test: Callable[[Any], Any]) -> list[np.ndarray]:
            return flow(eqn, operands, [restricted(*arg, test) for arg in args])

        values = [
            Labelled(result, None if finite[index] else self._labels(eqn, on_host(result), index, reaching, at))
            for index, result in enumerate(results)
        ]
        passed_on = self._nan_labels(values) if eqn.primitive is primitives.SELECT else None
        for label in self._nan_labels(args):
            trail = self.trails.setdefault(label, {})
            trail.pop(at.position, None)
            trail[at.position] = passed_on is not None and label not in passed_on
        return values

    def _nan_labels(self, values: Sequence[Labelled]) -> set[int]:
        is_present = np.zeros(len(self.onsets) + 1, bool)  # Quicker than sorting a large array.
        for labels in (restricted(*value, np.isnan) for value in values):
            if labels is not None:
                is_present[np.minimum(labels, len(self.onsets))] = True
        return set(np.flatnonzero(is_present[:-1]).tolist())

    def _through_refs(self, args: list[Labelled], results: list[Any]) -> list[Labelled]:
        """A ref is followed as a whole. Returns the operands, with the first NaN ever written to a ref in its place."""
        if (label := first_label(args)) is not None:
            for ref in filter(is_ref, [*_arrays(args), *results]):
                self._written.setdefault(id(ref), (ref, Labelled(np.array(np.nan), np.array(label))))
        return [self._written[id(arg.array)][1] if id(arg.array) in self._written else arg for arg in args]

    def _labels(
        self, eqn: JaxprEqn, result: np.ndarray, index: int, reaching: Callable[..., Any], at: _At
    ) -> np.ndarray:
        """A NaN inherits the origin of a NaN, and an infinity that of an infinity. The others begin here."""

        def begin(where: np.ndarray, infinity: int | None = None) -> None:
            first = first_index(where, eqn, index, at.following)
            labels[where] = self._new(Onset("computed", at.position, at.step, first, infinity=infinity))

        labels, is_nan = np.full(result.shape, NO_LABEL, np.int32), np.isnan(result)
        if (is_infinite := np.isinf(result) & ~is_nan).any():
            labels = np.where(is_infinite, reaching(np.isinf)[index], labels)
            if (is_new := is_infinite & (labels == NO_LABEL)).any():
                begin(is_new)
        if is_nan.any():
            labels = np.where(is_nan, reaching(np.isnan)[index], labels)
            if (is_new := is_nan & (labels == NO_LABEL)).any():
                causes = np.asarray(reaching(np.isinf)[index])
                for cause in np.unique(causes[is_new]).tolist():
                    begin(is_new & (causes == cause), None if cause == NO_LABEL else cause)
        return labels

    def _scan(self, eqn: JaxprEqn, args: list[Labelled], at: _At) -> list[Labelled]:
        construct, length = construct_of(eqn), eqn.params["length"]
        consts, count = construct.consts, construct.carried
        carry, is_settled = args[consts : consts + count], False
        if length == 0:
            return [*carry, *(Labelled(ad.zeros_like_aval(var.aval)) for var in eqn.outvars[count:])]
        xs = [x._replace(array=np.asarray(x.array)) if _fits_on_host(x.array) else x for x in args[consts + count :]]
        rows: dict[int, list[Labelled]] = {}
        for index in reversed(range(length)) if construct.is_reversed else range(length):
            row = [_labelled(x.array[index, ...], None if x.labels is None else x.labels[index, ...]) for x in xs]
            results, is_settled = self._step(eqn, [*args[:consts], *carry, *row], carry, is_settled, index, at)
            carry, rows[index] = results[:count], results[count:]
        return [*carry, *map(_stacked, zip(*(rows[index] for index in range(length)), strict=True))]

    def _while(self, eqn: JaxprEqn, args: list[Labelled], at: _At) -> list[Labelled]:
        construct = construct_of(eqn)
        condition, first = construct.bodies[1], construct.condition_consts
        second = first + construct.consts
        carry, index, is_settled = args[second:], 0, False

        def proceeds() -> np.ndarray:
            operands = [*args[:first], *carry]
            results = self._whole(condition, lambda *values: Silent().run(condition, values, Frame()), eqn, operands)
            return np.asarray((results or _arrays(self._body(condition, operands, at.inside(1))))[0])

        while (running := proceeds()).any():
            stepped, is_settled = self._step(eqn, [*args[first:second], *carry], carry, is_settled, index, at)
            carry = stepped if running.all() else list(map(functools.partial(_by_lane, running), stepped, carry))
            index += 1
        return carry

    def _step(
        self, loop: JaxprEqn, args: list[Labelled], carry: list[Labelled], is_settled: bool, index: int, at: _At
    ) -> tuple[list[Labelled], bool]:
        """One step's results, and whether it passed on the carry's labels as they were."""
        body, path = construct_of(loop).bodies[0], (*at.path, index)
        arrays = self._whole(body, lambda *values: Silent().run(body, values, Frame()), loop, args)
        if arrays is not None:
            if all(map(is_finite, arrays)):
                return list(map(Labelled, arrays)), False
            may_skip = is_settled and self._examined[at.position] >= _PATIENCE
            if may_skip and (at.position, path) not in self._required and all(map(_is_as_spoiled, arrays, carry)):
                onset = Onset("unexamined", unexamined=(at.position, path))
                kept = [Labelled(array, old.labels) for array, old in zip(arrays, carry, strict=False)]
                return kept + [self._given(array, onset) for array in arrays[len(carry) :]], True
        self._examined[at.position] = self._examined.get(at.position, 0) + 1
        step = (*at.step, index) if not origins.is_from_numerics(loop) else at.step
        results = self._body(body, args, _At((*at.position, 0), step, path, at.given_nan))
        return results, all(map(_has_same_labels, results, carry))


def _by_lane(running: np.ndarray, new: Labelled, old: Labelled) -> Labelled:
    """The carry of a batched `while` loop: the lanes that have finished keep theirs."""
    shape = np.shape(new.array)
    mask = np.broadcast_to(running.reshape(running.shape + (1,) * (len(shape) - running.ndim)), shape)
    return _labelled(jnp.where(mask, new.array, old.array), np.where(mask, _filled(new), _filled(old)))
