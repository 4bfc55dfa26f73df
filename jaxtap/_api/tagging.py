"""`tap`, which names a value. Without jaxtap it does nothing."""

from typing import ParamSpec, TypeVar

from jaxtap._frontends.values import mark_tag

P = ParamSpec("P")
R = TypeVar("R")


def tap(value: R, name: str) -> R:
    """Names a value as a site, under the enclosing modules and scopes.

    It adds nothing to a program that runs without jaxtap.

    Args:
        value: Any pytree.
        name: The last component of the site's path.

    Returns:
        `value`. Use the result in its place: the adjoint is that of the result, and edits apply to it. For those, an
        array must be bare or in tuples, since jaxtap copies no list, dict or other object.

    Raises:
        TypeError: If `name` is not a string, or is empty.

    Example:
        >>> import jaxtap
        >>> grad, taps = jaxtap.grad_with_taps(lambda x: jaxtap.tap(3 * x, "tripled") ** 2)(1.0)
        >>> float(taps.intermediates["tripled"]), float(taps.adjoints["tripled"])
        (3.0, 6.0)
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"jaxtap.tap(value, name) needs a name that is a non-empty string, and got {name!r}.")
    return mark_tag(value, name)
