"""Haiku, through its method interceptors."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import haiku as hk
from haiku._src import base
from haiku._src.base import current_frame
from haiku._src.lift import LiftingModule
from haiku._src.module import NameScopeModule

from jaxtap._frontends.attributes import nested
from jaxtap._frontends.observe import FrontEnd, by_path, observe, replacing_scopes
from jaxtap._frontends.whole_models import running_whole_model, whole_model_call, with_own_arrays
from jaxtap._jax.replacing import Replacements, Shared
from jaxtap._jaxpr.constructs import Kind
from jaxtap._marking.carries import add_wrapper
from jaxtap._marking.labels import Address, Call, Label
from jaxtap._marking.session import Session, sessions

_TOP = "~"  # What Haiku calls the transformed function, as the owner of parameters.

add_wrapper(Kind.SCAN, hk.scan, key=0)
add_wrapper(Kind.WHILE, hk.while_loop, key=0)
add_wrapper(Kind.SCAN, hk.fori_loop, key=1)
add_wrapper(Kind.WHILE, hk.fori_loop, key=1)


def _name(module: hk.Module) -> str:
    return module.module_name.rpartition("/")[2]


def _params() -> Mapping[str, Mapping[str, Any]]:
    """Within `hk.remat` or `hk.cond` modules read copies, which `hk.get_params` does not give."""
    return current_frame().params


class _NameScopes(set[str]):
    """The full names of those from `hk.name_scope`. They own parameters as modules do, but are never called."""


def _name_scopes() -> _NameScopes:
    return sessions()[0].state(_NameScopes)


def _below(module: hk.Module, by_owner: Mapping[str, Mapping[str, Any]], *, with_submodules: bool) -> dict[str, Any]:
    """The arrays under a module's name, nested by the rest of theirs."""
    found, depth = [], module.module_name.count("/") + 1
    for owner, params in by_owner.items():
        if f"{owner}/".startswith(f"{module.module_name}/"):
            parts = owner.split("/")
            ends = [end for end in range(depth, len(parts)) if not parts[end].startswith("~")]  # Not the methods.
            if with_submodules or all("/".join(parts[: end + 1]) in _name_scopes() for end in ends):
                found += [((*(parts[end] for end in ends), name), value) for name, value in params.items()]
    return nested(found)


def _by_path(by_owner: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """All parameters or states, by their names without the methods."""
    found = {}
    for owner, arrays in by_owner.items():
        modules = [part for part in owner.split("/") if not part.startswith("~")]
        for name, array in by_path(dict(arrays)).items():
            path = "/".join([*modules, name])
            found[f"{owner}/{name}" if path in found else path] = array
    return found


@Shared
@contextlib.contextmanager
def _seeing_transformed_functions() -> Iterator[None]:
    """`apply` runs the function in a new context, and no interceptor is told."""
    original = base.new_context

    @contextlib.contextmanager
    def as_call(call: Call, params: Any, state: Any, **options: Any) -> Iterator[Any]:
        params = {owner: with_own_arrays(call, dict(arrays)) for owner, arrays in params.items()}
        own = dict(params.get(_TOP, {}))
        with (
            running_whole_model(call, own, _by_path(params), _by_path(state or {}), are_aliases=True),
            original(params=params, state=state, **options) as context,
        ):
            yield context

    def new_context(*, params: Any = None, state: Any = None, **options: Any) -> Any:
        call = whole_model_call(_TOP) if params else None
        return as_call(call, params, state, **options) if call else original(params=params, state=state, **options)

    with Replacements() as replacements:
        replacements.replace(base, "new_context", new_context)
        yield


@contextlib.contextmanager
def _in_frames(frames: Any) -> Iterator[None]:
    previous, base.frame_stack._storage = base.frame_stack._storage, frames
    try:
        yield
    finally:
        base.frame_stack._storage = previous


class _Haiku(FrontEnd):
    base, has_setup = hk.Module, True

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        with hk.intercept_methods(self.intercept), _seeing_transformed_functions:
            yield

    def intercept(self, run: Callable[..., Any], args: Any, kwargs: Any, context: hk.MethodContext) -> Any:
        module, name = context.module, context.method_name
        if not hasattr(module, "module_name"):  # Its constructor has only just begun.
            result = run(*args, **kwargs)
            if isinstance(module, NameScopeModule):
                _name_scopes().add(module.module_name)
            return result
        scopes = [_name(module)] if name == "__call__" else [name, _name(module)]
        if name in ("__init__", "__post_init__") or isinstance(getattr(type(module), name, None), property):
            role = "setup" if name.startswith("__") else "name"
            with replacing_scopes(scopes, Label(_name(module), role=role)):
                return run(*args, **kwargs)
        return observe(self, module, name, context.orig_method, run, args, kwargs, scopes)

    def here(self) -> Callable[[], contextlib.AbstractContextManager[None]]:
        return functools.partial(_in_frames, base.frame_stack._storage.copy())

    def address(self, module: hk.Module, session: Session) -> Address:
        return (_name(module),)

    def is_initializing(self, module: hk.Module) -> bool:
        return hk.running_init()

    def weights(self, module: hk.Module) -> dict[str, Any]:
        """`hk.lift` only fetches the parameters for the function that uses them."""
        return {} if isinstance(module, LiftingModule) else _below(module, _params(), with_submodules=False)

    def possible_weights(self, module: hk.Module) -> dict[str, Any]:
        return by_path(self.variables(module))

    def held_modules(self, module: hk.Module) -> dict[str, Any]:
        return {name: value for name, value in vars(module).items() if isinstance(value, hk.Module)}

    def other_variables(self, module: hk.Module) -> dict[str, Any]:
        states: Any = current_frame().state or {}
        current = {owner: {name: pair.current for name, pair in pairs.items()} for owner, pairs in states.items()}
        return by_path(_below(module, current, with_submodules=True))

    def variables(self, module: hk.Module) -> Any:
        return _below(module, _params(), with_submodules=True)


FRONT_END = _Haiku()
