"""Calls, and the named scopes that stand for them in a jaxpr."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Literal

import jax

from jaxtap._interpreter.compat import Jaxpr

# An attribute path from an outermost module, or just a name.
Address = tuple[str, ...]
Role = Literal["name", "silent", "marked", "unmarked", "hidden", "recomputed", "condition"]


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """One traced run of a site. It gets its path later, from where it lies in the jaxpr."""

    kind: str  # A `Site.kind`, or "group" for a path component that is no site.
    name: str
    module_type: type | None = None
    # For modules, by the depth of each session that was tracing. Where one is missing, it was a helper method.
    addresses: Mapping[int, Address] | None = None
    is_init: bool = False  # A module's call that makes its variables.
    is_unlisted: bool = False  # Only a pattern that asks for it sees it: a library's function, or a loop within JAX.
    is_from_jax: bool = False  # A call of one of JAX's own functions.

    @property
    def is_in_paths(self) -> bool:
        """Whether it is a component of the paths of the sites within it."""
        return self.kind not in ("loop", "op", "call")

    def address(self, depth: int) -> Address | None:
        return (self.name,) if self.addresses is None else self.addresses.get(depth)


class Label(str):
    """A scope name that carries a meaning. JAX keeps the very object through every transformation."""

    call: Call | None
    role: Role
    body: Jaxpr | None = None  # What the primitive below it will run, if its parameters do not show that.

    def __new__(cls, text: str, call: Call | None = None, role: Role = "name") -> Label:
        """`role` is one of:

        - "name": a scope that stays in the finished program, for profilers.
        - "silent": one that does not.
        - "marked": the scopes, loops and ops below it have their marks already.
        - "unmarked": the ones below it do not, whatever is above.
        - "hidden": nothing below it is a site.
        - "recomputed": the values below it were recorded before; their adjoints are new.
        - "condition": what is below it was the condition of a `while` loop, and has been moved to its body.
        """
        label = super().__new__(cls, text)
        label.call, label.role = call, role
        return label

    @classmethod
    def group(cls, name: str) -> Label:
        """A path component that is no site, for user code that jaxtap adds to a marked program."""
        return cls(name, Call("group", name), "unmarked")


def hidden() -> contextlib.AbstractContextManager[object]:
    """A scope for jaxtap's own operations, in which an enclosing jaxtap call finds no sites."""
    return jax.named_scope(Label("jaxtap", role="hidden"))
