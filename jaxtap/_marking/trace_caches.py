"""Keeps traces with marks from piling up in JAX's caches.

Such a trace is never used again, but JAX would keep it for as long as the traced function lives: half a megabyte at
each call of a wrapper around a small jitted model. So in a session JAX is given a proxy for each function, which
goes when the session ends, and takes its traces with it.
"""

import weakref
from collections.abc import Callable
from typing import Any

from jaxtap._jax import origins
from jaxtap._marking import cache_tokens, session


class _Proxy:
    """It does not hold its function, which may close over tracers that must not outlive their trace."""

    def __init__(self, reference: Callable[[], Any]) -> None:
        self._reference = reference

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with cache_tokens.traced_function():
            return self._reference()(*args, **kwargs)


class _Proxies(weakref.WeakKeyDictionary[Any, _Proxy]):
    """By function."""


class SessionCache:
    """Stands for one of JAX's caches of traces."""

    def __init__(self, cache: Callable[..., Any]) -> None:
        self._cache = cache

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def __call__(self, fun: Any, *args: Any, **kwargs: Any) -> Any:
        sessions = session.sessions()
        if not sessions:
            return self._cache(fun, *args, **kwargs)
        if origins.is_plain_jax_function(fun) and not (sessions[-1].needs.calls or sessions[-1].needs.ops):
            with cache_tokens.level("functions"), session.interpreting():
                return self._cache(fun, *args, **kwargs)
        return self._cache(_proxy(fun, sessions[0]), *args, **kwargs)


def _proxy(fun: Any, outermost: session.Session) -> Any:
    proxies = outermost.state(_Proxies)
    if fun not in proxies:
        proxies[fun] = _Proxy(weakref.ref(fun))
    return proxies[fun]
