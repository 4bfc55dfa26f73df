"""Equinox.

Its transformations flatten a module and build a copy that has nothing to tell it by. So a copy is taken for the
module of its class that was flattened just before. If there were several, it is named by its class: that is
less exact, but never names another module.
"""

import collections
import dataclasses
import weakref
from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax
from equinox._jit import _JitWrapper

from jaxtap._frontends.attributes import AttributeFrontEnd, nested
from jaxtap._sites.containers import key_name
from jaxtap._sites.labels import Address, Call
from jaxtap._sites.replacing import Replacements
from jaxtap._sites.session import Session, sessions


@dataclasses.dataclass(eq=False)
class _Origin:
    """What a module shares with its copies."""

    below: dict[Address, "_Origin"] = dataclasses.field(default_factory=dict)


class _Lineage:
    """Which modules are copies of which. It holds no module, since that would keep tracers alive."""

    def __init__(self) -> None:
        self.known: dict[int, tuple[weakref.ref[Any], object, _Origin]] = {}
        self.ever_flattened: dict[type, set[_Origin]] = collections.defaultdict(set)
        self.just_flattened: dict[type, set[_Origin]] = collections.defaultdict(set)

    def get(self, module: Any) -> tuple[object, _Origin] | None:
        entry = self.known.get(id(module))
        return entry[1:] if entry is not None and entry[0]() is module else None

    def guess(self, module: Any) -> _Origin:
        candidates = self.just_flattened[type(module)] or self.ever_flattened[type(module)]
        return next(iter(candidates)) if len(candidates) == 1 else _Origin()


def _lineage() -> _Lineage:
    state = sessions()[0].state
    return state.get("equinox") or state.setdefault("equinox", _Lineage())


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
        return lineage.get(module) or self._meet(module, lineage.guess(module), lineage)

    def _meet(self, module: Any, origin: _Origin, lineage: _Lineage) -> tuple[object, _Origin]:
        """Gives a new module its origin. Its submodules get those of the origin's, so they need no guess."""
        own = object()
        lineage.known[id(module)] = weakref.ref(module), own, origin
        for name, value in self.attributes(module):
            for keys, child in self.modules_in(value):
                address = (name, *keys, type(child).__qualname__)
                if (known := lineage.get(child)) is None:
                    known = self._meet(child, origin.below.get(address) or _Origin(), lineage)
                origin.below.setdefault(address, known[1])
        return own, origin

    def adopt(self, arguments: Any) -> None:
        # Arguments are originals: without this, one could pass for a copy of the one before.
        lineage = _lineage()
        for module in self.outermost(arguments):
            if lineage.get(module) is None and len(sessions()) == 1:
                self._meet(module, _Origin(), lineage)
        super().adopt(arguments)

    def address(self, module: Any, session: Session) -> Address:
        address = super().address(module, session)
        _lineage().just_flattened.clear()
        return address

    def is_helper(self, module: Any, method: str, caller: Call) -> bool:
        # A guessed origin is not enough here: a module may well call another of its class.
        return module is caller.module or (method != caller.method and super().is_helper(module, method, caller))

    def filtered_jit(self, fn: Any) -> Any:
        return fn._cached if isinstance(fn, _JitWrapper) else None

    def weights(self, module: Any) -> dict[str, Any]:
        found = self.leaves_in(self.attributes(module), lambda node: isinstance(node, eqx.nn.StateIndex))
        return nested((keys, leaf) for keys, leaf in found if eqx.is_inexact_array(leaf))

    def variables(self, module: Any) -> Any:
        leaves = jax.tree.leaves_with_path(module)
        return nested((tuple(map(key_name, keys)), leaf) for keys, leaf in leaves if eqx.is_array(leaf))

    def track_copies(self, replacements: Replacements) -> None:
        get_attribute = eqx.Module.__getattribute__

        def watch(module: Any, name: str) -> Any:
            if sessions() and (name == "__dict__" or not name.startswith("__")) and self.is_model_class(type(module)):
                self._touch(module, is_flattened=name == "__dict__")
            return get_attribute(module, name)

        replacements.replace(eqx.Module, "__getattribute__", watch)

    def _touch(self, module: Any, *, is_flattened: bool) -> None:
        lineage = _lineage()
        if lineage.get(module) is None:
            if len(_fields(module)) < len(dataclasses.fields(type(module))):  # It is still being built.
                return
            for session in sessions():
                self.add_root(module, session)
        if is_flattened:
            origin = self.identities(module)[1]
            lineage.ever_flattened[type(module)].add(origin)
            lineage.just_flattened[type(module)].add(origin)


FRONT_END = _Equinox()
