"""Random nests of JAX constructs, and the JAX function of each."""

import dataclasses

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
from hypothesis import strategies as st
from jax.sharding import Mesh, PartitionSpec

import jaxtap

try:
    from flax import nnx
except (ImportError, AttributeError):  # Flax may lag behind the newest JAX.
    nnx = None

MAX_STEPS = 3
LANE_SCALES = (1.0, -0.7, 0.4)
SHARDS = 2
MODULE_KINDS = ("linen", "equinox", "nnx") if nnx else ("linen", "equinox")
SITE_KINDS = ("scope", *MODULE_KINDS, "tap", "scan", "while", "call")


@dataclasses.dataclass(frozen=True)
class Construct:
    kind: str
    name: str = "A"  # There are only two names, so that siblings often share one.
    size: int = 2
    # A reversed scan, a function that is called twice, a remat that saves everything, or a shard_map that checks types.
    flag: bool = False
    bodies: tuple = ()
    unroll: int = 1


@st.composite
def blocks(draw, depth=4, around=()):
    """A tuple of constructs, applied in turn to a vector. `around` has the kinds of those that enclose it."""
    kinds = [*SITE_KINDS, "cond", "jit", "remat", "vmap", "jvp", "discard"] if depth else ["tap"]
    if depth and "jvp" not in around:  # Forward mode cannot pass one.
        kinds.append("custom_vjp")
    if depth and "vmap" not in around:  # Under vmap, an invariant value would rightly lack the batch axis.
        kinds.append("invariant")
    if depth and "shard_map" not in around and jax.device_count() >= SHARDS:  # The mesh has one axis.
        kinds.append("shard_map")

    def construct():
        kind = draw(st.sampled_from(kinds))
        count = {"tap": 0, "cond": 2}.get(kind, 1)
        depths = [depth - 1, max(depth - 3, 0)][:count]
        bodies = tuple(draw(blocks(inner, (*around, kind))) for inner in depths)
        name, size, flag = draw(st.sampled_from("AB")), draw(st.integers(2, 3)), draw(st.booleans())
        unroll = draw(st.integers(1, 3)) if kind == "scan" else 1
        return Construct(kind, name, SHARDS if kind == "shard_map" else size, flag, bodies, unroll)

    return tuple(construct() for _ in range(draw(st.sampled_from([1, 1, 2] if depth else [0, 1]))))


class Linen(nn.Module):
    body: object

    def __call__(self, w, x):
        return amplified(self.get_variable("params", "gain"), self.body, w, x)


class Nnx(nnx.Module if nnx else object):
    def __init__(self, body, gain):
        self.body, self.gain = body, nnx.Param(gain)

    def __call__(self, w, x):
        return amplified(self.gain.get_value(), self.body, w, x)


class Equinox(eqx.Module):
    body: object
    gain: object

    def __call__(self, w, x):
        return amplified(self.gain, self.body, w, x)


def gain_in(w):
    """A `w` of four numbers ends in a weight that only the modules use. The unrolling knows nothing of it."""
    return w[2:] if len(w) == 4 else None


def shared_in(w):
    return w[:2] if len(w) == 4 else w


def amplified(gain, body, w, x):
    return body(w, x) if gain is None else gain * body(w, gain * x)


CLASSES = {
    (kind, name): type(name, (base,), {}) for kind, base in [("nnx", Nnx), ("equinox", Equinox)] for name in "AB"
}


def A(body, w, x):
    return body(w, x)


def B(body, w, x):
    return body(w, x)


def as_jax(block):
    """The function `(w, x) -> x` of a block."""
    steps = [construct_as_jax(construct) for construct in block]

    def run(w, x):
        x = jnp.sin(shared_in(w) * x) + 0.25
        for step in steps:
            x = step(w, x)
        return x

    return run


def construct_as_jax(construct):
    kind, name, size, flag = construct.kind, construct.name, construct.size, construct.flag
    body, *others = [as_jax(block) for block in construct.bodies] or [None]

    def bounded_while(w, x):
        steps = jnp.where(x[0] > 0.3, size, size - 2)
        _, y = jax.lax.while_loop(lambda c: c[0] < steps, lambda c: (c[0] + 1, body(w, c[1])), (0, x))
        return x + jax.lax.stop_gradient(y)

    def batched(w, x):
        return jax.vmap(body, (None, 0))(w, jnp.array(LANE_SCALES[:size])[:, None] * x).mean(0)

    def sharded(w, x):
        mesh, rows = Mesh(jax.devices()[:size], ["shard"]), PartitionSpec("shard")
        on_shard = lambda w, x: body(w[0], x[0])[None]
        mapped = jax.shard_map(on_shard, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=flag)
        copies = jnp.stack([w] * size)  # A replicated `w` would have one adjoint for all shards.
        return mapped(copies, jnp.array(LANE_SCALES[:size])[:, None] * x).mean(0)

    def scanned(w, x):
        return jax.lax.scan(lambda h, _: (body(w, h), None), x, length=size, reverse=flag, unroll=construct.unroll)[0]

    def with_slope(w, x):
        y, slope = jax.jvp(lambda x: body(w, x), (x,), (jnp.ones_like(x),))
        return y + jax.lax.stop_gradient(slope) / 4

    def discard(w, x):
        jnp.cos(body(w, x))
        return x

    def repeated(fn):
        return (lambda w, x: fn(w, fn(w, x))) if flag else fn

    if kind == "custom_vjp":
        halved = jax.custom_vjp(body)
        halved.defvjp(lambda w, x: (body(w, x), w), lambda w, g: (jnp.pad(g / 4, (0, len(w) - 2)), g / 2))
        return halved
    return {
        "scope": lambda: jax.named_scope(name)(body),
        "linen": lambda: lambda w, x: Linen(body, name=name, parent=None).apply({"params": {"gain": gain_in(w)}}, w, x),
        "nnx": lambda: lambda w, x: CLASSES[kind, name](body, gain_in(w))(w, x),
        "equinox": lambda: lambda w, x: CLASSES[kind, name](body, gain_in(w))(w, x),
        "tap": lambda: lambda w, x: jaxtap.tap(x, name),
        "scan": lambda: scanned,
        "jvp": lambda: with_slope,
        "call": lambda: lambda w, x: {"A": A, "B": B}[name](body, w, x),
        "while": lambda: bounded_while,
        "cond": lambda: lambda w, x: jax.lax.cond(x[1] > 0.3, body, others[0], w, x),
        "jit": lambda: repeated(jax.jit(body)),
        "remat": lambda: jax.checkpoint(body, policy=jax.checkpoint_policies.everything_saveable if flag else None),
        "vmap": lambda: batched,
        "shard_map": lambda: sharded,
        "discard": lambda: discard,
        "invariant": lambda: lambda w, x: x + body(w, shared_in(w)),
    }[kind]()
