"""Sets masks and outliers apart from the rest of a row, since their size would excuse any error in it."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

_GAP = 3  # The least ratio of a large element to the largest of the rest,
_CONTRAST = 10  # and to the RMS of the rest.
# The most that the elements of a mask differ by. It may be added to the logits, and negative ones also to each other.
_POSITIVE_SPREAD, _NEGATIVE_SPREAD = 1.5, 3.5
_SURE_NEGATIVE_MASK, _SURE_POSITIVE_MASK = 1e3, 1e5  # These are masks even if they are not alike.
_HUGE = 1e3  # Elements of this size, and so many times the rest, are a group however many they are.
_LEAST_MASK = 30  # A logit this far below zero has no weight in a softmax.
_RARELY = 1e5  # Of numbers from one distribution, k are all g times less than the others about once in g**k draws.


def groups(values: np.ndarray, *, allows_chance: bool) -> Iterator[np.ndarray]:
    """Splits the elements along the last axis by size. Each group is a boolean array, and the largest come first.

    The elements above a gap are a group if they are a minority, huge or like a mask. Otherwise what lies below the gap
    is the thin tail of a distribution, or rounding noise where the exact answer is zero. Zeros are set apart from a
    single element, from a mask and from a huge minority, but not from the usual results of a ReLU.

    With `allows_chance`, a few small elements are no group if chance could have made them so small. One pair of normal
    numbers in eight differs tenfold.
    """
    rest = np.ones(values.shape, bool)
    if values.shape[-1] < 2:
        yield rest
        return
    values = np.where(np.isfinite(values), values, 0)
    sizes = np.abs(values)
    ordered = np.sort(sizes, -1)[..., ::-1]
    # A cut lies between two neighbours in that order.
    above, below, count_above = ordered[..., :-1], ordered[..., 1:], np.arange(1, values.shape[-1])
    count_below = np.count_nonzero(sizes, -1, keepdims=True) - count_above
    norm_below = np.hypot.accumulate(below[..., ::-1], -1)[..., ::-1]
    rms_below = norm_below / np.sqrt(np.maximum(count_below, 1))
    is_gap = (above > _GAP * below) & (above >= _CONTRAST * rms_below)
    is_huge = (above >= _HUGE * np.maximum(below, 1)) & ((below > 0) | (2 * count_above < values.shape[-1]))
    if allows_chance:
        is_unlikely = above >= rms_below * _RARELY ** (1 / np.maximum(count_below, 1))
        may_be_mask = (above >= _LEAST_MASK) & (np.real(values).max(-1, keepdims=True) < above)
        is_gap &= is_unlikely | is_huge | may_be_mask
    while is_gap.any():
        taken = np.count_nonzero(~rest, -1, keepdims=True)
        is_minority = (count_above - taken < count_below) | (count_above == 1)
        is_mask = _is_mask(np.where(rest, np.copysign(sizes, np.real(values)), 0), above, below)
        is_cut = is_gap & (count_above > taken) & (is_minority | is_mask | is_huge)
        if not is_cut.any():
            break
        first = np.take_along_axis(above, is_cut.argmax(-1, keepdims=True), -1)
        group = rest & (sizes >= first) & is_cut.any(-1, keepdims=True)
        yield group
        rest = rest & ~group
    yield rest


def _is_mask(values: np.ndarray, above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """For each cut, whether the values above it have one sign, and are alike or huge."""
    positive, negative = values.max(-1, keepdims=True), -values.min(-1, keepdims=True)
    has_one_sign = np.minimum(positive, negative) < above
    spread = np.where(negative > positive, _NEGATIVE_SPREAD, _POSITIVE_SPREAD)
    is_alike = (np.maximum(positive, negative) <= spread * above) & (below > 0)
    is_sure = above >= np.where(negative > positive, _SURE_NEGATIVE_MASK, _SURE_POSITIVE_MASK)
    return has_one_sign & (is_alike | is_sure)
