"""Objects that stand in for a jitted function, and for what its `trace`, `lower` and `compile` give.

Each has the attributes of its original. Only the calls go another way.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

from jaxtap._api.steps import Args, Kwargs
from jaxtap._jax import compat
from jaxtap._jax.jits import CompilerOptions

# Takes a compiled function and the options of its `compile`, and gives what to call in its place.
Watcher = Callable[[Any, CompilerOptions], Callable[..., Any]]
# Takes the arguments of `trace` or `lower`.
AheadOfTime = Callable[[Args, Kwargs], Watcher | None]


class _StandIn:
    # Slots, since a decorator copies the `__dict__` of what it wraps.
    __slots__ = ("__dict__", "__weakref__", "_original")

    def __init__(self, original: Any) -> None:
        self._original = original

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_original"), name)

    def __dir__(self) -> list[str]:
        return dir(self._original)

    def __repr__(self) -> str:
        return repr(self._original)


class _Disguised(_StandIn):
    """`isinstance` takes it for its original."""

    __slots__ = ()

    @property
    def __class__(self) -> type:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self._original.__class__

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """It is stored as its original, so that reading it takes no jaxtap."""
        return operator.getitem, ((self._original,), 0)


class Jitted(_StandIn):
    __slots__ = ("_ahead_of_time", "_call")

    def __init__(self, original: Any, call: Callable[..., Any], ahead_of_time: AheadOfTime) -> None:
        super().__init__(original)
        self._call, self._ahead_of_time = call, ahead_of_time

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._staged(_Traced, self._original.trace(*args, **kwargs), args, kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._staged(_Lowered, self._original.lower(*args, **kwargs), args, kwargs)

    def _staged(self, kind: type[_Stage], stage: Any, args: Args, kwargs: Kwargs) -> Any:
        watcher = None if compat.is_tracing() else self._ahead_of_time(args, kwargs)
        return stage if watcher is None else kind(stage, watcher)


class DisguisedJitted(Jitted, _Disguised):
    """For code that has called `jax.jit`, and expects what that returns. jaxtap's own wrappers are such code."""

    __slots__ = ()

    def __init__(self, original: Any, call: Callable[..., Any], ahead_of_time: AheadOfTime) -> None:
        super().__init__(original, call, ahead_of_time)
        self.__dict__ = vars(original)


class _Stage(_Disguised):
    __slots__ = ("_watcher",)

    def __init__(self, original: Any, watcher: Watcher) -> None:
        super().__init__(original)
        self._watcher = watcher


class _Traced(_Stage):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._original(*args, **kwargs)

    def lower(self, **options: Any) -> _Lowered:
        return _Lowered(self._original.lower(**options), self._watcher)


class _Lowered(_Stage):
    def compile(self, compiler_options: Mapping[str, Any] | None = None, **others: Any) -> _Compiled:
        given = () if compiler_options is None else (compiler_options,)  # That of Equinox takes none.
        compiled = self._original.compile(*given, **others)
        return _Compiled(compiled, self._watcher(compiled, tuple((compiler_options or {}).items())))


class _Compiled(_Disguised):
    __slots__ = ("_watched",)

    def __init__(self, original: Any, watched: Callable[..., Any]) -> None:
        super().__init__(original)
        self._watched = watched

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self._original if compat.is_tracing() else self._watched)(*args, **kwargs)
