"""Equinox.

Its transformations flatten a module and build a copy. Each flattening makes a new tuple of the static fields, and the
copy is built from that very tuple, which so leads back to the original. If several modules of one class were
flattened side by side, the copy may be a mix or a stack of them, and is named by its class.
"""

import collections
import dataclasses
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import equinox as eqx
import jax
from equinox._jit import _JitWrapper
from equinox._module._prebuilt import BoundMethod

from jaxtap._checked_containers import key_name
from jaxtap._frontends.attributes import AttributeFrontEnd, nested
from jaxtap._jax import compat
from jaxtap._jax.replacing import Replacements
from jaxtap._marking.labels import Address, Call
from jaxtap._marking.session import Session, begin_marking, sessions


@dataclasses.dataclass(eq=False)
class _Original:
    """What a module shares with its copies."""

    below: dict[Address, "_Original"] = dataclasses.field(default_factory=dict)
    above: set["_Original"] = dataclasses.field(default_factory=set)
    leaf_types: set[type] = dataclasses.field(default_factory=set)

    @property
    def is_mask(self) -> bool:
        """Whether it is a tree of booleans on its own, such as `eqx.partition` makes."""
        return self.leaf_types == {bool} and not self.above

    def holders(self) -> set["_Original"]:
        """Those that it is below, at any depth."""
        found: set[_Original] = set()
        queue: list[_Original] = [self]
        while queue:
            new = queue.pop().above - found
            found |= new
            queue += new
        return found


class _Lineage:
    """Which modules are copies of which. It holds no module, since that would keep tracers alive."""

    def __init__(self) -> None:
        self.known: dict[int, tuple[weakref.ref[Any], object, _Original]] = {}
        self.built: dict[int, tuple[weakref.ref[Any], _Original]] = {}
        # The modules that are being flattened together. `jax.tree.map` may make one copy of them all.
        # One that another of its class holds is no rival of that, so they are kept by class and depth.
        self.side_by_side: dict[type, list[set[_Original]]] = collections.defaultdict(list)
        self.by_static: dict[int, tuple[Any, set[_Original]]] = {}
        # Flattening with paths cannot be redirected. It shows only by reading a module's `__dict__`.
        self.just_read: dict[type, set[_Original]] = collections.defaultdict(set)

    def get(self, module: Any) -> tuple[object, _Original] | None:
        entry = self.known.get(id(module))
        return entry[1:] if entry is not None and entry[0]() is module else None

    def note_flattened(self, cls: type, origin: _Original, static: Any) -> None:
        self.just_read.pop(cls, None)
        by_depth, holders = self.side_by_side[cls], origin.holders()
        if any(origin in rivals for rivals in by_depth):  # It has come round again, so this is another tree.
            by_depth.clear()
        if all(rivals & holders for rivals in by_depth):
            by_depth.append(set())
        rivals = next(rivals for rivals in by_depth if not rivals & holders)
        rivals.add(origin)
        self.by_static[id(static)] = static, rivals

    def note_built(self, module: Any, static: Any) -> None:
        self.side_by_side.clear()
        origins = self.by_static[id(static)][1] if id(static) in self.by_static else self.just_read[type(module)]
        origins = {origin for origin in origins if not origin.is_mask} or origins
        if len(origins) == 1:
            self.built[id(module)] = weakref.ref(module), next(iter(origins))

    def origin_of_new(self, module: Any) -> _Original:
        entry = self.built.pop(id(module), None)
        return entry[1] if entry is not None and entry[0]() is module else _Original()

    def begin_anew(self) -> None:
        """What is flattened next has nothing to do with what came before."""
        self.side_by_side.clear()
        self.just_read.clear()


def _lineage() -> _Lineage:
    return sessions()[0].state(_Lineage)


def _fields(module: Any) -> dict[str, Any]:
    return object.__getattribute__(module, "__dict__")


class _Equinox(AttributeFrontEnd):
    base = eqx.Module

    def is_model_class(self, cls: type) -> bool:
        """Equinox's transformations, such as `filter_jit`, are modules too, but no part of a model."""
        package = cls.__module__.split(".")
        return package[0] != "equinox" or package[1:2] == ["nn"]

    def attributes(self, module: Any) -> Iterable[tuple[str, Any]]:
        return list(_fields(module).items())

    def identities(self, module: Any) -> tuple[Any, Any]:
        lineage = _lineage()
        return lineage.get(module) or self._meet(module, lineage.origin_of_new(module), lineage)

    def _meet(self, module: Any, origin: _Original, lineage: _Lineage) -> tuple[object, _Original]:
        """Gives a new module its origin. Its submodules get those of the origin's."""
        own = object()
        lineage.known[id(module)] = weakref.ref(module), own, origin
        static = {field.name for field in dataclasses.fields(type(module)) if field.metadata.get("static")}
        for keys, leaf in self.leaves_in(self.attributes(module), lambda _: False):
            if not self.is_node(leaf):
                if keys[0] not in static:
                    origin.leaf_types.add(type(leaf))
                continue
            address = (*map(str, keys), type(leaf).__qualname__)
            _, child = lineage.get(leaf) or self._meet(leaf, origin.below.get(address) or _Original(), lineage)
            origin.below.setdefault(address, child)
            origin.leaf_types |= child.leaf_types
            child.above.add(origin)
        return own, origin

    def adopt(self, arguments: Any) -> None:
        # Arguments are originals: without this, one could pass for a copy of the one before.
        lineage = _lineage()
        for module in self.outermost(arguments):
            if lineage.get(module) is None and len(sessions()) == 1:
                self._meet(module, _Original(), lineage)
        super().adopt(arguments)
        lineage.begin_anew()

    def address(self, module: Any, session: Session) -> Address:
        address = super().address(module, session)
        _lineage().begin_anew()
        return address

    def is_helper(self, module: Any, method: str, caller: Call) -> bool:
        # A shared origin is not enough here: a module may well call a changed copy of itself.
        return module is caller.module or (method != caller.method and super().is_helper(module, method, caller))

    def filtered_jit(self, fn: Any) -> Any:
        return fn._cached if isinstance(fn, _JitWrapper) else None

    def bound_method(self, fn: Any) -> tuple[Any, Any] | None:
        return (fn.__func__, fn.__self__) if isinstance(fn, BoundMethod) else None

    def _leaves(self, module: Any) -> Iterable[tuple[tuple[Any, ...], Any]]:
        return self.leaves_in(self.attributes(module), lambda node: isinstance(node, eqx.nn.StateIndex))

    def weights(self, module: Any) -> dict[str, Any]:
        return nested((keys, leaf) for keys, leaf in self._leaves(module) if eqx.is_inexact_array(leaf))

    def possible_weights(self, module: Any) -> dict[str, Any]:
        return dict(self.leaves_below(module, self._leaves))

    def variables(self, module: Any) -> Any:
        leaves = jax.tree.leaves_with_path(module)
        return nested((tuple(map(key_name, keys)), leaf) for keys, leaf in leaves if eqx.is_array(leaf))

    def track_copies(self, replacements: Replacements) -> None:
        get_attribute, tracked = eqx.Module.__getattribute__, set()
        functions = compat.pytree_functions()

        def track(cls: type) -> None:
            if cls not in tracked and cls not in functions:  # It is new.
                functions.update(compat.pytree_functions())
            if cls not in tracked and cls in functions:
                tracked.add(cls)
                flatten, unflatten = functions[cls]
                replacements.redirect(flatten, self._flatten)
                replacements.redirect(unflatten.func, self._unflatten)

        def noting_reads(module: Any, name: str) -> Any:
            if sessions() and (name == "__dict__" or not name.startswith("__")) and self.is_model_class(type(module)):
                track(type(module))  # Its class may be new.
                self._touch(module, is_read_whole=name == "__dict__")
            return get_attribute(module, name)

        for cls in filter(self.is_model_class, self.classes()):
            track(cls)
        replacements.replace(eqx.Module, "__getattribute__", noting_reads)

    def _flatten(self, flatten: Callable[..., Any], *args: Any) -> tuple[Any, Any]:
        module = args[-1]  # Before Equinox 0.13.3, `flatten` is a method of a helper, which comes first.
        children, static = flatten(*args)
        if sessions() and (known := _lineage().get(module)) is not None:
            _lineage().note_flattened(type(module), known[1], static)
        return children, static

    def _unflatten(self, unflatten: Callable[..., Any], cls: type, static: Any, children: Any) -> Any:
        module = unflatten(cls, static, children)
        if sessions() and self.is_model_class(cls):
            begin_marking()  # A cached trace would return the copy of this module for the next one too.
            _lineage().note_built(module, static)
        return module

    def _touch(self, module: Any, *, is_read_whole: bool) -> None:
        lineage = _lineage()
        if lineage.get(module) is None:
            if len(_fields(module)) < len(dataclasses.fields(type(module))):  # It is still being built.
                return
            for session in sessions():
                self.add_root(module, session)
        if is_read_whole:
            lineage.just_read[type(module)].add(self.identities(module)[1])


FRONT_END = _Equinox()
