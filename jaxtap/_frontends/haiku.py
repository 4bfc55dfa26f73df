"""Haiku, through its method interceptors."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import haiku as hk
from haiku._src.base import current_frame

from jaxtap._frontends.observe import FrontEnd, observe, replacing_scopes
from jaxtap._interpreter.constructs import Kind
from jaxtap._sites.carries import add_wrapper
from jaxtap._sites.labels import Address, Label
from jaxtap._sites.session import Session

add_wrapper(Kind.SCAN, hk.scan, key=0)
add_wrapper(Kind.WHILE, hk.while_loop, key=0)
add_wrapper(Kind.SCAN, hk.fori_loop, key=1)
add_wrapper(Kind.WHILE, hk.fori_loop, key=1)


def _name(module: hk.Module) -> str:
    return module.module_name.rpartition("/")[2]


def _params() -> Mapping[str, Mapping[str, Any]]:
    """Within `hk.remat` or `hk.cond` modules read copies, which `hk.get_params` does not give."""
    return current_frame().params


class _Haiku(FrontEnd):
    base, has_setup = hk.Module, True

    def intercepting(self) -> contextlib.AbstractContextManager[None]:
        return hk.intercept_methods(self.intercept)

    def intercept(self, run: Callable[..., Any], args: Any, kwargs: Any, context: hk.MethodContext) -> Any:
        module, name = context.module, context.method_name
        if not hasattr(module, "module_name"):  # Its constructor has only just begun.
            return run(*args, **kwargs)
        scopes = [_name(module)] if name == "__call__" else [name, _name(module)]
        if name in ("__init__", "__post_init__") or isinstance(getattr(type(module), name, None), property):
            with replacing_scopes(scopes, Label(_name(module))):
                return run(*args, **kwargs)
        return observe(self, module, name, context.orig_method, run, args, kwargs, scopes)

    def address(self, module: hk.Module, session: Session) -> Address:
        return (_name(module),)

    def is_initializing(self, module: hk.Module) -> bool:
        return hk.running_init()

    def weights(self, module: hk.Module) -> dict[str, Any]:
        return dict(_params().get(module.module_name, {}))

    def variables(self, module: hk.Module) -> Any:
        nested: dict[str, Any] = {}
        for owner, params in _params().items():
            if f"{owner}/".startswith(f"{module.module_name}/"):
                level = nested
                for part in owner.removeprefix(module.module_name).split("/")[1:]:
                    level = level if part.startswith("~") else level.setdefault(part, {})
                level.update(params)
        return nested


FRONT_END = _Haiku()
