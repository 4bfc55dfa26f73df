"""Finds the first site at which two sets of values differ."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from jaxtap._paths import listed, unnumbered
from jaxtap._taps.text import aligned, printable


@dataclasses.dataclass(frozen=True)
class _Row:
    path: str = ""
    name: str | None = None
    problem: str = ""
    errors: tuple[float, float] | None = None  # The largest difference, and the norm of all over the reference's norm.


class Comparison:
    """The result of `compare`. It prints as a table, and is true if there is no mismatch.

    Attributes:
        first_mismatch: The first path whose value differs from its partner's. If all pairs agree, the first path or
            reference name without a partner. If there is none, `None`.
    """

    def __init__(self, rows: Iterable[_Row]) -> None:
        self._rows = tuple(rows)
        failed = sorted((row for row in self._rows if row.problem), key=lambda row: not row.path or row.name is None)
        self.first_mismatch: str | None = (failed[0].path or failed[0].name) if failed else None

    def __bool__(self) -> bool:
        return self.first_mismatch is None

    def __repr__(self) -> str:
        table = [("path", "reference", "max error", "relative", "")]
        for row in self._rows:
            largest, relative = (f"{error:.1e}" for error in row.errors) if row.errors else ("", "")
            table.append((row.path, row.name or "", largest, relative, f"! {row.problem}" if row.problem else "ok"))
        verdict = "All values agree." if self else f"First mismatch: {self.first_mismatch}"
        return "\n".join([*aligned(table, right=(2, 3)), printable(verdict)])


def compare(
    found: Mapping[str, Any],
    reference: Mapping[str, Any],
    *,
    rtol: float = 1e-4,
    atol: float = 1e-5,
    rename: Mapping[str, str] | Callable[[str], str] | None = None,
) -> Comparison:
    """Compares captured values with those of another run or another framework, site by site.

    A reference name, with dots read as slashes, is paired with the path that it spells below the outermost module, or
    else with the one path that ends in it. Floats agree if `|found - reference| <= atol + rtol * |reference|`
    everywhere, and integers if they are equal. A NaN, a different shape and a missing partner are mismatches.

    Args:
        found: Paths to values in forward order, such as `taps.intermediates`.
        reference: Names to JAX, NumPy or PyTorch arrays, or to containers of them. `None` leaves are ignored.
        rtol: The relative tolerance.
        atol: The absolute tolerance. Lower it for small values, such as adjoints.
        rename: Gives the path, or the end of one, for a reference name. A mapping need not list every name.

    Returns:
        A comparison that prints as a table. Its `first_mismatch` is a path, or `None` if everything agrees.

    Raises:
        TypeError: If an argument is not a mapping from strings to concrete arrays.
        ValueError: If both mappings are empty, a tolerance is negative, or `rename` lists an unknown name.

    Example:
        >>> found = {"Net/blocks/0": jnp.ones(2), "Net/blocks/1": jnp.ones(2)}
        >>> jaxtap.compare(found, {"blocks.0": np.ones(2), "blocks.1": np.zeros(2)}).first_mismatch
        'Net/blocks/1'
    """
    for argument, given in (("found", found), ("reference", reference)):
        if not isinstance(given, Mapping) or not all(isinstance(key, str) for key in given):
            raise TypeError(f"`{argument}` must map names to values, as taps.intermediates does; got {type(given)}.")
    if not found and not reference:
        raise ValueError("There is nothing to compare: both mappings are empty. Check `where` and `capture`.")
    if not (rtol >= 0 and atol >= 0):
        raise ValueError(f"Tolerances cannot be negative or NaN: got rtol={rtol} and atol={atol}.")
    partners, strays = _pair(found, _renamed(reference, rename))
    rows = []
    for path, value in found.items():
        if path not in partners:
            rows.append(_Row(path, problem="not in the reference"))
        for name in partners.get(path, ()):
            rows.append(_Row(path, name, *_judge(_arrays(value, path), _arrays(reference[name], name), rtol, atol)))
    return Comparison(rows + strays)


def _renamed(names: Iterable[str], rename: Mapping[str, str] | Callable[[str], str] | None) -> dict[str, str]:
    renamed = {name: rename(name) if callable(rename) else name for name in names}
    if isinstance(rename, Mapping):
        if unknown := [name for name in rename if name not in renamed]:
            raise ValueError(f"`rename` maps reference names to paths, and the reference has no {listed(unknown)}.")
        renamed.update(rename)
    elif not (rename is None or callable(rename)):
        raise TypeError(f"`rename` must be a mapping or a function from reference names to paths, not {rename!r}.")
    for name, path in renamed.items():
        if not isinstance(path, str):
            raise TypeError(f"`rename` must give a string for each name, but gave {path!r} for {name!r}.")
    return renamed


def _pair(paths: Iterable[str], wanted: Mapping[str, str]) -> tuple[dict[str, list[str]], list[_Row]]:
    """The reference names for each path, and rows for the names that have no single path."""

    def components(name: str) -> tuple[str, ...]:
        return tuple(part for part in name.replace(".", "/").split("/") if part)

    # A whole path is the best match, then one without its outermost module, then any other end.
    ends: dict[tuple[str, ...], dict[int, list[str]]] = {}
    for path in paths:
        parts = components(path)
        for start in range(len(parts) + (len(parts) == 1)):  # PyTorch's name for the outermost module is empty.
            for end in {parts[start:], tuple(map(unnumbered, parts[start:]))}:
                ends.setdefault(end, {}).setdefault(min(start, 2), []).append(path)
    partners: dict[str, list[str]] = {}
    strays = []
    for name, target in wanted.items():
        matches = ends.get(components(target), {0: []})
        best = matches[min(matches)]
        if len(best) == 1:
            partners.setdefault(best[0], []).append(name)
        else:
            problem = f"could be {listed(best, 2)}" if best else "no such path"
            strays.append(_Row(name=name, problem=f"{problem}; use `rename`"))
    return partners, strays


def _arrays(value: Any, name: str, keys: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], np.ndarray]:
    """The NumPy leaves of a value, by position. Every kind of mapping is read as a dict."""
    arrays = {}
    for path, leaf in jax.tree.leaves_with_path(dict(value) if isinstance(value, Mapping) else value):
        if isinstance(leaf, Mapping):
            arrays |= _arrays(leaf, name, keys + path)
        else:
            arrays[keys + path] = _to_numpy(leaf, name)
    return arrays


def _to_numpy(leaf: Any, name: str) -> np.ndarray:
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError(f"{name!r} is traced. Return the taps from the jitted function, and compare outside it.")
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    elif hasattr(leaf, "detach"):  # PyTorch, which cannot hand bfloat16 to NumPy.
        tensor = leaf.detach().cpu()  # pyright: ignore[reportAttributeAccessIssue]
        leaf = (tensor.double() if tensor.is_floating_point() else tensor).numpy()
    array = np.asarray(leaf)
    if jnp.issubdtype(array.dtype, jnp.inexact):
        return array.astype(np.complex128 if np.iscomplexobj(array) else np.float64)
    if not (jnp.issubdtype(array.dtype, jnp.integer) or array.dtype == bool):
        raise TypeError(f"{name!r} holds a {type(leaf).__name__}. Keep only its arrays of numbers.")
    return array


def _judge(
    found: dict[Any, np.ndarray], reference: dict[Any, np.ndarray], rtol: float, atol: float
) -> tuple[str, tuple[float, float] | None]:
    """What is wrong with a pair of values, if anything, and their errors."""
    if len(found) != len(reference):
        return f"number of arrays: {len(found)} against {len(reference)}", None
    # Containers differ between frameworks, so leaves pair by key only if both sides have the same keys.
    partners = [reference[keys] for keys in found] if found.keys() == reference.keys() else reference.values()
    agree, largest, error, norm = True, 0.0, 0.0, 0.0
    for a, b in zip(found.values(), partners, strict=True):
        if a.shape != b.shape:
            return f"shape {a.shape} against {b.shape}", None
        exact = a.dtype.kind not in "fc" and b.dtype.kind not in "fc"
        same = a == b
        a, b = (x if x.dtype.kind in "fc" else x.astype(np.float64) for x in (a, b))
        if sides := [side for side, x in (("found", a), ("reference", b)) if np.isnan(x).any()]:
            return f"NaN in {' and '.join(sides)}", None
        with np.errstate(invalid="ignore", over="ignore"):
            difference, size = np.where(same, 0, np.abs(a - b)), np.where(np.isfinite(b), np.abs(b), 0)
            agree &= bool(np.all(same if exact else difference <= atol + rtol * size))
            largest = max(largest, float(difference.max(initial=0)))
            error, norm = error + float(np.sum(difference**2)), norm + float(np.sum(size**2))
    relative = (error / norm) ** 0.5 if norm else (np.inf if error else 0.0)
    return "" if agree else "differs", (largest, relative)
