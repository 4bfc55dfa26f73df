"""The tag by which a construct shows that it is around a stream, and not within one.

A stream gives its own branches and loops guards, and so knows which lanes of a `vmap` run a site. It cannot see those
around it. So its program begins with a tag that does nothing, and a construct that holds a tag is around a stream.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxtap._jax import compat, custom_calls
from jaxtap._jax.compat import AxisData, Jaxpr
from jaxtap._jaxpr.constructs import Construct, construct_of
from jaxtap._jaxpr.effect import tap_effect
from jaxtap._jaxpr.interpreter import Value
from jaxtap._paths import listed


class MaskedAxis(AxisData):
    """The axis of a `vmap`, within a construct that may discard the results of some lanes."""


def _tag_vmap(axis: AxisData, operands: Sequence[Value], dims: Sequence[int | None], *, paths: Sequence[str]) -> Any:
    if any(isinstance(each, MaskedAxis) for each in (axis, *custom_calls.axes_of_running_hijax_rules())):
        refuse(paths, "the stream is in a custom derivative rule within a batched cond or loop, where lanes may idle")
    if any(dim is not None for dim in dims):
        refuse_batched_condition(paths)
    return tag_p.bind(*operands, paths=paths), []


tag_p = Primitive("jaxtap_stream")
tag_p.multiple_results = True
tag_p.def_impl(lambda *_, paths: [])
tag_p.def_effectful_abstract_eval(lambda *_, paths: ([], {tap_effect}))
mlir.register_lowering(tag_p, lambda *_, paths: [])
batching.fancy_primitive_batchers[tag_p] = _tag_vmap


def streamed_paths(bodies: Iterable[Jaxpr]) -> tuple[str, ...]:
    """The sites of the streams that some jaxprs hold."""
    # In 0.10, a hijax primitive does not pass on the effects of its body.
    candidates = (body for body in bodies if tap_effect in body.effects or compat.opened(body).is_high)
    return tuple(dict.fromkeys(path for body in candidates for path in _paths_in(body)))


@compat.kept_with_jaxpr
def _paths_in(jaxpr: Jaxpr) -> list[str]:
    paths = []
    for eqn in jaxpr.eqns:
        if eqn.primitive is tag_p:
            paths += eqn.params["paths"]
        else:
            paths += streamed_paths(construct_of(eqn).bodies)
    return paths


def refuse(paths: Iterable[str], cause: str) -> NoReturn:
    raise ValueError(f"Cannot stream {listed(list(dict.fromkeys(paths)), 4)}: {cause}. Put jaxtap.stream outermost.")


def refuse_batched_condition(paths: Sequence[str]) -> NoReturn:
    refuse(paths, "a vmap batches the condition of a cond or loop around the stream, which cannot tell what lanes run")


def refuse_second_run(construct: Construct) -> None:
    """Called when a wrapper is about to run a construct twice: once for its derivative, and once for its sites."""
    if paths := streamed_paths(construct.bodies):
        refuse(paths, f"another jaxtap wrapper runs {construct.name!r} twice for a derivative, with the stream in it")


def checked_predicate(predicate: Value, bodies: Iterable[Jaxpr]) -> Value:
    """The predicate of a `while` loop. If the loop is around a stream, a `vmap` that batches the predicate raises."""
    if paths := streamed_paths(bodies):
        tag_p.bind(predicate, paths=paths)
    return predicate
