"""`tap`, which names a value. Without jaxtap it does nothing."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from jaxtap._api.wrapping import wraps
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
        `value`. Use the result in its place: the adjoint is that of the result, and edits apply to it.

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


def instrument(fn: Callable[P, R]) -> Callable[P, R]:
    """Returns a function that calls `fn`. No program needs it: it stays for those that call it.

    Args:
        fn: Any function.

    Returns:
        A function with the same arguments and result.

    Example:
        >>> import jaxtap
        >>> jaxtap.instrument(abs)(-1)
        1
    """
    return wraps(fn, "instrument")(lambda *args, **kwargs: fn(*args, **kwargs))
