"""Devices for the sharding tests. The CPU is split into four, but a machine with accelerators may have fewer."""

import math

import jax
import pytest


def first_devices(count):
    if jax.device_count() < count:
        assert jax.default_backend() != "cpu", "conftest.py must split the CPU before JAX starts"
        pytest.skip(f"needs {count} devices", allow_module_level=True)
    return jax.devices()[:count]


def make_mesh(shape, names, axis_types=None):
    return jax.make_mesh(shape, names, axis_types, devices=first_devices(math.prod(shape)))
