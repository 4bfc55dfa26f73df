"""Recovers the user's structure of a loop's carry from the result paths of its body."""

import ast
import os
import re
from typing import Any

from jax.extend.core import JaxprEqn

from jaxtap._interpreter import compat
from jaxtap._sites.trees import Template, cut

Key = int | str

# The file and function that call a loop primitive, and where each keeps the user's carry in its own.
_WRAPPERS: dict[str, dict[tuple[str, str], Key]] = {
    "scan": {
        ("lax/control_flow/loops.py", "fori_loop"): 1,
        ("flax/core/axes_scan.py", "scan_fn"): 1,
        ("flax/core/axes_scan.py", "simple_scan_fn"): 1,
        ("flax/nnx/transforms/iteration.py", "scan_wrapper"): 0,
        ("flax/nnx/transforms/iteration.py", "simple_scan_wrapper"): 0,
        ("haiku/_src/stateful.py", "scan"): 0,
        ("haiku/_src/stateful.py", "fori_loop"): 1,
    },
    "while": {
        ("lax/control_flow/loops.py", "fori_loop"): 2,
        ("flax/core/lift.py", "inner"): 2,
        ("haiku/_src/stateful.py", "while_loop"): 0,
        ("haiku/_src/stateful.py", "fori_loop"): 1,
    },
}
_LIKELY_NONES = 3
_KEY = re.compile(r"""\[(?:<flat index (\d+)>|(\d+)|('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|([^\]]*))\]|\.(\w+)""")


def _keys(path: str) -> list[Key]:
    return [
        int(flat or index) if flat or index else ast.literal_eval(quoted) if quoted else other or attribute
        for flat, index, quoted, other, attribute in _KEY.findall(path)
    ]


def _wrapper_keys(loop: JaxprEqn) -> list[Key]:
    """The way from the loop's carry to the user's."""
    keys, jax_frames = [], len(list(compat.jax_callers(loop)))
    callers = compat.callers(loop)
    # A wrapper counts only if it made the call itself; further out it merely runs the user's code.
    for code in callers[: jax_frames + 1]:
        filename = code.co_filename.replace(os.sep, "/")
        for (end, function), key in _WRAPPERS[loop.primitive.name].items():
            if code.co_name == function and filename.endswith(end):
                keys.append(key)
    return keys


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


def user_carry(loop: JaxprEqn, size: int) -> tuple[list[int], Template]:
    """Which of the `size` carried values are the user's, and the structure that they fill."""
    wrapper = _wrapper_keys(loop)
    paths = compat.opened(compat.bodies(loop)[0]).debug_info.result_paths
    if not paths or not all(path.startswith("result") for path in paths[:size]):
        counters = wrapper[0] if any(code.co_name == "fori_loop" for code in compat.jax_callers(loop)) else 0
        tree = tuple(range(int(counters), size))
    else:
        prefix = [0, *wrapper] if loop.primitive.name == "scan" else wrapper
        if any(f"{os.sep}nnx{os.sep}" in code.co_filename for code in compat.callers(loop)):
            paths = [path.replace(".states[0]", "") for path in paths]  # How NNX wraps a module's state.
        keyed = [(_keys(path), index) for index, path in enumerate(paths[:size])]
        own = [(keys[len(prefix) :], index) for keys, index in keyed if keys[: len(prefix)] == prefix]
        tree = _nest(own, gaps=len(loop.invars) - size + _LIKELY_NONES)  # Each constant leaf has become an operand.
    return cut(tree, lambda _: True)
