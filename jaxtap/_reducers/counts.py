"""Counts and maxima, taken on the bits of the values.

Floats are ordered as their bits are. Comparing those is exact, whereas XLA reads subnormal floats as zero and its
maximum can lose a NaN. Each pass is one integer reduction with several operands: on the CPU, XLA vectorizes these and
fuses them with their inputs, whereas it writes out the whole input of an integer reduction with one operand.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from jaxtap._jax.layouts import row_major, row_major_under_vmap
from jaxtap._reducers.operands import Mask, blank, divisor, is_wide_integer, parts, spread, widen

_Operand = tuple[jax.Array, Callable[..., jax.Array]]

_LONGEST_BLOCK = 2**32 - 1  # What a uint32 can count.
_SHORT_BLOCK = 2**13
_FEW_BLOCKS = 4096
# With fewer the array is read more often. With more the CPU runs out of registers, and a GPU's code compiles slowly.
_EDGES_AT_ONCE = 6


def largest(x: jax.Array, mask: Mask) -> jax.Array:
    """The largest magnitude."""
    x = as_real(widen(blank(x, mask)))
    bits = _bits(blocks(x))
    # Read as signed, the largest bits are those of the most positive value; as unsigned, of the most negative one.
    high, low = reduce_blocks(x, (bits, lax.max), (_as_unsigned(bits), lax.max))
    return peak(x, lax.max(high, _without_sign(lax.bitcast_convert_type(low, bits.dtype))))


def extremes(x: jax.Array, mask: Mask) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The largest magnitude, and the fractions of elements that are zero and that are not finite."""
    real = as_real(widen(blank(x, mask)))
    magnitudes, sizes = magnitude_bits(blocks(real)), blocks(_sizes(x, mask))
    infinity = np.array(np.inf, real.dtype).view(sizes.dtype)
    bits, zeros, nonfinite = reduce_blocks(x, (magnitudes, lax.max), count(sizes == 0), count(sizes >= infinity))
    return peak(real, bits), fraction(zeros, x, mask), fraction(nonfinite, x, mask)


def outside(x: jax.Array, mask: Mask, low: float, high: float) -> tuple[jax.Array, jax.Array]:
    """The fractions of elements whose size is above zero but at most `low`, and above `high`."""
    under, over = reduce_blocks(x, *[count(blocks(test)) for test in are_outside(x, mask, low, high)])
    return fraction(under, x, mask), fraction(over, x, mask)


def are_outside(x: jax.Array, mask: Mask, low: float, high: float) -> tuple[jax.Array, jax.Array]:
    sizes, dtype = _sizes(x, mask), jnp.finfo(widen(x).dtype).dtype
    low_bits, high_bits, infinity = _round_down(np.array([low, high, np.inf]), dtype).view(sizes.dtype)
    return (sizes > 0) & (sizes <= low_bits), (sizes > high_bits) & (sizes <= infinity)


def bins(x: jax.Array, mask: Mask, edges: Sequence[float], *, along_any_axis: bool) -> jax.Array:
    """Counts the elements that reach each edge. A bin holds those that reach its left edge and not its right one.

    The edges form a table, with a row for each operand of the reduction. Its columns are the second axis, so that one
    short block meets them all while it is in the cache, and the array comes from memory once.
    """
    if x.ndim == 0 or (x.ndim > 1 and is_whole(x)):  # Short rows are slow, and no device would have to gather.
        x, mask = x.ravel(), None if mask is None else spread(mask, x).ravel()
    x = row_major(x) if x.ndim > 1 else row_major_under_vmap(x)
    pieces = _shortened(cuts(x, along_any_axis=along_any_axis), x)
    comparisons = _comparisons(blocks(x, pieces)[:, None], np.array(edges))

    def rows(thresholds: list[int], columns: int) -> int:
        return max(math.ceil(len(thresholds) / columns), 1)

    columns = next(n for n in itertools.count(1) if sum(rows(each, n) for _, _, each in comparisons) <= _EDGES_AT_ONCE)
    tests, used = [], []
    for values, reaches, thresholds in comparisons:
        # The table repeats edges to fill up, and those counts are dropped.
        table = np.resize(np.array(thresholds, values.dtype), (rows(thresholds, columns), columns))
        used += range(len(tests) * columns, len(tests) * columns + len(thresholds))
        tests += [reaches(values, row.reshape(1, -1, *[1] * (values.ndim - 2))) for row in table]
    if mask is not None:
        seen = blocks(spread(mask, x), pieces)[:, None]
        tests = [test & seen for test in tests]
    # Without the barrier, XLA would count a constant array while it compiles, which takes minutes.
    tests[0] ^= lax.optimization_barrier(np.False_)
    reached = jnp.concatenate(reduce_blocks(x, *map(count, tests)), axis=1)
    reached = jnp.moveaxis(reached, 1, 0)[np.array(used, int)]
    reached = jnp.pad(reached, [(0, len(edges) - len(used))] + [(0, 0)] * x.ndim)
    return (reached[:-1] - reached[1:]).astype(count_dtype(x)).sum(range(1, reached.ndim))


def _shortened(pieces: Sequence[int], x: jax.Array) -> list[int]:
    """The same cuts, with the first axis halved for as long as that is possible and the blocks do not get too short."""
    first, *others = pieces
    if isinstance(x.size, int):
        while x.shape[0] % (2 * first) == 0 and x.size >= 2 * first * math.prod(others) * _SHORT_BLOCK:
            first *= 2
    return [first, *others]


def _comparisons(x: jax.Array, edges: np.ndarray) -> list[tuple[jax.Array, Callable[..., jax.Array], list[int]]]:
    """For the lower edges and the upper: integers, the test that they reach an edge, and what to test them against.

    To reach the last edge is to pass it. Edges that nothing can reach are left out.
    """
    if is_wide_integer(x):
        limits, last = np.iinfo(x.dtype), float(edges[-1])
        least = [*np.ceil(edges[:-1]).tolist(), math.floor(last) + 1 if math.isfinite(last) else last]
        reachable = [int(max(each, limits.min)) for each in least if each <= limits.max]
        return [(x, operator.ge, reachable[: len(edges) // 2]), (x, operator.ge, reachable[len(edges) // 2 :])]
    x = as_real(widen(x))
    signed = _bits(x)
    unsigned, sign = _as_unsigned(signed), 1 << (8 * x.dtype.itemsize - 1)
    # Rounding to the nearest would put float32(0.7), which is less than 0.7, into the bin that starts at 0.7.
    rounded = np.append(-_round_down(-edges[:-1], x.dtype), _round_down(edges[-1:], x.dtype))
    magnitudes = np.abs(rounded).view(signed.dtype)
    *left, last = np.where(np.signbit(rounded), -magnitudes, magnitudes).tolist()
    least = [*left, last + 1]
    # Read as unsigned, the bits grow from 0 to infinity, and then from -0 to minus infinity. A NaN lies beyond one of
    # the infinities, so it reaches all edges or none, and is in no bin.
    return [
        (unsigned, operator.le, [sign - each for each in least if each <= 0]),
        (signed, operator.ge, [each for each in least if each > 0]),
    ]


def _round_down(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    with np.errstate(over="ignore", under="ignore"):
        nearest = values.astype(dtype)
        return np.where(nearest > values, np.nextafter(nearest, dtype.type(-np.inf)), nearest)


def count_dtype(x: jax.Array) -> np.dtype:
    """The default integer if it is sure to hold the number of elements, and else float32."""
    integer = jax.dtypes.canonicalize_dtype(np.int64)
    is_small = isinstance(x.size, int) and x.size <= np.iinfo(integer).max
    return integer if is_small or integer == np.int64 else np.dtype(np.float32)


def as_real(x: jax.Array) -> jax.Array:
    return jnp.abs(x) if jnp.iscomplexobj(x) else x


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(lax.stop_gradient(x), f"int{8 * x.dtype.itemsize}")


def _as_unsigned(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, f"u{bits.dtype}")


def _without_sign(bits: jax.Array) -> jax.Array:
    return bits & np.array(np.iinfo(bits.dtype).max, bits.dtype)


def magnitude_bits(x: jax.Array) -> jax.Array:
    return _without_sign(_bits(x))


def _sizes(x: jax.Array, mask: Mask) -> jax.Array:
    """The bits of each magnitude, or of the larger part of a complex number. A hidden element has -1."""
    sizes = functools.reduce(lax.max, [magnitude_bits(part) for part in parts(widen(x))])
    return sizes if mask is None else jnp.where(spread(mask, x), sizes, -1)


@jax.custom_jvp
def peak(x: jax.Array, bits: jax.Array) -> jax.Array:
    """The largest magnitude in `x`, given bits of magnitudes among which it is."""
    return lax.bitcast_convert_type(bits.max(initial=0), x.dtype)


@peak.defjvp
def _peak_jvp(primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
    x, size = primals[0], peak(*primals)
    ties = (jnp.abs(x) == size).astype(x.dtype)
    return size, (tangents[0] * jnp.sign(x) * ties).sum() / jnp.maximum(ties.sum(), 1)


def count(test: jax.Array) -> _Operand:
    return test.astype(jnp.uint32), lax.add


def fraction(counts: jax.Array, x: jax.Array, mask: Mask) -> jax.Array:
    total = divisor(x, mask)
    return counts.astype(total.dtype).sum() / total


def blocks(x: jax.Array, pieces: Sequence[int] | None = None) -> jax.Array:
    """Splits each axis in two: which block, and where in it. A block lies on one device, and a uint32 can count it.

    A reduction with several operands cannot become an all-reduce, so XLA would gather its results if it crossed
    devices. It runs within the blocks instead, and ordinary reductions combine those. `pieces` stands in for `cuts(x)`.
    """
    shape = [n for size, cut in zip(x.shape, pieces or cuts(x), strict=True) for n in (cut, size // cut)]
    sharding = jax.typeof(x).sharding
    if not sharding.mesh.explicit_axes:
        return x.reshape(shape)
    spec = PartitionSpec(*[entry for axes in sharding.spec for entry in (axes, None)])
    return lax.reshape(x, shape, out_sharding=sharding.update(spec=spec))


def is_whole(x: jax.Array) -> bool:
    """Whether the array is one block, and so certain to be on one device."""
    return all(cut == 1 for cut in cuts(x)) and not jax.typeof(x).sharding.mesh.explicit_axes


def cuts(x: jax.Array, *, along_any_axis: bool = True) -> list[int]:
    """Into how many blocks each axis is cut.

    A GPU is fast only on blocks that are in one piece in its memory. Without `along_any_axis` they are, and if
    automatic sharding splits another axis than the first, XLA gathers the blocks' results.
    """
    sharding = jax.typeof(x).sharding
    mesh = sharding.mesh
    pieces, lengths = [], []
    for size, axes in zip(x.shape, sharding.spec, strict=True):
        names = () if axes is None else axes if isinstance(axes, tuple) else (axes,)
        # A symbolic size, as in jax.export, could be anything, so each of its indices is a block.
        pieces.append(math.prod(mesh.shape[name] for name in names) if isinstance(size, int) else size)
        lengths.append(size // pieces[-1] if isinstance(size, int) else 1)

    # Which axis automatic sharding splits is not known yet, so allow for any, while that makes few blocks.
    devices = jax.device_count() if mesh.empty else math.prod(mesh.shape[name] for name in mesh.auto_axes)
    so_far = 1
    for axis, length in enumerate(lengths):
        cut = math.gcd(length, devices)
        if axis == 0 or (along_any_axis and so_far * cut <= _FEW_BLOCKS):
            so_far, pieces[axis], lengths[axis] = so_far * cut, pieces[axis] * cut, length // cut

    for axis, length in enumerate(lengths):
        if (needed := math.ceil(math.prod(lengths) / _LONGEST_BLOCK)) > 1:
            small = [n for n in range(1, math.isqrt(length) + 1) if length % n == 0]
            cut = min((n for n in small + [length // n for n in small] if n >= needed), default=length)
            pieces[axis], lengths[axis] = pieces[axis] * cut, length // cut
    return pieces


def reduce_blocks(x: jax.Array, *pairs: _Operand) -> Sequence[jax.Array]:
    """Reduces within the blocks of `x`."""
    rank = pairs[0][0].ndim
    return reduce_together(pairs, range(rank - 2 * x.ndim + 1, rank, 2))


def reduce_together(pairs: Sequence[_Operand], axes: Sequence[int]) -> Sequence[jax.Array]:
    """Reduces each operand with its operation, from zero and in one pass."""
    operands, operations = zip(*pairs, strict=True)

    def combine(left: Sequence[jax.Array], right: Sequence[jax.Array]) -> tuple[jax.Array, ...]:
        return tuple(operation(a, b) for operation, a, b in zip(operations, left, right, strict=True))

    return lax.reduce(operands, tuple(np.zeros((), operand.dtype) for operand in operands), combine, axes)
