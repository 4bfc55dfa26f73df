"""`find_nan` on random programs, each with one NaN planted at a random site, step, shard and element."""

import dataclasses
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices import first_devices, make_mesh
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jaxtap import find_nan

ROWS, COLUMNS, STEPS = 8, 4, 2
# For each way to shard: the mesh axes that split the rows and the columns, with their sizes.
SHARDINGS = {"none": ({}, {}), "pmap": ({"a": 4}, {}), "grid": ({"a": 2}, {"b": 2}), "nested": ({"a": 2}, {"b": 2})}
MODES = {
    "value": lambda fn: fn,
    "reverse": lambda fn: jax.grad(lambda x: fn(x).sum()),
    "forward": lambda fn: lambda x: jax.jvp(fn, (x,), (x,))[1],
}


@dataclasses.dataclass
class Plant:
    """Where the NaN is to begin. The layers fill in `path` and `step` as they are built."""

    element: int  # A flat index into the whole array.
    in_derivative: bool
    path: tuple = ()
    step: tuple = ()


def planted_layer(plant):
    def layer(h, ids, steps):
        is_planted = (ids == plant.element) & jnp.all(jnp.array(steps) == jnp.array(plant.step))
        if plant.in_derivative:
            return h + jnp.sqrt(jnp.where(is_planted, 0, 1 + h * h) - jnp.where(is_planted, 0 * h, 0))
        # The same operation makes NaNs in a third of the other elements, at every step. Those are discarded.
        is_decoy = (ids % 3 == 0) & ~is_planted
        return h * jnp.where(is_decoy, 1, jnp.log(jnp.where(is_planted | is_decoy, -1.0, 2.0)))

    return layer


def harmless_layer(rng, axes):
    layers = [jnp.tanh, lambda h: h @ jnp.full((h.shape[1],) * 2, 0.2), lambda h: jnp.flip(h, 0)]
    for axis, size in axes.items():
        ring = [(index, (index + 1) % size) for index in range(size)]
        layers += [
            lambda h, axis=axis: h + lax.pmean(h, axis),
            lambda h, axis=axis, ring=ring: lax.ppermute(h, axis, ring),
            lambda h, axis=axis: lax.all_gather(h, axis).mean(0),
        ]
    return rng.choice(layers)


def wrapped(rng, plant, kind, inner):
    """`inner` within one more construct."""
    if kind in ("scan", "reversed scan", "while"):
        plant.step = (rng.randrange(STEPS), *plant.step)
    name = f"site{rng.randrange(100)}"
    if kind == "scope":
        plant.path = (name, *plant.path)

    def layer(h, ids, steps):
        plain = lambda h: inner(h, ids, steps)
        step = lambda h, index: inner(h, ids, (*steps, index))
        if kind == "while":
            return lax.while_loop(lambda c: c[1] < STEPS, lambda c: (step(*c), c[1] + 1), (h, 0))[0]
        if kind.endswith("scan"):
            return lax.scan(lambda h, index: (step(h, index), None), h, jnp.arange(STEPS), reverse=kind != "scan")[0]
        if kind == "cond":
            return lax.cond(STEPS + sum(steps, jnp.int32(0)) > 0, plain, jnp.sin, h)
        return {"scope": jax.named_scope(name), "jit": jax.jit, "remat": jax.checkpoint}[kind](plain)(h)

    return layer


def between(before, layer, after):
    return lambda h, ids, steps: after(layer(before(h), ids, steps))


def sharded(sharding, layer):
    ids, block = np.arange(ROWS * COLUMNS).reshape(ROWS, COLUMNS), lambda h, ids: layer(h, ids, ())
    if sharding == "none":
        return lambda x: block(x, ids)
    if sharding == "pmap":
        mapped = jax.pmap(block, "a", devices=first_devices(4))
        return lambda x: mapped(x.reshape(4, -1, COLUMNS), ids.reshape(4, -1, COLUMNS))
    mesh = make_mesh((2, 2), ("a", "b"), (AxisType.Auto,) * 2)
    if sharding == "grid":
        return lambda x: jax.shard_map(block, mesh=mesh, in_specs=P("a", "b"), out_specs=P("a", "b"))(x, ids)
    inner = jax.shard_map(block, in_specs=P(None, "b"), out_specs=P(None, "b"), axis_names={"b"})
    outer = jax.shard_map(inner, mesh=mesh, in_specs=P("a"), out_specs=P("a"), axis_names={"a"})
    return jax.jit(lambda x: outer(x, ids))


# The first six have each sharding, and each mode twice. Twelve in a row have every pair.
@pytest.mark.parametrize("seed", range(int(os.environ.get("JAXTAP_NAN_PROGRAMS", "6"))))
def test_the_planted_nan_is_found(seed):
    sharding, mode = list(SHARDINGS)[seed % len(SHARDINGS)], list(MODES)[seed % len(MODES)]
    rng, (row_axes, column_axes) = random.Random(seed), SHARDINGS[sharding]
    plant = Plant(rng.randrange(ROWS * COLUMNS), in_derivative=mode != "value" and rng.random() < 0.7)
    kinds = ["scope", "scan", "reversed scan", "jit", "remat", "cond", *["while"] * (mode != "reverse")]
    layer = planted_layer(plant)
    for kind in ["scope", *rng.choices(kinds, k=3)]:
        before, after = (harmless_layer(rng, row_axes | column_axes) for _ in range(2))
        layer = between(before, wrapped(rng, plant, kind, layer), after)
    # JAX cannot compile a gradient around two nested `shard_map`s.
    if rng.random() < 0.5 or (sharding, mode) == ("nested", "reverse"):
        fn = sharded(sharding, lambda h, *rest: MODES[mode](lambda h: layer(h, *rest))(h))
    else:
        fn = MODES[mode](sharded(sharding, layer))

    report = find_nan(fn)(jnp.linspace(0.1, 0.5, ROWS * COLUMNS).reshape(ROWS, COLUMNS))

    row, column = divmod(plant.element, COLUMNS)
    row_shard, row = divmod(row, ROWS // row_axes.get("a", 1))
    column_shard, column = divmod(column, COLUMNS // column_axes.get("b", 1))
    shard = dict.fromkeys(row_axes, row_shard) | dict.fromkeys(column_axes, column_shard)
    assert (report.path, report.step) == ("/".join(plant.path), plant.step)
    assert (report.shard, report.index) == (shard, (row, column))
    if plant.in_derivative:
        assert (report.direction, report.infinity.operation) == ("tangent" if mode == "forward" else "backward", "sqrt")
        assert (report.infinity.shard, report.infinity.index) == (shard, (row, column))
    else:
        assert (report.direction, report.operation) == ("forward", "log")
