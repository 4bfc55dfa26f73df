"""The objects among a call's arguments that hold state and are known by identity. Only NNX has such."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax

from jaxtap._trees import Template, cut


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Packed:
    """What a function has returned, without its traced arrays."""

    template: Template

    @property
    def static_leaves(self) -> Sequence[Any]:
        return self.template.leaves


class Objects:
    """Carries them into a trace as copies, and their changes back out. This class is for a process without any."""

    graph: Hashable = None  # All about them that is static, beside `state`.
    are_copied = True
    has_hijax_variables = False

    def __init__(self, originals: Sequence[Any]) -> None:
        self.originals = originals
        self.leaves, self.state = cut(None, bool)

    def copies(self, leaves: Sequence[Any]) -> Sequence[Any]:
        """The objects with other leaves."""
        return self.originals

    def run(
        self, copies: Sequence[Any], call: Callable[[], Any], is_traced: Callable[[Any], bool]
    ) -> tuple[list[Any], Packed]:
        """The traced arrays of what `call` returns and of what it changes in `copies`, and the rest."""
        arrays, template = cut(call(), is_traced)
        return arrays, Packed(template)

    def unpack(self, arrays: Sequence[Any], packed: Packed) -> Any:
        """What `call` returned. Its changes take effect in the originals now."""
        return packed.template.fill(arrays)

    def differentiable_state(self, node: Any, kind: Any) -> Any:
        """What stands for a leaf or an object in a gradient. `kind` is the filter of an `nnx.DiffState`, or `None`."""
        return node

    def named_arrays(self, node: Any) -> Iterator[tuple[str, Any]]:
        """The arrays of a leaf or an object, each with the attributes and indices that reach it."""
        yield "", node
