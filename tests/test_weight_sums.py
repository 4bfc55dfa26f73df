"""The `weight_adjoints` of random models sum to what `jax.grad` gives, in each model library.

A model is a row of parts. Each has one weight, of a width that no other has, so an entry's shape tells its weight.
"""

import collections
import random

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import keras
import pytest
from flax import nnx
from models import X, assert_close, energy, normal

import jaxtap

STACKED = ("sliced", "scanned", "scanned and read")


def mix(x, w):
    return jnp.tanh(x @ w) @ w.T / w.shape[-1]


# Each takes a `Part` and the input. `part.with_weight(w)` is a module like the part's, with another weight.
USES = {
    "called": lambda part, x: part.call(x),
    "shared": lambda part, x: part.call(part.call(x)),
    "tied": lambda part, x: mix(part.call(x), part.weight()),
    "read": lambda part, x: mix(x, part.weight()),
    "never called": lambda part, x: x,
    "handed to another": lambda part, x: part.other(part.call(x), part.weight()),
    "tied under vmap": lambda part, x: jax.vmap(lambda x: mix(part.with_weight(part.weight())(x), part.weight()))(x),
    "tied beside remat": lambda part, x: mix(jax.checkpoint(part.with_weight(part.weight()))(x), part.weight()),
    "tied within jit": lambda part, x: jax.jit(lambda w: mix(part.with_weight(w)(x), w))(part.weight()),
    "read in a scope": lambda part, x: jax.named_scope("scope")(lambda: mix(part.call(x), part.weight()))(),
    "read in a cond": lambda part, x: jax.lax.cond(x.sum() < 99, mix, lambda x, _: x, x, part.weight()),
    "cast": lambda part, x: part.with_weight(part.weight().T.T.astype(x.dtype))(x),
    "wrapped": lambda part, x: part.with_weight(part.weight() / jnp.linalg.norm(part.weight()))(x),
    "sliced": lambda part, x: part.with_weight(part.weight()[1])(part.with_weight(part.weight()[0])(x)),
    "scanned": lambda part, x: jax.lax.scan(lambda x, w: (part.with_weight(w)(x), None), x, part.weight())[0],
    "scanned and read": lambda part, x: mix(USES["scanned"](part, x), part.weight()[0]),
}
COUNTED_ABOVE = ("tied beside remat", "tied within jit", "wrapped", "scanned and read")
Part = collections.namedtuple("Part", "call weight with_weight other")


def shape_of(index, use):
    return (*[2] * (use in STACKED), 3, index + 4)


def run(uses, parts, x):
    for use, part in zip(uses, parts, strict=True):
        x = x + USES[use](part, x)
    return x


def pytree_model(uses, base, param, listed, *, by_property=False):
    class Cell(base):
        w: jax.Array

        def __init__(self, w):
            self.w = param(w)

        def __call__(self, x):
            return mix(x, self.w[...] if base is nnx.Module else self.w)

    class Other(base):
        def __call__(self, x, w):
            return mix(x, w)

    def part_of(cell):
        weight = lambda: cell.w[...] if base is nnx.Module else cell.w
        return Part(cell, weight, lambda w: lambda x: Cell(w)(x), Other())

    class Row(base):
        cells: list

        def __init__(self):
            self.cells = listed([Cell(normal(index, *shape_of(index, use))) for index, use in enumerate(uses)])

        def __call__(self, x):
            return run(uses, map(part_of, self.cells), x)

        @property
        def result(self):
            return run(uses, map(part_of, self.cells), X)

    return lambda model: energy(model.result if by_property else model(X)), Row()


def linen_model(uses, entry="call"):
    class Cell(nn.Module):
        shape: tuple

        def setup(self):
            self.w = self.param("w", nn.initializers.normal(1.0), self.shape)

        def __call__(self, x):
            return mix(x, self.w)

    class Other(nn.Module):
        def __call__(self, x, w):
            return mix(x, w)

    def part_of(cell, other):
        with_weight = lambda w: lambda x: Cell(w.shape, parent=None).apply({"params": {"w": w}}, x)
        return Part(cell, lambda: cell.w, with_weight, other)

    class Row(nn.Module):
        @nn.compact
        def __call__(self, x):
            return run(uses, [part_of(Cell(shape_of(*each)), Other()) for each in enumerate(uses)], x)

    params = {f"Cell_{index}": {"w": normal(index, *shape_of(index, use))} for index, use in enumerate(uses)}

    def applied(cells):
        return run(uses, [part_of(cell, cells.other) for cell in cells.Cell], X)

    class Mixin:
        mixed_in = applied

    class Cells(Mixin, nn.Module):
        result = property(applied)

        def setup(self):
            self.Cell, self.other = [Cell(shape_of(*each)) for each in enumerate(uses)], Other()

        @nn.nowrap
        def unwrapped(self):
            return applied(self)

    forward = {
        "call": lambda variables: Row().apply(variables, X),
        "function": lambda variables: Cells().apply(variables, method=applied),
        "earlier apply": nn.apply(applied, Cells()),
        "property": lambda variables: Cells().bind(variables).result,
        "mixin": lambda variables: Cells().bind(variables).mixed_in(),
        "nowrap": lambda variables: Cells().bind(variables).unwrapped(),
    }[entry]
    return lambda params: energy(forward({"params": params})), params


def haiku_model(uses, *, has_row=True):
    class Cell(hk.Module):
        def __init__(self, shape, name):
            super().__init__(name)
            self.w = hk.get_parameter("w", shape, init=jnp.zeros)

        def __call__(self, x):
            return mix(x, self.w)

    def part_of(cell):
        alone = lambda w: hk.transform(lambda x: Cell(w.shape, "cell")(x))
        with_weight = lambda w: lambda x: alone(w).apply({"cell": {"w": w}}, None, x)
        return Part(cell, lambda: cell.w, with_weight, hk.to_module(mix)())

    def row(x):
        return run(uses, [part_of(Cell(shape_of(i, use), f"cell_{i}")) for i, use in enumerate(uses)], x)

    model, prefix = hk.transform((lambda x: hk.to_module(row)(name="row")(x)) if has_row else row), "row/" * has_row
    params = {f"{prefix}cell_{i}": {"w": normal(i, *shape_of(i, use))} for i, use in enumerate(uses)}
    return lambda params: energy(model.apply(params, None, X)), params


def keras_model(uses, entry="call"):
    class Cell(keras.Layer):
        def __init__(self, shape):
            super().__init__()
            self.w, self.built = self.add_weight(shape=shape, initializer="zeros", name="w"), True

        def call(self, x):
            return mix(x, self.w.value)

    class Other(keras.Layer):
        def call(self, x, w):
            return mix(x, w)

    def part_of(cell, stand_in):
        def call_with(w, x):
            with keras.StatelessScope([(stand_in.w, w)]):
                return stand_in(x)

        return Part(cell, lambda: cell.w.value, lambda w: lambda x: call_with(w, x), Other())

    class Row(keras.Model):
        def call(self, x):
            return run(uses, map(part_of, self.cells, stand_ins), x)

        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return run(uses, map(part_of, self.cells, stand_ins), x)

        def encode(self, x):
            return run(uses, map(part_of, self.cells, stand_ins), x)

        def with_own_scope(self, weights):
            with keras.StatelessScope(zip(self.trainable_variables, weights, strict=True)):
                return run(uses, map(part_of, self.cells, stand_ins), X)

    model, shapes = Row(), [shape_of(*each) for each in enumerate(uses)]
    model.cells, model.built, stand_ins = list(map(Cell, shapes)), True, [Cell(shape[-2:]) for shape in shapes]
    weights = [normal(index, *shape) for index, shape in enumerate(shapes)]

    def looked_up(weights, encode=model.encode):
        with keras.StatelessScope(zip(model.trainable_variables, weights, strict=True)):
            return encode(X)

    forward = {
        "call": lambda weights: model.stateless_call(weights, [], X)[0],
        "compute_loss": lambda weights: model.stateless_compute_loss(weights, [], [], X)[0],
        "earlier method": looked_up,
        "own scope": lambda weights: model.with_own_scope(weights),
    }[entry]
    return lambda weights: energy(forward(weights)), weights


LIBRARIES = {
    "linen": linen_model,
    "linen function": lambda uses: linen_model(uses, "function"),
    "haiku": haiku_model,
    "haiku function": lambda uses: haiku_model(uses, has_row=False),
    "keras": keras_model,
    "nnx": lambda uses: pytree_model(uses, nnx.Module, nnx.Param, nnx.List),
    "equinox": lambda uses: pytree_model(uses, eqx.Module, lambda w: w, list),
}
# The other ways into a model's code, which are no sites.
ENTRIES = {
    "linen earlier apply": lambda uses: linen_model(uses, "earlier apply"),
    "linen property": lambda uses: linen_model(uses, "property"),
    "linen mixin": lambda uses: linen_model(uses, "mixin"),
    "linen nowrap": lambda uses: linen_model(uses, "nowrap"),
    "keras compute_loss": lambda uses: keras_model(uses, "compute_loss"),
    "keras earlier method": lambda uses: keras_model(uses, "earlier method"),
    "keras own scope": lambda uses: keras_model(uses, "own scope"),
    "nnx property": lambda uses: pytree_model(uses, nnx.Module, nnx.Param, nnx.List, by_property=True),
    "equinox property": lambda uses: pytree_model(uses, eqx.Module, lambda w: w, list, by_property=True),
}
WAYS = [
    lambda loss, **options: jaxtap.grad_with_taps(loss, **options),
    lambda loss, **options: jaxtap.transform(jax.grad(jax.jit(loss)), **options),
]


def sums_by_width(tree, count):
    leaves = [leaf.reshape(-1, *leaf.shape[-2:]).sum(0) for leaf in jax.tree.leaves(tree)]
    widths = range(4, count + 4)
    return [sum((leaf for leaf in leaves if leaf.shape[-1] == width), jnp.zeros((3, width))) for width in widths]


def drawn(library):
    """The first four models have each use once. The slower kinds of model get fewer."""
    rng = random.Random(library)
    uses = rng.sample(sorted(USES), len(USES)) + rng.choices(sorted(USES), k=8)
    count = {"linen function": 8, "haiku function": 8, "keras": len(USES)}.get(library, len(uses))
    return [(library, uses[start : start + 4], rng.choice(WAYS)) for start in range(0, count, 4)]


def drawn_for_entry(entry):
    """Each model has a weight that only the entry's own code uses."""
    rng = random.Random(entry)
    return entry, ["read", rng.choice(sorted(USES))], rng.choice(WAYS)


@pytest.mark.parametrize(
    ("library", "uses", "way"),
    [*(case for library in LIBRARIES for case in drawn(library)), *map(drawn_for_entry, ENTRIES)],
    ids=lambda value: "+".join(value) if isinstance(value, list) else None,
)
def test_the_entries_sum_to_the_gradient(library, uses, way):
    loss, weights = (LIBRARIES | ENTRIES)[library](uses)
    gradient, taps = jax.jit(way(loss, capture=["weights", "weight_adjoints"]))(weights)
    expected = sums_by_width(jax.jit(jax.grad(loss))(weights), len(uses))
    assert_close(sums_by_width(gradient, len(uses)), expected, tol=1e-3)
    assert_close(sums_by_width(taps.weight_adjoints, len(uses)), expected, tol=1e-3)
    may_skip = any(use in COUNTED_ABOVE for use in uses)
    assert bool(taps.skipped) <= may_skip if library in ENTRIES else bool(taps.skipped) == may_skip
