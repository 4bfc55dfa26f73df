"""Flax Linen, through its method interceptors."""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any

import flax.linen as nn

from jaxtap._frontends.observe import FrontEnd, Running, observe, replacing_scopes
from jaxtap._sites.labels import Address, Label
from jaxtap._sites.session import Session, listening, muted

_AXES_SCAN = os.path.join("flax", "core", "axes_scan.py")


def _name(module: nn.Module) -> str:
    return module.name or type(module).__name__


def _is_probing() -> bool:
    """Whether `nn.scan` made this call to find what is constant in its body, before it traces the real loop."""
    frame = sys._getframe(2)
    while frame is not None and frame.f_code is not _Linen.intercept.__code__:
        is_body = frame.f_code.co_name == "body_fn" and frame.f_code.co_filename.endswith(_AXES_SCAN)
        if is_body and frame.f_locals.get("init_mode"):
            return True
        frame = frame.f_back
    return False


class _Linen(FrontEnd):
    def intercepting(self) -> contextlib.AbstractContextManager[None]:
        return nn.intercept_methods(self.intercept)

    def intercept(self, run: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module, name = context.module, context.method_name
        scopes = [_name(module) + ("" if name == "__call__" else f".{name}")]
        if _is_probing():
            listening()  # The traces of this call must not be reused for the real one.
            with muted(), replacing_scopes(scopes, Label(scopes[0], role="hidden")):
                return run(*args, **kwargs)
        # A lifted transform presents a plain function as a method of the module that it is given.
        if name == "setup" or not hasattr(type(module), name):
            with replacing_scopes(scopes, Label(scopes[0])):
                return run(*args, **kwargs)
        return observe(self, module, name, context.orig_method, run, args, kwargs, scopes)

    def address(self, module: nn.Module, session: Session) -> Address:
        return (_name(module),)

    def weights(self, module: nn.Module) -> Any:
        return {} if module.scope is None else dict(module.variables)

    def is_initializing(self, module: nn.Module) -> bool:
        return module.scope is not None and module.is_initializing()

    def is_helper(self, module: nn.Module, method: str, caller: Running) -> bool:
        other = caller.module
        if module is other:
            return True
        # Lifted transforms run a clone. Another `apply` starts at the same path, but with the same method.
        is_bound = module.scope is not None and other.scope is not None
        is_clone = is_bound and type(module) is type(other) and (module.name, module.path) == (other.name, other.path)
        return is_clone and method != caller.method


FRONT_END = _Linen()
