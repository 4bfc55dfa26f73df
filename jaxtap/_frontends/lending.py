"""Gives the arrays in a call's lists and dicts aliases of their own, without a copy of any container.

An alias takes the array's place in the container itself, and the array is put back as the call ends. So the call's
uses can be told from all others, even if it keeps the array or also reaches it in another way.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

Container = list[Any] | dict[Any, Any]


@contextlib.contextmanager
def lending(arguments: Iterable[Any], aliased: Callable[[Any], Any]) -> Iterator[None]:
    """Within it, each item of the lists and dicts among the arguments is `aliased(item)`."""
    with contextlib.ExitStack() as undo:
        for container in _containers_in(arguments):
            for key, item in _items(container):
                if (alias := aliased(item)) is not item:
                    container[key] = alias
                    undo.callback(_give_back, container, key, alias, item)
        yield


def _give_back(container: Container, key: Any, alias: Any, item: Any) -> None:
    """The call may have moved the alias, as by `pop(0)`. A second place where it has put it is a use of its own."""
    places = [place for place, found in _items(container) if found is alias]
    if places:
        container[key if key in places else places[0]] = item


def _items(container: Container) -> list[tuple[Any, Any]]:
    return list(container.items() if isinstance(container, dict) else enumerate(container))


def _containers_in(values: Iterable[Any]) -> list[Container]:
    """Each once. A subclass is left alone, since writing to it may run its own code."""
    found: dict[int, Container] = {}
    waiting = list(values)
    for value in waiting:
        if type(value) in (list, dict) and id(value) not in found:
            found[id(value)] = value
            waiting += value.values() if isinstance(value, dict) else value
        elif isinstance(value, tuple):
            waiting += value
    return list(found.values())
