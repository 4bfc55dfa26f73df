"""Random nests of JAX constructs, each as a JAX function and as a plain Python unrolling in NumPy."""

import collections
import dataclasses

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from hypothesis import assume
from hypothesis import strategies as st

import jaxtap

MAX_STEPS = 3
LANE_SCALES = (1.0, -0.7, 0.4)
SITE_KINDS = ("scope", "linen", "nnx", "equinox", "tap", "scan", "while", "call")


@dataclasses.dataclass(frozen=True)
class Construct:
    kind: str
    name: str = "A"  # There are only two names, so that siblings often share one.
    size: int = 2
    flag: bool = False  # A reversed scan, a function that is called twice, or a remat that saves everything.
    bodies: tuple = ()
    unroll: int = 1


@st.composite
def blocks(draw, depth=4, in_vmap=False, in_jvp=False):
    """A tuple of constructs, applied in turn to a vector."""
    kinds = [*SITE_KINDS, "cond", "jit", "remat", "vmap", "jvp", "discard"] if depth else ["tap"]
    if depth and not in_jvp:  # Forward mode cannot pass one.
        kinds.append("custom_vjp")
    if depth and not in_vmap:  # Under vmap, an invariant value would rightly lack the batch axis.
        kinds.append("invariant")

    def construct():
        kind = draw(st.sampled_from(kinds))
        count = {"tap": 0, "cond": 2}.get(kind, 1)
        depths = [depth - 1, max(depth - 3, 0)][:count]
        bodies = tuple(draw(blocks(inner, in_vmap or kind == "vmap", in_jvp or kind == "jvp")) for inner in depths)
        name, size, flag = draw(st.sampled_from("AB")), draw(st.integers(2, 3)), draw(st.booleans())
        return Construct(kind, name, size, flag, bodies, unroll=draw(st.integers(1, 3)) if kind == "scan" else 1)

    return tuple(construct() for _ in range(draw(st.sampled_from([1, 1, 2] if depth else [0, 1]))))


class Linen(nn.Module):
    body: object

    def __call__(self, w, x):
        return amplified(self.get_variable("params", "gain"), self.body, w, x)


class Nnx(nnx.Module):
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
        "discard": lambda: discard,
        "invariant": lambda: lambda w, x: x + body(w, shared_in(w)),
    }[kind]()


@dataclasses.dataclass(eq=False)
class Site:
    """What the unrolling knows of one site."""

    name: str
    parent: "Site | None"
    kind: str
    around: tuple  # The enclosing constructs, outermost first.
    path: str = ""
    rows: dict = dataclasses.field(default_factory=dict)  # From the index on the leading axes to a `Value`.

    @property
    def axes(self):
        return [(c.kind, MAX_STEPS if c.kind == "while" else c.size) for c in self.around if c.kind in AXES]

    def within(self, *kinds):
        return any(construct.kind in kinds for construct in self.around)


AXES = ("scan", "while", "vmap")


class Value:
    """A vector on a tape. Every operation is elementwise, so each parent comes with a vector of derivatives."""

    def __init__(self, tape, value, *parents):
        self.value, self.parents, self.adjoint = value, parents, np.zeros(2)
        tape.append(self)


class Unrolling:
    """Runs a block step by step, and then backward.

    `added` maps a site's path to a number to add there. `seed` is the result's adjoint, by default that of the loss.
    """

    def __init__(self, block, w, x, added=None, seed=None):
        self.tape, self.sites, self.added = [], {}, added or {}
        self._find_sites(block, (), None, ())
        self._name_sites(None)
        self.w, self.x = Value(self.tape, np.float64(w)), Value(self.tape, np.float64(x))
        result = self._block(block, (), self.x, ())
        self.loss, result.adjoint = np.sum(result.value**2), 2 * result.value if seed is None else seed
        for value in reversed(self.tape):
            for parent, derivative in value.parents:
                parent.adjoint = parent.adjoint + derivative * value.adjoint

    @property
    def where(self):
        """Selects every site. Calls have to be asked for, and each entry has to match."""
        calls = {site.name for site in self.sites.values() if site.kind == "call"}
        others = [lambda _: True] if any(site.kind != "call" for site in self.sites.values()) else []
        return [*sorted(calls), *others] or None

    def _find_sites(self, block, key, parent, around):
        for i, construct in enumerate(block):
            kind, inner, inside = construct.kind, parent, (*around, construct)
            if kind in SITE_KINDS:
                name = kind if kind in AXES else f"{construct.name}()" if kind == "call" else construct.name
                site = self.sites[(*key, i)] = Site(name, parent, kind, inside)
                inner = parent if kind in (*AXES, "call") else site
            for j, body in enumerate(construct.bodies * (2 if kind == "jit" and construct.flag else 1)):
                self._find_sites(body, (*key, i, j), inner, inside)

    def _name_sites(self, parent):
        children = [site for site in self.sites.values() if site.parent is parent]
        totals, seen = collections.Counter(site.name for site in children), collections.Counter()
        for site in children:
            number = f"#{seen[site.name]}" if totals[site.name] > 1 else ""
            seen[site.name] += 1
            site.path = f"{parent.path}/{site.name}{number}" if parent else site.name + number
            self._name_sites(site)

    def _block(self, block, key, x, row):
        slope = np.cos(self.w.value * x.value)
        x = Value(
            self.tape, np.sin(self.w.value * x.value) + 0.25, (x, slope * self.w.value), (self.w, slope * x.value)
        )
        for i, construct in enumerate(block):
            x = self._construct(construct, (*key, i), x, row)
        return x

    def _site(self, key, x, row):
        site = self.sites[key]
        site.rows[row] = Value(self.tape, x.value + self.added.get(site.path, 0), (x, 1))
        return site.rows[row]

    @staticmethod
    def _exceeds(number):
        assume(abs(number - 0.3) > 1e-3)  # float32 could decide otherwise.
        return number > 0.3

    def _construct(self, construct, key, x, row):
        kind, size, tape = construct.kind, construct.size, self.tape

        def body(x, row=row, j=0):
            return self._block(construct.bodies[j % len(construct.bodies)], (*key, j), x, row)

        if kind == "scan":
            for step in reversed(range(size)) if construct.flag else range(size):
                x = self._site(key, body(x, (*row, step)), (*row, step))
            return x
        if kind == "while":
            y = x
            for step in range(size if self._exceeds(x.value[0]) else size - 2):
                y = self._site(key, body(y, (*row, step)), (*row, step))
            return Value(tape, x.value + y.value, (x, 1))
        if kind in SITE_KINDS:
            return self._site(key, x if kind == "tap" else body(x), row)
        if kind == "vmap":
            scales = enumerate(LANE_SCALES[:size])
            lanes = [body(Value(tape, scale * x.value, (x, scale)), (*row, lane)) for lane, scale in scales]
            return Value(tape, np.mean([y.value for y in lanes], 0), *((y, 1 / size) for y in lanes))
        if kind == "jvp":
            start = len(tape)
            y = body(Value(tape, x.value, (x, 1)))
            slopes = {tape[start]: 1}
            for value in tape[start + 1 :]:
                slopes[value] = sum(derivative * slopes.get(parent, 0) for parent, derivative in value.parents)
            return Value(tape, y.value + slopes[y] / 4, (y, 1))
        if kind == "invariant":
            y = body(self.w)
            return Value(tape, x.value + y.value, (x, 1), (y, 1))
        y = body(x, j=0 if kind != "cond" or self._exceeds(x.value[1]) else 1)
        if kind == "custom_vjp":
            return Value(tape, y.value, (self.w, 1 / 4), (x, 1 / 2))
        return body(y, j=1) if kind == "jit" and construct.flag else x if kind == "discard" else y
