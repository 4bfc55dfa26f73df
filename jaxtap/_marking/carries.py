"""Recovers the user's structure of a loop's carry from the result paths of its body.

A jaxpr's carry is flat, but JAX keeps a path for each leaf. For `fori_loop(0, 3, body, {"h": h})` those are
`result[0][0]`, the counter, and `result[0][1]['h']`. The user's carry is what lies below `result[0][1]`.
"""

import ast
import os
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn

from jaxtap._jax import compat, origins
from jaxtap._jaxpr.constructs import Kind, construct_of
from jaxtap._trees import Template, cut

Key = int | str


class _Layout(NamedTuple):
    """The keys under which the carry of a loop's wrapper has the user's, and the state of the modules in that."""

    key: Key
    state_key: Key | None


# By the function that calls a loop. Front ends add their libraries'.
_wrappers: dict[tuple[Kind, Callable[..., Any], tuple[str, ...]], _Layout] = {}
# A tuple's `None`s leave no path, so its indices may have gaps. This many more, and they are taken for a dict's keys.
_MOST_NONES = 3
_KEY = re.compile(r"""\[(?:<flat index (\d+)>|(\d+)|('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|([^\]]*))\]|\.(\w+)""")


def _keys(path: str) -> list[Key]:
    return [
        int(flat or index) if flat or index else ast.literal_eval(quoted) if quoted else other or attribute
        for flat, index, quoted, other, attribute in _KEY.findall(path)
    ]


def add_wrapper(kind: Kind, fn: Callable[..., Any], *inner: str, key: Key, state_key: Key | None = None) -> None:
    """Says that `fn`, or the function that `inner` names within it, keeps the user's carry under `key` of its own."""
    compat.code_of(fn, *inner)  # Fails now, if it is going to.
    _wrappers[kind, fn, inner] = _Layout(key, state_key)


add_wrapper(Kind.SCAN, jax.lax.fori_loop, key=1)
add_wrapper(Kind.WHILE, jax.lax.fori_loop, key=2)


def _layouts(loop: JaxprEqn, kind: Kind) -> list[_Layout]:
    """The way from the loop's carry to the user's."""
    layouts = {compat.code_of(fn, *inner): layout for (each, fn, inner), layout in _wrappers.items() if each is kind}
    # A wrapper counts only if it made the call itself; further out it merely runs the user's code.
    callers = origins.callers(loop)[: len(list(origins.jax_callers(loop))) + 1]
    return [layouts[code] for code in callers if code in layouts]


def keeps_state_apart(loop: JaxprEqn) -> bool:
    """Whether a scan's wrapper carries state of the user's, with nothing to show where in `user_carry` it belongs."""
    construct = construct_of(loop)
    state_keys = [layout.state_key for layout in _layouts(loop, construct.kind) if layout.state_key is not None]
    paths = compat.result_paths(construct.bodies[0])[: construct.carried]
    return any(_keys(path)[:2] == [0, key] for key in state_keys for path in paths)


def _nest(leaves: list[tuple[list[Key], int]], gaps: int) -> Any:
    if len(leaves) == 1 and not leaves[0][0]:
        return leaves[0][1]
    groups: dict[Any, list[tuple[list[Key], int]]] = {}
    for (first, *rest), index in leaves:
        groups.setdefault(first, []).append((rest, index))
    children = {key: _nest(group, gaps) for key, group in groups.items()}
    # Integer keys of a dict read like indices, but may leave more gaps than a tuple could have.
    if all(isinstance(key, int) and key < len(children) + gaps for key in children):
        return tuple(children.get(index) for index in range(max(children, default=-1) + 1))
    return children


def user_carry(loop: JaxprEqn, left_out: Collection[int]) -> tuple[list[int], Template]:
    """Which of the carried values are the user's, and the structure that they fill."""
    construct = construct_of(loop)
    wrapper, size = [layout.key for layout in _layouts(loop, construct.kind)], construct.carried
    paths = compat.result_paths(construct.bodies[0])[:size]
    if not paths or not all(path.startswith("result") for path in paths):  # A transformation has lost them.
        counters = int(wrapper[0]) if origins.is_within(jax.lax.fori_loop, loop) else 0
        return cut(tuple(index for index in range(counters, size) if index not in left_out), lambda _: True)
    if any(f"{os.sep}nnx{os.sep}" in code.co_filename for code in origins.callers(loop)):
        paths = [path.replace(".states[0]", "") for path in paths]  # How NNX wraps a module's state.
    prefix = [0, *wrapper] if construct.kind is Kind.SCAN else wrapper
    keyed = [(_keys(path), index) for index, path in enumerate(paths) if index not in left_out]
    own = [(keys[len(prefix) :], index) for keys, index in keyed if keys[: len(prefix)] == prefix]
    if not _are_distinct([keys for keys, _ in own]):
        return cut(tuple(index for _, index in own), lambda _: True)
    # JAX has made an operand of each leaf that the body passes on unchanged, so those leave gaps too.
    return cut(_nest(own, gaps=len(loop.invars) - size + len(left_out) + _MOST_NONES), lambda _: True)


def _are_distinct(paths: list[list[Key]]) -> bool:
    """Whether no path is the beginning of another. Keys that are plain strings print as nothing that can be read."""
    beginnings = {tuple(path[:end]) for path in paths for end in range(len(path))}
    whole = set(map(tuple, paths))
    return len(whole) == len(paths) and whole.isdisjoint(beginnings)
