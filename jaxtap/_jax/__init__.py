"""All that depends on JAX's release or on its private names."""
