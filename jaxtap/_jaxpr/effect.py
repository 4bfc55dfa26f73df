"""The effect that keeps records and events in a program: in the forward pass, and once.

JAX allows a debug effect wherever a model can run, and `remat` does not recompute it. Where JAX's rules fall
short, `effect_rules.py` adds to them.
"""

from jaxtap._jax import compat


class _TapEffect(compat.DebugEffect):
    pass


tap_effect = _TapEffect()
