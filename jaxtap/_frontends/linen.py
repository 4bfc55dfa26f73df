"""Flax Linen, through its method interceptors."""

import contextlib
import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import flax.linen as nn
import jax
from flax import core
from flax.core import Scope, axes_scan, lift
from flax.linen import module as linen_module

from jaxtap._frontends.attributes import own_attributes, subclasses
from jaxtap._frontends.observe import FrontEnd, by_path, observe, replacing_scopes
from jaxtap._frontends.whole_models import (
    giving_weights,
    property_giving_weights,
    running_whole_model,
    whole_model_call,
    with_own_arrays,
)
from jaxtap._jax import compat
from jaxtap._jax.replacing import Replacements, Shared
from jaxtap._jaxpr.constructs import Kind
from jaxtap._marking.carries import add_wrapper
from jaxtap._marking.labels import Address, Call, Label
from jaxtap._marking.session import Session, begin_marking, muted, sessions
from jaxtap._marking.trace_caches import analysis_checks

add_wrapper(Kind.SCAN, axes_scan.scan, "scan_fn", key=1)
add_wrapper(Kind.SCAN, axes_scan.scan, "simple_scan_fn", key=1)
add_wrapper(Kind.WHILE, lift.while_loop, "inner", key=2)

_APPLIED = compat.code_of(linen_module.apply, "scope_fn")
_CORE_APPLY = compat.code_of(core.apply, "wrapper")
_PROBING_SCAN = compat.code_of(axes_scan.scan, "scan_fn")


def _name(module: nn.Module) -> str:
    return module.name or type(module).__name__


def _is_box(value: object) -> bool:
    return isinstance(value, nn.meta.AxisMetadata)


def _unboxed(value: Any) -> Any:
    """The array in a box such as `nn.Partitioned`. Its `unbox` would compute another, with a sharding constraint."""
    arrays = jax.tree.leaves(value) if _is_box(value) else ()
    return arrays[0] if len(arrays) == 1 else value


def _arrays_by_path(variables: Any) -> dict[str, Any]:
    return by_path(jax.tree.map(_unboxed, variables, is_leaf=_is_box))


def _other_variables(collections: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for collection, variables in collections.items():
        if collection == "params":
            continue
        for path, array in _arrays_by_path(variables).items():
            found[f"{collection}/{path}" if path in found else path] = array
    return found


def _are_modules(value: object) -> bool:
    if isinstance(value, (list, tuple)):
        return all(isinstance(item, nn.Module) for item in value)
    return isinstance(value, nn.Module)


def _is_probing() -> bool:
    """Whether `nn.scan` made this call to find what is constant in its body, before it traces the real loop."""
    frame, body = sys._getframe(2), compat.code_of(axes_scan.scan, "scan_fn", "body_fn")
    # A wrapper within the body must work in that run too, since Flax needs its results.
    intercept, entry = _Linen.intercept.__code__, sessions()[-1].entry
    while frame is not None and frame.f_code is not intercept and frame.f_code is not entry:
        if frame.f_code is body and frame.f_locals["init_mode"]:
            return True
        frame = frame.f_back
    return False


analysis_checks.append(_is_probing)  # `nn.jit` begins its trace before any interceptor is told.


class _Applying(list[Scope]):
    """The root scopes of the `apply`s and `init`s that are running."""


@contextlib.contextmanager
def _as_whole_model(scope: Scope, applied: Any) -> Iterator[None]:
    """No interceptor is told of the function in `nn.apply(fn, model)`, unless it is a method."""
    call = None
    if getattr(applied, "__code__", None) is _APPLIED and not hasattr(applied, "method_handler_wrapped"):
        module = inspect.getclosurevars(applied).nonlocals["module"]
        call = whole_model_call(f"{_name(module)}.apply", type(module))
    if call is None:
        yield
        return
    variables = scope._variables
    if "params" in variables:
        variables["params"] = with_own_arrays(call, variables["params"])
    weights = _arrays_by_path(variables.get("params", {}))
    with running_whole_model(call, {}, weights, _other_variables(variables), are_aliases=True):
        yield


def _seeing_applied_functions(original: Callable[[Scope], Any]) -> Callable[[Scope], Any]:
    """Every `apply` opens its scope by `temporary`, also one that was made before tracing began."""

    @contextlib.contextmanager
    def applying(scope: Scope, applied: Any) -> Iterator[Scope]:
        running = sessions()[0].state(_Applying)
        running.append(scope)
        try:
            with _as_whole_model(scope, applied), original(scope):
                yield scope
        finally:
            running.pop()

    def temporary(scope: Scope) -> Any:
        caller = sys._getframe(1)
        if not sessions() or caller.f_code is not _CORE_APPLY:
            return original(scope)
        return applying(scope, caller.f_locals["fn"])

    return temporary


def _wrap_unintercepted(cls: type, replacements: Replacements) -> None:
    """No interceptor is told of a property, a mixin's method or a `nowrap`, which may run on a module from `bind`."""
    for owner, name, attribute in own_attributes(cls, nn.Module):
        if name.startswith("__"):
            continue
        holder, key, value = cls, name, attribute
        if isinstance(attribute, linen_module.DescriptorWrapper):
            holder, key, value = attribute, "wrapped", vars(attribute)["wrapped"]
        if wrapped := property_giving_weights(FRONT_END, name, value):
            replacements.replace(holder, key, wrapped)
        elif inspect.isfunction(value) and (owner is not cls or hasattr(value, "nowrap")):
            replacements.replace(holder, key, giving_weights(FRONT_END, name, value))


def _wrapping_first(bind: Callable[..., Any], replacements: Replacements) -> Callable[..., Any]:
    """Few programs call `bind`, and only those pay for a search of all classes."""
    wrapped: set[type] = set()

    @functools.wraps(bind)
    def wrap_and_bind(*args: Any, **kwargs: Any) -> Any:
        for cls in subclasses(nn.Module) if sessions() else ():
            if cls not in wrapped:
                wrapped.add(cls)
                _wrap_unintercepted(cls, replacements)
        return bind(*args, **kwargs)

    return wrap_and_bind


@Shared
@contextlib.contextmanager
def _seeing_code_around_calls() -> Iterator[None]:
    with Replacements() as replacements:
        replacements.replace(Scope, "temporary", _seeing_applied_functions(Scope.temporary))
        replacements.replace(nn.Module, "bind", _wrapping_first(nn.Module.bind, replacements))
        yield


@contextlib.contextmanager
def _as_parent(module: nn.Module | None) -> Iterator[None]:
    linen_module._context.module_stack.append(module)
    try:
        yield
    finally:
        linen_module._context.module_stack.pop()


class _Linen(FrontEnd):
    base, has_setup = nn.Module, True

    @contextlib.contextmanager
    def intercepting(self) -> Iterator[None]:
        with nn.intercept_methods(self.intercept), _seeing_code_around_calls:
            yield

    def here(self) -> Callable[[], contextlib.AbstractContextManager[None]]:
        return functools.partial(_as_parent, linen_module._context.module_stack[-1])

    def is_in_probed_loop(self) -> bool:
        return any(frame.f_code is _PROBING_SCAN for frame, _ in traceback.walk_stack(sys._getframe()))

    def intercept(self, run: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module, name = context.module, context.method_name
        scopes = [_name(module) + ("" if name == "__call__" else f".{name}")]
        if _is_probing():
            begin_marking()  # The traces of this call must not be reused for the real one.
            with muted(), replacing_scopes(scopes, Label(scopes[0], role="hidden")):
                return run(*args, **kwargs)
        if name == "setup":
            set_up = jax.named_scope(Label(scopes[0], role="setup"))(lambda _: run(*args, **kwargs))
            with replacing_scopes(scopes, Label(name, role="silent")):
                return giving_weights(self, name, set_up)(module)
        # A lifted transform presents a plain function as a method of the module that it is given.
        if not hasattr(type(module), name):
            with replacing_scopes(scopes, Label(scopes[0])):
                return run(*args, **kwargs)
        return observe(self, module, name, context.orig_method, run, args, kwargs, scopes)

    def address(self, module: nn.Module, session: Session) -> Address:
        return (_name(module),)

    def name_outside_calls(self, module: nn.Module) -> str | None:
        """Within `apply`, the method or function that is applied has the weights."""
        is_from_bind = getattr(module, "scope", None) is not None and not sessions()[0].state(_Applying)
        return _name(module) if is_from_bind else None

    def variables(self, module: nn.Module) -> Any:
        return {} if module.scope is None else dict(module.variables)

    def weights(self, module: nn.Module) -> dict[str, Any]:
        if module.scope is None:
            return {}
        reserved = module.scope.reservations  # Only this tells a parameter that is a dict from a submodule.
        return {
            name: jax.tree.map(_unboxed, value, is_leaf=_is_box)
            for name, value in module.variables.get("params", {}).items()
            if not isinstance(value, Mapping) or "params" in reserved.get(name, ())
        }

    def declared(self, module: nn.Module, weights: dict[str, Any]) -> dict[str, Any]:
        """After `nn.share_scope`, a scope holds the parameters of several modules."""
        return {name: value for name, value in weights.items() if module._state.children.get(name) == "params"}

    def possible_weights(self, module: nn.Module) -> dict[str, Any]:
        return _arrays_by_path(self.variables(module).get("params", {}))

    def held_modules(self, module: nn.Module) -> dict[str, Any]:
        attributes = {name: value for name, value in vars(module).items() if name != "parent"}
        return by_path({name: value for name, value in attributes.items() if _are_modules(value)})

    def other_variables(self, module: nn.Module) -> dict[str, Any]:
        return _other_variables(self.variables(module))

    def is_initializing(self, module: nn.Module) -> bool:
        return module.scope is not None and module.is_initializing()

    def is_helper(self, module: nn.Module, method: str, caller: Call) -> bool:
        other = caller.module
        if module is other:
            return True
        # Lifted transforms run a clone. Another `apply` starts at the same path, but with the same method.
        is_bound = module.scope is not None and other.scope is not None
        is_clone = is_bound and type(module) is type(other) and (module.name, module.path) == (other.name, other.path)
        return is_clone and method != caller.method


FRONT_END = _Linen()
