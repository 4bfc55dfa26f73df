"""Calls, and the named scopes that stand for them in a jaxpr."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Literal

# An attribute path from an outermost module, or just a name.
Address = tuple[str, ...]
Role = Literal["name", "silent", "marked", "unmarked", "hidden", "recomputed"]


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    """One traced run of a module, scope, loop, tag or op. It gets its path later, from where it lies in the jaxpr."""

    kind: str  # A `Site.kind`, or "group" for a path component that is no site.
    name: str
    module_type: type | None = None
    # For modules, by the depth of each session that was tracing. Where one is missing, it was a helper method.
    addresses: Mapping[int, Address] | None = None
    # How many loop bodies and branches were being traced around it, to tell if JAX has moved it out of them.
    loops: int = 0
    branches: int = 0
    serial: int = 0  # Counts up in the order of tracing, for modules and `tap`.

    def address(self, depth: int) -> Address | None:
        return (self.name,) if self.addresses is None else self.addresses.get(depth)


class Label(str):
    """A scope name that carries a meaning. JAX keeps the very object through every transformation."""

    call: Call | None
    role: Role

    def __new__(cls, text: str, call: Call | None = None, role: Role = "name") -> Label:
        """`role` is one of:

        - "name": a scope that stays in the finished program, for profilers.
        - "silent": one that does not.
        - "marked": the scopes, loops and ops below it have their marks already.
        - "unmarked": the ones below it do not, whatever is above.
        - "hidden": nothing below it is a site.
        - "recomputed": the values below it were recorded before; their adjoints are new.
        """
        label = super().__new__(cls, text)
        label.call, label.role = call, role
        return label

    @classmethod
    def group(cls, name: str) -> Label:
        """A path component that is no site, for user code that jaxtap adds to a marked program."""
        return cls(name, Call("group", name), "unmarked")
