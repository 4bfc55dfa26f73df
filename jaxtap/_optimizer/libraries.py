"""Tells from an equation's traceback whether an optimizer made it. No library is imported or changed for that."""

from __future__ import annotations

import enum
import itertools
import os
from types import CodeType

from jax.extend.core import JaxprEqn

from jaxtap._jax import origins
from jaxtap._jax.sources import directories

# A step that runs one of these on its own only prepares the gradient that it then hands to its optimizer.
_PREPARING = ("_clipping.py", "_constraining.py")


class Library(enum.Enum):
    OPTAX = enum.auto()  # Gives updates, which the step adds to the weights. NNX's optimizer runs one of these.
    KERAS = enum.auto()  # Gives the new weights.


class Optimizers:
    """Knows the optimizers of the libraries that have been imported."""

    def __init__(self) -> None:
        self._optax, self._flax, self._keras = (directories([name]) for name in ("optax", "flax", "keras"))
        self._frameworks = directories(["jax", "jaxtap", "flax", "optax"])

    def library_of(self, eqn: JaxprEqn) -> Library | None:
        """That of the outermost optimizer that was running, within the equation's own jaxpr."""
        for caller, code in itertools.pairwise([None, *reversed(origins.callers(eqn))]):
            if code is None:
                continue
            if self._is_keras_apply(code):
                return Library.KERAS
            if code.co_name in ("update", "update_fn") and code.co_filename.startswith(self._optax):
                return None if os.path.basename(code.co_filename) in _PREPARING else Library.OPTAX
            if self._is_own_transformation(code, caller):
                return Library.OPTAX
        return None

    def is_initial_state(self, eqn: JaxprEqn) -> bool:
        codes = origins.callers(eqn)
        return any(code.co_name in ("init", "init_fn") and code.co_filename.startswith(self._optax) for code in codes)

    def _is_keras_apply(self, code: CodeType) -> bool:
        is_apply = code.co_name in ("apply", "stateless_apply") and "Optimizer." in code.co_qualname
        return is_apply and code.co_filename.startswith(self._keras)

    def _is_own_transformation(self, code: CodeType, caller: CodeType | None) -> bool:
        """Whether it is the `update` of a `GradientTransformation` that the user wrote."""
        if not self._optax or code.co_filename.startswith(self._frameworks):
            return False
        names = code.co_varnames[: code.co_argcount]
        if names[1:3] == ("state", "params") and (names[0] == "updates" or code.co_name == "update_fn"):
            return True
        if caller is None or not caller.co_filename.startswith(self._flax):
            return False
        return caller.co_qualname in ("Optimizer.update", "TrainState.apply_gradients")


def is_moving_average(eqn: JaxprEqn) -> bool:
    """Whether a Keras optimizer made an equation for the average that it keeps of each weight."""
    return any(code.co_name == "_update_model_variables_moving_average" for code in origins.callers(eqn))
