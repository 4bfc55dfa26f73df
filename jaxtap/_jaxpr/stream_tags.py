"""The tag by which a construct shows that it is around a stream, and not within one.

A stream gives its own branches and loops guards, and so knows which lanes of a `vmap` run a site. It cannot see those
around it. So its program begins with a tag that does nothing, and a construct that holds a tag is around a stream.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxtap._jax import compat
from jaxtap._jax.compat import Jaxpr
from jaxtap._jaxpr.constructs import Construct, construct_of
from jaxtap._jaxpr.effect import tap_effect
from jaxtap._jaxpr.interpreter import Value
from jaxtap._paths import listed

_tag_p = Primitive("jaxtap_stream")
_tag_p.multiple_results = True
_tag_p.def_impl(lambda *, paths: [])
_tag_p.def_effectful_abstract_eval(lambda *, paths: ([], {tap_effect}))
mlir.register_lowering(_tag_p, lambda _, *, paths: [])


def tag_stream(paths: Iterable[str]) -> None:
    _tag_p.bind(paths=tuple(dict.fromkeys(paths)))


def streamed_paths(bodies: Iterable[Jaxpr]) -> tuple[str, ...]:
    """The sites of the streams that some jaxprs hold."""
    # In 0.10, a hijax primitive does not pass on the effects of its body.
    candidates = (body for body in bodies if tap_effect in body.effects or compat.opened(body).is_high)
    return tuple(dict.fromkeys(path for body in candidates for path in _paths_in(body)))


@compat.kept_with_jaxpr
def _paths_in(jaxpr: Jaxpr) -> list[str]:
    paths = []
    for eqn in jaxpr.eqns:
        if eqn.primitive is _tag_p:
            paths += eqn.params["paths"]
        else:
            paths += streamed_paths(construct_of(eqn).bodies)
    return paths


def refuse(paths: Iterable[str], cause: str) -> NoReturn:
    raise ValueError(f"Cannot stream {listed(list(dict.fromkeys(paths)), 4)}: {cause}. Put jaxtap.stream outermost.")


def refuse_batched_condition(construct: str, paths: Sequence[str]) -> NoReturn:
    refuse(paths, f"a vmap batches the condition of a {construct} around the stream, which cannot tell what lanes run")


def refuse_second_run(construct: Construct) -> None:
    """Called when a wrapper is about to run a construct twice: once for its derivative, and once for its sites."""
    if paths := streamed_paths(construct.bodies):
        refuse(paths, f"another jaxtap wrapper runs {construct.name!r} twice for a derivative, with the stream in it")


def _unbatched_vmap(
    axis: object, operands: Sequence[Value], dims: Sequence[int | None], *, paths: Sequence[str]
) -> Any:
    if dims[0] is not None:
        refuse_batched_condition("while_loop", paths)
    return _unbatched_p.bind(*operands, paths=paths), None


_unbatched_p = Primitive("jaxtap_unbatched")
_unbatched_p.def_impl(lambda predicate, *, paths: predicate)
_unbatched_p.def_abstract_eval(lambda aval, *, paths: aval)
mlir.register_lowering(_unbatched_p, lambda _, predicate, *, paths: [predicate])
batching.fancy_primitive_batchers[_unbatched_p] = _unbatched_vmap
ad.defjvp(_unbatched_p, None)


def checked_predicate(predicate: Value, bodies: Iterable[Jaxpr]) -> Value:
    """The predicate of a `while` loop. If the loop is around a stream, a `vmap` that batches the result raises."""
    paths = streamed_paths(bodies)
    return _unbatched_p.bind(predicate, paths=paths) if paths else predicate
