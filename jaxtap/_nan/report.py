"""`find_nan`: where the NaN in a function's result began."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.extend.core import Literal

from jaxtap._api.headroom import with_headroom
from jaxtap._api.invocation import Invocation
from jaxtap._api.pipeline import survey_call
from jaxtap._api.wrapping import wraps
from jaxtap._frontends.values import is_stateful
from jaxtap._jax import compat
from jaxtap._jaxpr.constructs import construct_of
from jaxtap._jaxpr.dispatch import Executable
from jaxtap._jaxpr.interpreter import Frame, Staged, stage
from jaxtap._marking import session
from jaxtap._nan.descriptions import Descriptions
from jaxtap._nan.flow import Test, holds, is_finite, is_not_finite, is_ref, on_host
from jaxtap._nan.labelled import first_label
from jaxtap._nan.nan_outputs import with_nan_outputs
from jaxtap._nan.onsets import UNNAMED_PMAP, Onset
from jaxtap._nan.search import Search, Silent
from jaxtap._sites.selection import Selection, Where
from jaxtap._sites.survey import Survey
from jaxtap._taps.printing.text import printable
from jaxtap._trees import is_array

P = ParamSpec("P")

_TRANSFORMED = (
    "jaxtap.find_nan needs real values, so it cannot run under jit, grad, vmap or another transformation. "
    "Put it outermost: find_nan(jax.jit(fn)), not jax.jit(find_nan(fn))."
)
_WHERE_HINT = (
    "A where or select hides it in the forward pass, but a zero gradient times NaN is still NaN: "
    "mask that operation's input as well."
)
_COMPILED_ONLY = (
    "The result is not finite, but it is when its operations run one at a time. It depends on the rounding of "
    "fused operations, or on a callback that answers differently at each call."
)


@dataclasses.dataclass(frozen=True)
class NanReport:
    """Where a NaN or an infinity began. It prints as a few sentences.

    Attributes:
        direction: `"backward"` if it was computed for a gradient, `"tangent"` if for a derivative in forward mode,
            otherwise `"forward"`.
        path: The innermost module or scope around it. Empty if there is none.
        step: The index in each enclosing loop, outermost first. In a scan it is the row of `xs`.
        operation: The function or primitive that made it, or whose derivative did. `"argument"` or `"constant"` if
            the function was given it, and `"unknown"` if it appears only in the compiled program.
        source: The file, line and function of that operation. Empty if there is none.
        argument: The argument and leaf that held it, such as `"params['w']"`, or `None`.
        infinity: If it was computed from an infinity, the same report on where that began.
        index: That of the first such element that reaches the function's result. It is an index into the result of
            the operation on one shard, after one axis for each `vmap` that batches it. For an argument or a constant,
            the index in that array.
        shard: The index along each mesh axis that a `shard_map` or `pmap` around the operation maps over. A
            `pmap` without an `axis_name` has the key `"pmap"`.
    """

    direction: str
    path: str
    step: tuple[int, ...]
    operation: str
    source: str
    argument: str | None = None
    infinity: NanReport | None = None
    index: tuple[int, ...] = ()
    shard: Mapping[str, int] = dataclasses.field(default_factory=dict, hash=False)
    _text: str = dataclasses.field(default="", repr=False, compare=False)

    def __str__(self) -> str:
        return self._text


def find_nan(fn: Callable[P, Any], *, inf: bool = False, where: Where = None) -> Callable[P, NanReport | None]:
    """Finds where the NaN in a function's result began, in the function itself or in a derivative.

    A NaN that is masked and never reaches the result is not blamed. Of several that do, the earliest is. New values
    of NNX variables and refs count as results, but are not applied: all arguments stay as they were, donated ones too.

    Args:
        fn: Any JAX function, or an NNX or Equinox module. It may be `jax.grad(loss)` or a whole training step.
        inf: Whether an infinity counts as well, as an overflow in half precision gives.
        where: Sites, as for `transform`, whose values, adjoints and weight adjoints count as results too. That finds a
            NaN which the function swallows, as `optax.apply_if_finite` does.

    Returns:
        A function with the same arguments as `fn`. It returns `None` if the result holds no NaN, and otherwise a
        `NanReport`.

    Raises:
        NoMatchError: At the call, if an entry of `where` matches no site.
        TypeError: At the call, under `jax.jit` or another transformation.

    Example:
        >>> import jax, jax.numpy as jnp, jaxtap
        >>> def length(x):
        ...     with jax.named_scope("root"):
        ...         return jnp.sqrt(jnp.sum(x * x))
        >>> jaxtap.find_nan(length)(jnp.zeros(3)) is None
        True
        >>> report = jaxtap.find_nan(jax.grad(length))(jnp.zeros(3))
        >>> report.direction, report.path, report.infinity.operation
        ('backward', 'root', 'sqrt')
    """
    decorate, selection = wraps(fn, "find_nan"), None if where is None else Selection(where)

    @decorate
    def finder(*args: Any, **kwargs: Any) -> NanReport | None:
        invocation = Invocation(fn, args, kwargs)
        if compat.staging_trace() is not None or any(map(_is_tracer, invocation.leaves)):
            raise TypeError(_TRANSFORMED)
        with jax.debug_nans(False), jax.debug_infs(False):
            return _find(invocation, selection, inf=inf)

    return finder


def _is_tracer(value: Any) -> bool:
    return isinstance(value, Tracer)


@with_headroom
def _find(invocation: Invocation, selection: Selection | None, *, inf: bool) -> NanReport | None:
    test = is_not_finite if inf else np.isnan
    # As inputs they can be told from constants. An infinite Python number may be an option that `fn` tests.
    suspects = [
        i
        for i, leaf in enumerate(invocation.leaves)
        if (not is_finite(leaf) if is_array(leaf) else holds(np.isnan, leaf))
    ]
    invocation.also_trace(suspects)
    needs = session.Needs(weights=True) | selection.needs if selection else session.Needs()
    staged, survey = survey_call(invocation, needs | session.Needs(batch_dims_first=True, own_operations=True))
    if selection is not None:
        staged = with_nan_outputs(staged, survey, selection.select(survey)[0], inf=inf)
    if any(map(_is_tracer, staged.consts)):
        raise TypeError(_TRANSFORMED)
    inputs = [*staged.consts, *invocation.arrays]
    if not any(holds(test, result) for result in _results(staged, inputs)):
        return _untraced_report(invocation, staged, test)

    names = {id(leaf): name for leaf, name in _named_leaves(invocation)}
    given = [Onset("constant")] * len(staged.consts) + [Onset("argument")] * len(invocation.arrays)
    given = [_named(onset, value, names) for onset, value in zip(given, inputs, strict=True)]
    search = Search()
    while True:
        results = search.run(staged.jaxpr, inputs, given)
        label = first_label(results, test)
        if label is None:
            return NanReport("forward", "", (), "unknown", "", _text=_COMPILED_ONLY)
        nan = search.onsets.found[label]
        blamed = [nan] if nan.infinity is None else [nan, search.onsets.found[nan.infinity]]
        were_vague = [search.onsets.refine(onset) for onset in blamed]
        if not any(were_vague):
            return _report(_subject(label == first_label(results)), nan, search, survey.of(staged.jaxpr))


def _named(onset: Onset, value: Any, names: Mapping[int, str]) -> Onset:
    """A ref among the arguments is a constant to the traced program."""
    if id(value) in names and (onset.kind == "argument" or is_ref(value)):
        return Onset("argument", argument=names[id(value)])
    return onset


def _untraced_report(invocation: Invocation, staged: Staged, test: Test) -> NanReport | None:
    """Looks at the results that the program does not give: Python and NumPy values, and refs that it never uses."""
    used = set(map(id, [*staged.consts, *invocation.arrays]))
    for ref, name in _named_leaves(invocation):
        if is_ref(ref) and id(ref) not in used and holds(test, ref[...]):
            values = on_host(ref[...])
            first = int(test(values).argmax())
            onset = Onset("argument", argument=name, shape=values.shape, elements=range(first, first + 1))
            return _given_report(_subject(np.isnan(values.flat[first])), onset)
    untraced = [leaf for leaf in staged.avals[1].static_leaves if holds(test, leaf)]
    return _given_report(_subject(holds(np.isnan, untraced[0])), Onset("constant")) if untraced else None


def _subject(is_nan: bool) -> str:
    return "The NaN" if is_nan else "The infinity"


def _results(staged: Staged, inputs: Sequence[Any]) -> list[Any]:
    """Runs the program as the function itself would run, but on copies of whatever it would donate or write to."""
    avals = [var.aval for var in staged.jaxpr.invars]
    plain = stage(lambda *values: Silent().run(staged.jaxpr, values, Frame()), avals, staged.jaxpr)
    donated = {
        atom
        for eqn in plain.jaxpr.eqns
        for atom, is_donated in zip(eqn.invars, construct_of(eqn).donated, strict=False)
        if is_donated and not isinstance(atom, Literal)
    }
    own: list[Any] = [jax.new_ref(value[...]) if is_ref(value) else value for value in inputs]
    pairs = zip(plain.jaxpr.invars[len(plain.consts) :], own, strict=True)
    values = [jnp.copy(value) if var in donated and isinstance(value, jax.Array) else value for var, value in pairs]
    results = Executable(plain)(plain.consts, values)
    return [*results, *(ref[...] for ref in own if is_ref(ref))]


def _named_leaves(invocation: Invocation) -> Iterator[tuple[Any, str]]:
    """Each leaf of the arguments, and the expression that reaches it."""
    fn, *args = invocation.parts[: len(invocation.parts) - len(invocation.keywords)]
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):
        parameters = ()
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][: len(args)]
    names = ["self", *named, *(f"args[{index}]" for index in range(len(named), len(args))), *invocation.keywords]
    for name, part in reversed(list(zip(names, invocation.parts, strict=True))):
        for keys, leaf in jax.tree.leaves_with_path(part, is_stateful):
            prefix = name + jax.tree_util.keystr(keys)
            for suffix, array in invocation.objects.named_arrays(leaf):
                yield array, prefix + suffix


def _given_report(subject: str, onset: Onset) -> NanReport:
    where = f"the argument {onset.argument}" if onset.argument else "an argument"
    where = where if onset.kind == "argument" else "a constant that the function closes over or spells out"
    text = f"{subject} was already in {where}{_at_index(onset)}."
    return NanReport("forward", "", (), onset.kind, "", onset.argument, index=onset.index, _text=printable(text))


def _at_index(onset: Onset) -> str:
    return f", at index {list(onset.index)}" if onset.index else ""


def _along(entry: tuple[str, int]) -> str:
    axis, index = entry
    return str(index) if axis == UNNAMED_PMAP else f"{axis}={index}"


def _onset_report(subject: str, onset: Onset, descriptions: Descriptions, survey: Survey) -> NanReport:
    if not onset.position:
        return _given_report(subject, onset)
    position, step = onset.position, onset.step
    direction = descriptions.direction(position)
    path, source = survey.path_at(descriptions.eqn_context(position)), descriptions.source(position)
    operation, is_derivative = descriptions.operation(position)
    operation = operation.removesuffix("_invariant")  # `lax.psum` binds `psum_invariant` where types track variance.
    where = [f"{subject} began in {'a tangent' if direction == 'tangent' else f'the {direction} pass'}"]
    if path:
        where.append(f"in {path!r}")
    if step:
        where.append(f"at loop step {', '.join(map(str, step))}")
    if onset.shard:
        where.append(f"on shard {', '.join(map(_along, onset.shard.items()))}")
    maker = f"the derivative of {operation}" if is_derivative else operation
    how = [f"It is a constant in {maker}" if onset.kind == "constant" else f"It was made by {maker}"]
    if source:
        how.append(f"at {source}")
    text = f"{', '.join(where)}{_at_index(onset)}. {', '.join(how)}."
    return NanReport(
        direction, path, step, operation, source, index=onset.index, shard=onset.shard, _text=printable(text)
    )


def _is_hidden(nan: Onset, search: Search, descriptions: Descriptions) -> bool:
    """Whether the last that the forward pass did with a NaN was to discard it."""
    # A recomputation stops short of the `select`, so follow the NaN that the first computation made.
    label = next(
        label
        for label, onset in enumerate(search.onsets.found)
        if (onset.kind, onset.step, onset.shape) == (nan.kind, nan.step, nan.shape)
        and nan.elements[0] in onset.elements
        and descriptions.is_same_computation(onset.position, nan.position)
    )
    trail = search.trails.get(label, {})
    discards = [is_discarded for position, is_discarded in trail.items() if descriptions.is_primal(position)]
    return bool(discards) and discards[-1]


def _report(subject: str, nan: Onset, search: Search, survey: Survey) -> NanReport:
    descriptions = Descriptions(survey.jaxpr)
    infinity = None if nan.infinity is None else search.onsets.found[nan.infinity]
    report = _onset_report(subject, nan, descriptions, survey)
    cause = infinity and _onset_report("It came from an infinity that", infinity, descriptions, survey)
    lines = [str(report), str(cause)] if cause else [str(report)]
    may_be_hidden = nan.kind == "computed" and descriptions.differentiates and report.direction == "forward"
    if may_be_hidden and _is_hidden(nan, search, descriptions):
        lines.append(_WHERE_HINT)
    return dataclasses.replace(report, infinity=cause, _text="\n".join(lines))
