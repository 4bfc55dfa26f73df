"""Gives the arrays in a call's lists, dicts and other pytrees aliases of their own, without a copy of any container.

An alias takes the array's place in the container itself, and the array is put back as the call ends. So the call's
uses can be told from all others, even if it keeps the array or also reaches it in another way.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

from jaxtap._trees import flatten

Container = list[Any] | dict[Any, Any]


@contextlib.contextmanager
def lending(
    arguments: Iterable[Any], aliased: Callable[[Any], Any], is_opaque: Callable[[Any], bool]
) -> Iterator[None]:
    """Within it, each item of the containers among the arguments is `aliased(item)`. Static fields stay as they are."""
    arguments = list(arguments)
    containers = _containers_in(arguments, is_opaque)
    leaves = flatten(arguments, is_opaque)[0] if containers else []
    identities = set(map(id, leaves))

    def holds_leaves(item: Any) -> bool:
        return any(map(holds_leaves, item)) if isinstance(item, tuple) else id(item) in identities

    with contextlib.ExitStack() as undo:
        for container in containers:
            for key, item in _items(container):
                if holds_leaves(item) and (alias := aliased(item)) is not item:
                    _put(container, key, alias)
                    undo.callback(_give_back, container, key, alias, item)
        yield


def _give_back(container: Container, key: Any, alias: Any, item: Any) -> None:
    """The call may have moved the alias, as by `pop(0)`. A second place where it has put it is a use of its own."""
    places = [place for place, found in _items(container) if found is alias]
    if places:
        _put(container, key if key in places else places[0], item)


def _items(container: Container) -> list[tuple[Any, Any]]:
    return list(dict.items(container) if isinstance(container, dict) else enumerate(container))


def _put(container: Container, key: Any, item: Any) -> None:
    """It runs no code of a subclass."""
    if isinstance(container, dict):
        dict.__setitem__(container, key, item)
    else:
        container[key] = item


def _containers_in(values: Iterable[Any], is_opaque: Callable[[Any], bool]) -> list[Container]:
    """Each once. A dataclass or another pytree keeps its arrays in the dict of its attributes, or in one in a slot."""
    found: dict[int, Container] = {}
    waiting = list(values)
    for value in waiting:
        if id(value) in found or not jax.tree_util.is_tree_node(type(value)) or is_opaque(value):
            continue
        if isinstance(value, dict) or type(value) is list:
            found[id(value)] = value
            waiting += [item for _, item in _items(value)]
        elif isinstance(value, tuple):
            waiting += value
        else:
            names = ("__dict__", *getattr(type(value), "__slots__", ()))
            waiting += [held for name in names if isinstance(held := getattr(value, name, None), dict | list)]
    return list(found.values())
