"""Keras ties a mask to the identity of an array. An alias is the same array to the user, so the two share their mask.

y = dropout(x, training=False)      # `y is x`. For its adjoint, `y` becomes an alias of `x`.
z = attention(y, y)                 # It reads the mask of `y`, and then takes it off: also off `x`.
"""

from typing import Any

from keras.src.backend.common import masking

from jaxtap._frontends import values
from jaxtap._jax.replacing import Replacements
from jaxtap._marking.ledger import ArrayRef
from jaxtap._marking.session import sessions


class _Twins(dict[int, list[ArrayRef]]):
    """For the identity of an array: all the objects that stand for it. Those have one list between them."""

    def of(self, array: Any) -> list[ArrayRef]:
        twins = self.get(id(array), [])
        return twins if any(twin() is array for twin in twins) else []  # A dead array's identity may be taken again.


def share_with_aliases(replacements: Replacements) -> None:
    set_attribute = masking.set_tensor_attr

    def note_alias(alias: Any, array: Any) -> None:
        known = sessions()[0].state(_Twins)
        twins = known.of(array) or [ArrayRef(array)]
        twins.append(ArrayRef(alias))
        known[id(array)] = known[id(alias)] = twins
        if (mask := masking.get_keras_mask(array)) is not None:
            masking.set_keras_mask(alias, mask)

    def set_for_all(array: Any, name: str, value: Any) -> None:
        set_attribute(array, name, value)
        for reference in sessions()[0].state(_Twins).of(array) if sessions() else ():
            twin = reference()
            if twin is not None and twin is not array:
                set_attribute(twin, name, value)

    replacements.replace(masking, "set_tensor_attr", set_for_all)
    values.alias_listeners.append(note_alias)
    replacements.callback(values.alias_listeners.remove, note_alias)
