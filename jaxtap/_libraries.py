"""The packages whose code is not the user's."""

MODEL_LIBRARIES = ("flax", "haiku", "equinox", "keras")
# The line that a site, a report or a warning points at is outside these.
FRAMEWORKS = ("jax", "jaxtap", "optax", *MODEL_LIBRARIES)
