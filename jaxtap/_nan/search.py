"""Evaluates a jaxpr one primitive at a time, and knows for each NaN and infinity where it began.

In `b = log a; c = select_n m b 0; d = sqrt e; c + d`, both `log` and `sqrt` may make NaNs. Each element carries the
label of its origin through the later equations, so if the `select_n` discards the first, only `sqrt` is blamed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Literal
from jax.interpreters import ad

from jaxtap._jax import compat, origins
from jaxtap._jaxpr import primitives
from jaxtap._jaxpr.constructs import CALLS, LOOPS, Construct, Kind, construct_of, equations_within
from jaxtap._jaxpr.interpreter import Frame, Interpreter, Position, bind, last_uses
from jaxtap._marking import marks
from jaxtap._nan.flow import (
    NO_LABEL,
    Evaluation,
    flow,
    has_unreduced,
    is_finite,
    is_impure,
    is_ref,
    on_host,
    restricted,
    user_layout,
    with_trailing_axes,
)
from jaxtap._nan.labelled import (
    Cell,
    Labelled,
    arrays_of,
    contents,
    fetched,
    first_label,
    rearranged,
    row_of,
    selected,
    stacked,
)
from jaxtap._nan.onsets import Onset, Onsets
from jaxtap._nan.refs import bind_on_contents, has_refs, is_ref_type
from jaxtap._nan.repeats import Precedent
from jaxtap._nan.shards import Run, Shards, eqn_settings, holds_only_arrays


class _At(NamedTuple):
    position: Position = ()
    step: tuple[int, ...] = ()  # In the user's loops.
    path: tuple[int, ...] = ()  # In all loops.
    given_nan: int | None = None  # Within one of JAX's functions, the label of a NaN that it was given.
    following: Sequence[JaxprEqn] = ()  # The next few equations.
    shards: Shards = Shards()
    # The shards that take this branch or step. The others run it too, and discard what it gives.
    active: np.ndarray = np.array(True)

    def inside(self, index: int) -> _At:
        return _At((*self.position, index), *self[1:])

    def only(self, shards: np.ndarray) -> _At:
        return self._replace(active=self.active & shards)

    def onset(self, kind: str, infinity: int | None = None) -> Onset:
        return Onset(kind, self.position, self.step, self.path, self.shards.axes, infinity=infinity)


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


def _has_while_loop(jaxpr: Any) -> bool:
    return any(construct.kind is Kind.WHILE for _, construct in equations_within(compat.opened(jaxpr)))


def _avals(atoms: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(atom.aval for atom in atoms)


class Search:
    """Runs a program, perhaps several times.

    Attributes:
        onsets: A label is an index into those that the last run found.
        trails: For each label of a NaN, the equations that took it, and whether each discarded it. The latest is last.
    """

    def __init__(self) -> None:
        self.onsets = Onsets()
        self.trails: dict[int, dict[Position, bool]] = {}
        self._functions: dict[Hashable, Run] = {}
        self._last_uses: dict[int, dict[Any, int]] = {}

    def run(self, jaxpr: Any, args: Sequence[Any], origins: Sequence[Onset]) -> list[Labelled]:
        """The results of `jaxpr`, and what the refs among `args` hold after it. `origins` stand for `args`."""
        self.onsets.found, self.trails = [], {}
        with np.errstate(all="ignore"):
            values = list(map(self._given, args, origins))
            results = self._body(jaxpr, values, _At())
        return results + [contents(value) for value in values if isinstance(value.array, Cell)]

    def _given(self, array: Any, onset: Onset) -> Labelled:
        if is_ref(array):
            return Labelled(Cell(self._given(array[...], onset)))
        if is_finite(array):
            return Labelled(array)
        values = on_host(array)
        labels = np.full(values.shape, NO_LABEL, np.int32)
        for is_bad in (np.isinf(values), np.isnan(values)):
            self.onsets.begin(onset, labels, is_bad)
        return Labelled(array, labels)

    def _constant(self, constant: Any, aval: Any, at: _At) -> Labelled:
        array = at.shards.on_each(constant, aval)
        # `jnp.median` and others pass a NaN on by testing for it and returning one of their own.
        if at.given_nan is not None and not is_finite(array) and np.isnan(on_host(array)).all():
            return Labelled(array, np.full(np.shape(array), at.given_nan, np.int32))
        return self._given(array, at.onset("constant"))

    def _body(self, jaxpr: Any, args: Sequence[Labelled], at: _At) -> list[Labelled]:
        body, caller = compat.opened(jaxpr), at._replace(position=at.position[:-1])
        if id(body) not in self._last_uses:
            self._last_uses[id(body)] = last_uses(body)
        last_use = self._last_uses[id(body)]
        pairs = zip(compat.consts_of(jaxpr), body.constvars, strict=True)
        consts = [self._constant(const, var.aval, caller) for const, var in pairs]
        env = dict(zip([*body.constvars, *body.invars], [*consts, *args], strict=True))

        def read(atoms: Sequence[Any], at: _At) -> list[Labelled]:
            return [self._constant(x.val, x.aval, at) if isinstance(x, Literal) else env[x] for x in atoms]

        for index, eqn in enumerate(body.eqns):
            here = at.inside(index)._replace(following=body.eqns[index + 1 : index + 4])
            env.update(zip(eqn.outvars, self._equation(eqn, read(eqn.invars, here), here), strict=True))
            for atom in eqn.invars:
                if not isinstance(atom, Literal) and last_use[atom] == index:
                    env.pop(atom, None)
        return read(body.outvars, caller)

    def _equation(self, eqn: JaxprEqn, args: list[Labelled], at: _At) -> list[Labelled]:
        construct = construct_of(eqn)
        if marks.is_mark(eqn) or _is_inert(eqn) or eqn.primitive is compat.pvary_p:
            return args[: len(eqn.outvars)]
        if construct.kind in (*CALLS, Kind.CUSTOM) or construct.classic_kind in (Kind.REMAT, Kind.CUSTOM):
            inner = at._replace(given_nan=first_label(args) if construct.is_jax_function else None)
            return self._body(construct.bodies[0], args, inner.inside(0))
        if construct.kind is Kind.BRANCH:
            return self._branch(eqn, args, at)
        if construct.kind in LOOPS or (construct.kind is Kind.SHARD_MAP and holds_only_arrays(eqn)):
            # A loop may never end on a shard that was not meant to run it.
            if at.active.all() and not (is_impure(eqn) or has_refs(eqn)):
                whole = self._compiled(id(eqn), functools.partial(_silently, eqn), eqn.invars, at)
                if all(map(is_finite, results := whole(*arrays_of(args)))):
                    return list(map(Labelled, results))
            take_apart = {Kind.SCAN: self._scan, Kind.WHILE: self._while, Kind.SHARD_MAP: self._shard_map}
            return take_apart[construct.kind](eqn, args, at)
        return self._with_refs(eqn, args, at) if has_refs(eqn) else self._primitive(eqn, args, at)

    def _function(self, key: Hashable, at: _At, make: Callable[[], Run]) -> Run:
        if (key, at.shards) not in self._functions:
            self._functions[key, at.shards] = make()
        return self._functions[key, at.shards]

    def _compiled(self, key: Hashable, fn: Run, inputs: Sequence[Any], at: _At) -> Run:
        return self._function(key, at, lambda: at.shards.compiled(fn, _avals(inputs)))

    def _whole(self, body: Any, loop: JaxprEqn, args: Sequence[Labelled], at: _At) -> Sequence[Any] | None:
        """Runs a loop's body or condition compiled. `None` if it cannot be run twice, or might not end."""
        if is_impure(loop) or has_refs(loop) or (not at.active.all() and _has_while_loop(body)):
            return None
        silently = eqn_settings(loop, lambda *values: Silent().run(body, values, Frame()))
        return self._compiled(id(body), silently, compat.opened(body).invars, at)(*arrays_of(args))

    def _runner(self, eqn: JaxprEqn, at: _At) -> Run:
        # Outside a `jit`, JAX cannot run every primitive on unreduced values.
        if not (at.shards.maps or has_refs(eqn) or has_unreduced(eqn)):
            return eqn_settings(eqn, lambda *operands: bind(eqn, operands))
        key = eqn.primitive, tuple(eqn.params.items()), _avals(eqn.invars), eqn.ctx
        return self._compiled(key, eqn_settings(eqn, functools.partial(bind_on_contents, eqn)), eqn.invars, at)

    def _primitive(self, eqn: JaxprEqn, args: list[Labelled], at: _At) -> list[Labelled]:
        run, operands = self._runner(eqn, at), arrays_of(args)
        results = run(*operands)
        shapes = [getattr(result, "shape", ()) for result in results]
        evaluation = Evaluation(eqn, run, operands, shapes, len(at.shards.axes))

        @functools.cache
        def reaching(test: Callable[[Any], Any]) -> list[np.ndarray]:
            return flow(evaluation, [restricted(*arg, test) for arg in args])

        values = [
            Labelled(result, None if is_finite(result) else self._labels(evaluation, result, index, reaching, at))
            for index, result in enumerate(results)
        ]
        passed_on = self._nan_labels(values) if eqn.primitive is primitives.SELECT else None
        for label in self._nan_labels(args):
            trail = self.trails.setdefault(label, {})
            trail.pop(at.position, None)
            trail[at.position] = passed_on is not None and label not in passed_on
        return values

    def _with_refs(self, eqn: JaxprEqn, args: list[Labelled], at: _At) -> list[Labelled]:
        values = self._primitive(eqn, list(map(contents, args)), at)
        _write(args, values[len(eqn.outvars) :], at)
        pairs = zip(values, eqn.outvars, strict=False)
        return [Labelled(Cell(value)) if is_ref_type(var.aval) else value for value, var in pairs]

    def _nan_labels(self, values: Sequence[Labelled]) -> set[int]:
        count = len(self.onsets.found)
        is_present = np.zeros(count + 1, bool)  # Quicker than sorting a large array.
        for labels in (restricted(*value, np.isnan) for value in values):
            if labels is not None:
                is_present[np.minimum(labels, count)] = True
        return set(np.flatnonzero(is_present[:-1]).tolist())

    def _labels(
        self, evaluation: Evaluation, result: Any, index: int, reaching: Callable[..., Any], at: _At
    ) -> np.ndarray:
        """A NaN inherits the origin of a NaN, and an infinity that of an infinity. The others begin here."""

        def begin(where: np.ndarray, infinity: int | None = None) -> None:
            layout = user_layout(evaluation, index, at.following)
            self.onsets.begin(at.onset("computed", infinity), labels, where, layout)

        result = on_host(result)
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

    def _branch(self, eqn: JaxprEqn, args: list[Labelled], at: _At) -> list[Labelled]:
        choices, results = np.asarray(args[0].array), None
        for branch in np.unique(choices[np.broadcast_to(at.active, choices.shape)]).tolist():
            takes = choices == branch
            taken = self._body(eqn.params["branches"][branch], args[1:], at.only(takes).inside(branch))
            results = taken if results is None else list(map(functools.partial(selected, takes), taken, results))
        assert results is not None
        return results

    def _shard_map(self, eqn: JaxprEqn, args: list[Labelled], at: _At) -> list[Labelled]:
        body, operands = compat.opened(construct_of(eqn).bodies[0]), list(map(contents, args))
        shards = at.shards.inside(eqn, arrays_of(operands))
        refs = [index for index, var in enumerate(body.invars) if is_ref_type(var.aval)]
        leaving = [*body.outvars, *(body.invars[index] for index in refs)]
        specs = [*eqn.params["out_specs"], *(eqn.params["in_specs"][index] for index in refs)]
        enter = self._function((id(eqn), "enter"), at, lambda: shards.entering(eqn, at.shards))
        leave = self._function((id(eqn), "leave"), at, lambda: shards.leaving(_avals(leaving), specs))

        blocks = rearranged(enter, operands)
        blocks = [Labelled(Cell(block)) if index in refs else block for index, block in enumerate(blocks)]
        active = np.broadcast_to(with_trailing_axes(at.active, len(shards.axes)), shards.shape)
        results = self._body(body, blocks, at._replace(shards=shards, active=active, given_nan=None).inside(0))
        results = rearranged(leave, results + [contents(blocks[index]) for index in refs])
        _write(args, results[len(eqn.outvars) :], at)
        return results[: len(eqn.outvars)]

    def _scan(self, eqn: JaxprEqn, args: list[Labelled], at: _At) -> list[Labelled]:
        construct, length, axis = construct_of(eqn), eqn.params["length"], len(at.shards.axes)
        consts, count = construct.consts, construct.carried
        carry, precedent = args[consts : consts + count], Precedent(construct.bodies[0])
        if length == 0:
            no_rows = at.shards.compiled(lambda: list(map(ad.zeros_like_aval, _avals(eqn.outvars[count:]))), ())
            return [*carry, *map(Labelled, no_rows())]
        xs = list(map(fetched, args[consts + count :]))
        rows: dict[int, list[Labelled]] = {}
        for index in reversed(range(length)) if construct.is_reversed else range(length):
            row = [row_of(x, index, axis) for x in xs]
            results = self._step(eqn, [*args[:consts], *carry, *row], precedent, index, at)
            carry, rows[index] = results[:count], results[count:]
        return [*carry, *(stacked(ys, axis) for ys in zip(*(rows[index] for index in range(length)), strict=True))]

    def _while(self, eqn: JaxprEqn, args: list[Labelled], at: _At) -> list[Labelled]:
        construct = construct_of(eqn)
        condition, first = construct.bodies[1], construct.condition_consts
        second = first + construct.consts
        carry, index, precedent = args[second:], 0, Precedent(construct.bodies[0])

        def proceeds() -> np.ndarray:
            """For each shard, and within that for each lane of a `vmap`."""
            operands = [*args[:first], *carry]
            compiled = self._whole(condition, eqn, operands, at)
            results = compiled or arrays_of(self._body(condition, operands, at.inside(1)))
            running = np.asarray(results[0])
            return running & with_trailing_axes(at.active, running.ndim)

        while (running := proceeds()).any():
            at = at.only(np.asarray(running.reshape((*at.shards.shape, -1)).any(-1)))
            stepped = self._step(eqn, [*args[first:second], *carry], precedent, index, at)
            carry = list(map(functools.partial(selected, running), stepped, carry))
            index += 1
        return carry

    def _step(self, loop: JaxprEqn, args: list[Labelled], precedent: Precedent, index: int, at: _At) -> list[Labelled]:
        body, at = construct_of(loop).bodies[0], at._replace(path=(*at.path, index))
        arrays = self._whole(body, loop, args, at)
        if arrays is not None:
            if all(map(is_finite, arrays)):
                return list(map(Labelled, arrays))
            if repeated := precedent.repeated(args, arrays):
                return repeated
        step = (*at.step, index) if not origins.is_from_numerics(loop) else at.step
        known = len(self.onsets.found)
        results = self._body(body, args, at._replace(step=step).inside(0))
        if arrays is not None:
            precedent.note(args, results, first_new_label=known)
        return results


def _write(args: Sequence[Labelled], values: Sequence[Labelled], at: _At) -> None:
    """Gives each ref among `args` its new contents."""
    for cell, value in zip((arg.array for arg in args if isinstance(arg.array, Cell)), values, strict=True):
        cell.contents = selected(at.active, value, cell.contents)
