"""The record of a site, and the named scopes that stand for it in a jaxpr.

When `model.embed.attend(x)` is traced, it makes a `Call` of the kind "module" with the address `("model", "embed")`.
The label around its equations and each of its marks refer to that object, so every later step reads the same facts.
"""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import jax

from jaxtap._jax.compat import Jaxpr

# An attribute path from an outermost module, or just a name.
Address = tuple[str, ...]
Role = Literal["name", "silent", "marked", "unmarked", "hidden", "recomputed", "condition", "setup"]


def with_method(address: Address, method: str) -> Address:
    return address if method == "__call__" else (*address[:-1], f"{address[-1]}.{method}")


def relative(address: Address, outer: Address) -> str:
    """The part of an address that the enclosing module's does not spell already. That may end in a method."""
    shared = 0
    for own, other in zip(address[:-1], outer, strict=False):
        if own not in (other, other.rpartition(".")[0]):
            break
        shared += 1
    return "/".join(address[shared:])


@dataclasses.dataclass(eq=False)
class Call:
    """What is known of one traced run of a site. The survey adds only where a program evaluates it."""

    kind: str  # A `Site.kind`, or "group" for a path component that is no site.
    name: str
    is_unlisted: bool = False  # Only a pattern that asks for it sees it: a library's function, or a loop within JAX.
    is_from_jax: bool = False  # A call of one of JAX's own functions.

    # For a module.
    module_type: type | None = None
    method: str = "__call__"
    # By the depth of each session that was tracing. Where one is missing, it was a helper method.
    addresses: Mapping[int, Address] | None = None
    is_init: bool = False  # Whether it makes the module's variables.
    has_weights: bool = False  # Of its own. Only the trace for a stream finds out.
    is_unseen: bool = False  # Whether it is known only from a traceback.
    is_beside: bool = False  # Whether its name is left out of the paths within it, as that of a loop is.
    is_whole_model: bool = False  # Whether it is the function that a library applies, which has only weights.

    # For `patch`, which may trace twice. By the depth of each session: the kind, the name, and how many such calls have
    # had marks. It is `None` for a call that an edit has made.
    serials: dict[int, tuple[str, str, int] | None] = dataclasses.field(default_factory=dict)
    drafts: list[Any] = dataclasses.field(default_factory=list)  # Those of its marks, in order.
    arrays: dict[str, list[weakref.ref[Any]]] = dataclasses.field(default_factory=dict)  # By slot, as Python has them.

    # Only until the method returns, since they may hold tracers.
    module: Any = None
    function: Any = None

    @property
    def is_in_paths(self) -> bool:
        """Whether it is a component of the paths of the sites within it."""
        return self.kind not in ("loop", "op", "call") and not self.is_beside

    @property
    def main_slot(self) -> str:
        return "carries" if self.kind == "loop" else "intermediates"

    def address(self, depth: int) -> Address:
        """With its method, as the session of that depth knows it. Empty if it is no site there."""
        if self.addresses is None:
            return (self.name,)
        return with_method(self.addresses[depth], self.method) if depth in self.addresses else ()

    def note_arrays(self, slot: str, arrays: Iterable[Any]) -> None:
        self.arrays.setdefault(slot, []).extend(weakref.ref(array) for array in arrays if isinstance(array, jax.Array))

    def arrays_of(self, slot: str) -> list[Any]:
        """Those that something still holds, such as the closure of a custom rule."""
        return [array for reference in self.arrays.get(slot, ()) if (array := reference()) is not None]

    def scope(self) -> contextlib.AbstractContextManager[object]:
        """A scope for its marks, which leaves no name in the finished program."""
        return jax.named_scope(Label(self.name, self, "silent"))


class Label(str):
    """A scope name that carries a meaning. JAX keeps the very object through every transformation."""

    call: Call | None
    role: Role
    body: Jaxpr | None = None  # What the primitive below it will run, if its parameters do not show that.

    def __new__(cls, text: str, call: Call | None = None, role: Role = "name") -> Label:
        """`role` is one of:

        - "name": a scope that stays in the finished program, for profilers.
        - "setup": the same, around the code that a module runs before it is first called.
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


class OptimizerName(str):
    """The name of a scope that an optimizer opens around its own work."""


def with_role(role: Role) -> contextlib.AbstractContextManager[object]:
    return jax.named_scope(Label("jaxtap", role=role))


@contextlib.contextmanager
def hidden() -> Iterator[None]:
    """A scope for jaxtap's own operations, in which an enclosing jaxtap call finds no sites."""
    with with_role("hidden"):
        yield
