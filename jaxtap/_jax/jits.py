"""The functions that `jit` and `pmap` make: their options, and how to put others in their place."""

# pyright: reportPrivateImportUsage=false, reportAttributeAccessIssue=false

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from jax._src import pjit, pmap, util
from jax.extend.core import primitives

from jaxtap._jax import compat, patches
from jaxtap._jax.compat import OpenJaxpr

CompilerOptions = tuple[tuple[str, Any], ...]
Attach = Callable[[Any, Callable[..., Any]], Any]  # Takes a jitted function, and the user's function within it.

_PMAPPED = compat.code_of(pmap.pmap, "wrapped")
_JIT_FRAMES = (compat.code_of(pjit.pjit).co_qualname, "jit", "jit.<locals>.<lambda>", compat.API_BOUNDARY.co_qualname)
name_of = util.fun_name


def compiler_options(jitted: Any) -> CompilerOptions:
    return () if is_pmapped(jitted) else tuple(jitted._jit_info.compiler_options_kvs)


def without_compiler_options(jitted: Any) -> Any:
    """A twin that can be called within a trace, where JAX refuses a `jit` that has them."""
    return pjit._cpp_pjit(jitted._fun, jitted._jit_info._replace(compiler_options_kvs=()))


def compiled_with(jaxpr: OpenJaxpr, options: CompilerOptions) -> OpenJaxpr:
    """For a program that runs one equation at a time, so that each of its `jit`s is an outermost one."""
    changed = {"compiler_options_kvs": options}
    eqns = [
        eqn.replace(params=eqn.params | changed) if eqn.primitive is primitives.jit_p else eqn for eqn in jaxpr.eqns
    ]
    return jaxpr.replace(eqns=eqns)


def is_pmapped(fn: Any) -> bool:
    """`pmap` keeps its traces as `jit` does."""
    return isinstance(fn, FunctionType) and fn.__code__ is _PMAPPED and not compat.is_jit_disabled()


def static_arguments(jitted: Any) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """The static positions and keywords of a function from `jax.jit` or `pmap`."""
    if not is_pmapped(jitted):
        return tuple(jitted._jit_info.static_argnums), tuple(jitted._jit_info.static_argnames)
    infer_params = inspect.getclosurevars(jitted).nonlocals["infer_params"]
    return inspect.getclosurevars(infer_params).nonlocals["static_broadcasted_tuple"], ()


def _is_jitted_by_user() -> bool:
    """For the replacement of `make_jit`. JAX jits each of its primitives through it too, and jaxtap its programs."""
    frame = inspect.currentframe()
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if module != __name__ and not (package == "jax" and frame.f_code.co_qualname in _JIT_FRAMES):
            return package not in ("jax", "jaxtap")
        frame = frame.f_back
    return True


def attaching(attach: Attach) -> contextlib.AbstractContextManager[None]:
    """Within it, what `attach` gives takes the place of each function that is jitted or pmapped outside any trace."""
    pmapped: dict[int, tuple[Any, Any]] = {}  # With JAX's entry, so that no other takes its identity.

    def wrap_make_jit(make_jit: Callable[..., Any]) -> Callable[..., Any]:
        def make_attached_jit(fn: Callable[..., Any], **options: Any) -> Any:
            jitted = make_jit(fn, **options)
            return attach(jitted, fn) if not compat.is_tracing() and _is_jitted_by_user() else jitted

        return make_attached_jit

    def wrap_pmap_cache(look_up: Callable[..., Any]) -> Callable[..., Any]:
        def look_up_attached(wrapped: Any, *key: Any) -> Any:
            entry = look_up(wrapped, *key)
            if compat.is_tracing():
                return entry
            if id(entry) not in pmapped:
                attached = attach(entry.jitted_f_with_shardings, wrapped.f)
                pmapped[id(entry)] = entry, entry._replace(jitted_f_with_shardings=attached)
            return pmapped[id(entry)][1]

        return look_up_attached

    return patches.replaced({patches.MAKE_JIT: wrap_make_jit, patches.PMAP_CACHE: wrap_pmap_cache})
