"""Temporary changes to other libraries, which are undone whatever happens."""

import contextlib
import functools
import threading
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

_ABSENT = object()


def _redirected(*args: Any, target: Callable[..., Any]) -> Any:
    return target(*args)


class Replacements(contextlib.ExitStack):
    """Attributes of classes and modules that are replaced until this is closed."""

    def redirect(self, fn: Any, wrapper: Callable[..., Any]) -> None:
        """Makes `fn(*args)` run `wrapper(original, *args)`, for a function that compiled code holds on to."""
        if isinstance(fn, MethodType):  # All instances share the function, and `args` then begins with the instance.
            fn = fn.__func__
        if fn.__code__ is not _redirected.__code__:
            original = FunctionType(fn.__code__, fn.__globals__, argdefs=fn.__defaults__)
            self.callback(setattr, fn, "__kwdefaults__", fn.__kwdefaults__)
            self.callback(setattr, fn, "__code__", fn.__code__)
            fn.__kwdefaults__ = {"target": functools.partial(wrapper, original)}
            fn.__code__ = _redirected.__code__

    def replace(self, owner: Any, name: str, value: Any) -> None:
        getattr(owner, name)  # If its library has renamed it, nothing would use the new value.
        self.callback(self._restore, owner, name, value, vars(owner).get(name, _ABSENT))
        setattr(owner, name, value)

    def replace_item(self, table: dict[Any, Any], key: Any, value: Any) -> None:
        self.callback(table.__setitem__, key, table[key])
        table[key] = value

    @staticmethod
    def _restore(owner: Any, name: str, value: Any, original: Any) -> None:
        if vars(owner).get(name) is not value:  # Someone has replaced it since; ours passes calls through.
            return
        if original is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


class Shared:
    """A change to the whole process that lasts while any thread needs it."""

    def __init__(self, change: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self._change, self._users = change, 0
        self._lock, self._undo = threading.RLock(), contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if self._users == 0:
                self._undo.enter_context(self._change())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._undo.close()
