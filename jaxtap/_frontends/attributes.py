"""For libraries whose modules are plain objects: NNX and Equinox.

They offer no hook and know no names. So their methods are wrapped while any thread traces, and a module is named
by the attributes that lead to it.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import jax

from jaxtap._checked_containers import key_name
from jaxtap._frontends.observe import FrontEnd, joined_keys, observe
from jaxtap._frontends.values import is_stateful
from jaxtap._frontends.whole_models import giving_weights, property_giving_weights
from jaxtap._jax import compat
from jaxtap._jax.replacing import Replacements, Shared
from jaxtap._marking.labels import Address, Call
from jaxtap._marking.session import Method, Methods, Session, sessions
from jaxtap._trees import flatten, is_number

_OPERATOR = re.compile(r"__(getitem|neg|r?(add|sub|mul|matmul|truediv|pow))__")


def _is_users_operator(name: str, attribute: Any) -> bool:
    """The libraries' own, such as the `__getitem__` of a `Sequential`, only pick submodules."""
    is_operator = inspect.isfunction(attribute) and _OPERATOR.fullmatch(name) is not None
    return is_operator and not attribute.__module__.startswith(("flax.", "equinox."))


def _is_method(name: str, attribute: Any) -> bool:
    if name.startswith("__") and name != "__call__":
        return False
    if isinstance(attribute, functools.partialmethod | functools.singledispatchmethod):
        return True
    return callable(attribute) and hasattr(type(attribute), "__get__") and not isinstance(attribute, staticmethod)


def nested(leaves: Iterable[tuple[tuple[Any, ...], Any]]) -> dict[Any, Any]:
    """Dicts within dicts, from leaves with their keys."""
    root: dict[Any, Any] = {}
    for (*owners, name), leaf in leaves:
        level = root
        for owner in owners:
            level = level.setdefault(owner, {})
        level[name] = leaf
    return root


def subclasses(base: type) -> Iterator[type]:
    """Those at any depth, each once."""
    classes, seen = list(base.__subclasses__()), set()
    for cls in classes:
        if cls not in seen:
            seen.add(cls)
            classes.extend(cls.__subclasses__())
            yield cls


def own_attributes(cls: type, base: type) -> Iterator[tuple[type, str, Any]]:
    """Those that a subclass of `base` defines or mixes in, each with the class that defines it and its name."""
    taken: set[str] = set(getattr(cls, "__annotations__", ()))  # A field's default may be a function.
    for owner in cls.__mro__:
        # Other module classes are wrapped in their own right, but mixins only where they are mixed in.
        is_mixin = not issubclass(owner, base) and owner not in base.__mro__
        if owner is cls or (is_mixin and owner.__module__ not in ("collections.abc", "typing", "abc")):
            for name, attribute in list(vars(owner).items()):
                if name not in taken:
                    yield owner, name, attribute
        taken.update(vars(owner))


@dataclasses.dataclass
class _Addresses:
    """Of the modules that a session has met, by the tokens of `identities`."""

    roots: dict[Any, Address] = dataclasses.field(default_factory=dict)  # The outermost ones, and all below them.
    arguments: dict[Any, Address] = dataclasses.field(default_factory=dict)  # Those that the wrapper was given.
    submodules: dict[Call, dict[Any, Address]] = dataclasses.field(default_factory=dict)  # Below each running call.


class AttributeFrontEnd(FrontEnd):
    def __init__(self) -> None:
        self._wrapped = Shared(self._wrapping)

    def is_model_class(self, cls: type) -> bool:
        """Whether calls of a subclass of `base` are sites."""
        raise NotImplementedError

    def identities(self, module: Any) -> tuple[Any, Any]:
        """A token for this object, and one that it shares with the copies that transformations make of it."""
        raise NotImplementedError

    def attributes(self, module: Any) -> Iterable[tuple[str, Any]]:
        """Those that may hold submodules, in order."""
        raise NotImplementedError

    def track_copies(self, replacements: Replacements) -> None:
        """Hooks into the library, so that `identities` knows copies."""
        raise NotImplementedError

    def intercepting(self) -> contextlib.AbstractContextManager[None]:
        return self._wrapped

    def owns_methods(self, value: object) -> bool:
        return isinstance(value, self.base) and self.is_model_class(type(value))

    def is_node(self, value: object) -> bool:
        return self.owns_methods(value)

    def classes(self) -> Iterator[type]:
        return subclasses(self.base)

    @contextlib.contextmanager
    def _wrapping(self) -> Iterator[None]:
        with Replacements() as replacements:
            original = vars(self.base).get("__init_subclass__")

            def wrap_new_class(cls: type, **kwargs: Any) -> None:
                parent: Any = super(self.base, cls)
                (original.__get__(None, cls) if original else parent.__init_subclass__)(**kwargs)
                self._wrap_class(cls, replacements)

            for cls in self.classes():
                self._wrap_class(cls, replacements)
            replacements.replace(self.base, "__init_subclass__", classmethod(wrap_new_class))
            self.track_copies(replacements)
            yield

    def _wrap_class(self, cls: type, replacements: Replacements) -> None:
        for _, name, attribute in self._attributes_of(cls):
            if _is_method(name, attribute):
                replacements.replace(cls, name, self._wrap_method(name, attribute))
            elif _is_users_operator(name, attribute):
                replacements.replace(cls, name, giving_weights(self, name, attribute))
            elif wrapped := property_giving_weights(self, name, attribute):
                replacements.replace(cls, name, wrapped)

    def _attributes_of(self, cls: type) -> Iterable[tuple[type, str, Any]]:
        return own_attributes(cls, self.base) if self.is_model_class(cls) else ()

    def add_methods(self, methods: Methods) -> None:
        methods.wrapper = _WRAPPER
        for cls in self.classes():
            for owner, name, method in self._attributes_of(cls):
                if not _is_method(name, method):
                    continue
                if getattr(method, "__code__", None) is _WRAPPER:  # An enclosing wrapper is still tracing.
                    method = method.__wrapped__
                function = inspect.unwrap(method)
                # A function from elsewhere that a class only lends its name to may also be called as it is.
                if inspect.isfunction(function) and function.__qualname__.endswith(f"{owner.__name__}.{name}"):
                    code = function.__code__
                    methods.by_code[id(code)] = Method(owner, name, code, is_decorated=function is not method)

    def _wrap_method(self, name: str, method: Any) -> Callable[..., Any]:
        @functools.wraps(method, updated=())
        def wrapper(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not isinstance(module, self.base):
                return method(module, *args, **kwargs)
            bound = method.__get__(module, type(module))
            if not sessions():
                return bound(*args, **kwargs)
            self._adopt_caller(sys._getframe(1))
            return observe(self, module, name, bound, bound, args, kwargs)

        for attribute in dir(method) if not inspect.isfunction(method) or vars(method) else ():
            if not attribute.startswith("__"):  # Such as the `cache_clear` of `functools.cache`.
                setattr(wrapper, attribute, getattr(method, attribute, None))
        if any(map(is_number, jax.tree.leaves(method))):  # Equinox would take it for a closure over weights, and warn.
            wrapper.__dict__["__wrapped__"] = inspect.unwrap(method)
        wrapper.__dict__["__isabstractmethod__"] = getattr(method, "__isabstractmethod__", False)
        return wrapper

    def _adopt_caller(self, frame: FrameType) -> None:
        """A method that was bound before tracing began runs unwrapped. Its module's submodules keep their paths."""
        code = frame.f_code
        owner = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        method = getattr(type(owner), code.co_name, None) if self.owns_methods(owner) else None
        if method is None or not _is_method(code.co_name, method):
            return
        for session in sessions():
            if not any(call.module is owner for call in session.running):
                self.address(owner, session)

    def _callers(self, session: Session) -> list[Call]:
        """The running calls of this library's modules, innermost first."""
        return [call for call in reversed(session.running) if isinstance(call.module, self.base)]

    def modules_in(self, value: Any) -> Iterator[tuple[Address, Any]]:
        """The outermost modules in a pytree."""
        for keys, leaf in jax.tree.leaves_with_path(value, self.is_node):
            if self.is_node(leaf):
                yield tuple(str(key_name(key)) for key in keys), leaf

    def leaves_in(
        self, attributes: Iterable[tuple[str, Any]], is_leaf: Callable[[Any], bool]
    ) -> Iterator[tuple[tuple[Any, ...], Any]]:
        """What attributes hold, also in containers, with its keys. A submodule is one leaf."""
        for name, value in attributes:
            for keys, leaf in jax.tree.leaves_with_path(value, lambda node: self.owns_methods(node) or is_leaf(node)):
                yield (name, *map(key_name, keys)), leaf

    def leaves_below(
        self, module: Any, leaves_of: Callable[[Any], Iterable[tuple[tuple[Any, ...], Any]]]
    ) -> Iterator[tuple[str, Any]]:
        """What `leaves_of` gives for a module and for each submodule among that, with its path. Short ones first."""
        queue: list[tuple[tuple[Any, ...], Any]] = [((), module)]
        seen = {id(module)}
        for path, holder in queue:
            for keys, leaf in leaves_of(holder):
                if not self.owns_methods(leaf):
                    yield joined_keys((*path, *keys)), leaf
                elif id(leaf) not in seen:
                    seen.add(id(leaf))
                    queue.append(((*path, *keys), leaf))

    def outermost(self, value: Any) -> list[Any]:
        """The same without paths, which a dict with keys that cannot be sorted does not have."""
        return list(filter(self.is_node, flatten(value, lambda node: self.is_node(node) or is_stateful(node))[0]))

    def descendants(self, module: Any) -> Iterator[tuple[Address, Any]]:
        """A module and all below it, each once, by its shortest attribute path."""
        queue: collections.deque[tuple[Address, Any]] = collections.deque([((), module)])
        seen = {id(module)}
        while queue:
            path, parent = queue.popleft()
            yield path, parent
            for name, value in self.attributes(parent):
                for keys, child in self.modules_in(value):
                    if id(child) not in seen:
                        seen.add(id(child))
                        queue.append(((*path, name, *keys), child))

    def _index(self, module: Any, address: Address, index: dict[Any, Address]) -> dict[Any, Address]:
        for path, descendant in self.descendants(module):
            for token in self.identities(descendant):
                index.setdefault(token, (*address, *path))
        return index

    def _look_up(self, module: Any, index: dict[Any, Address]) -> Address | None:
        own, shared = self.identities(module)
        return index.get(own) or index.get(shared)

    def add_root(self, module: Any, session: Session) -> Address:
        """The address of a module that no running call holds. If it is new, it becomes an outermost one."""
        known = session.state(_Addresses).roots
        return (
            self._look_up(module, known)
            or self._index(module, (type(module).__name__,), known)[self.identities(module)[0]]
        )

    def adopt(self, arguments: Any) -> None:
        session = sessions()[-1]
        for module in self.outermost(arguments):
            if len(address := self.add_root(module, session)) == 1:
                session.state(_Addresses).arguments.update(dict.fromkeys(self.identities(module), address))

    def address(self, module: Any, session: Session) -> Address:
        known = session.state(_Addresses)
        if address := self._look_up(module, known.arguments):
            return address
        below = known.submodules = {
            call: known.submodules[call] for call in session.running if call in known.submodules
        }
        for caller in self._callers(session):
            assert caller.addresses is not None
            # A miss may mean that the caller has made the submodule during this call.
            if not self._look_up(module, below.get(caller, {})):
                below[caller] = self._index(caller.module, caller.addresses[session.depth], {})
            if address := self._look_up(module, below[caller]):
                return address
        return self.add_root(module, session)

    def is_helper(self, module: Any, method: str, caller: Call) -> bool:
        return self.identities(module)[1] is self.identities(caller.module)[1]


_WRAPPER = compat.code_of(AttributeFrontEnd._wrap_method, "wrapper")
