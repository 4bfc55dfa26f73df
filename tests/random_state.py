"""Random programs whose result depends on when, and how often, their Python runs.

Each step takes and returns a dict: the vector `x`, and a list of auxiliary `losses` that the result sums.
"""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from random_programs import LANE_SCALES, MODULE_KINDS, SITE_KINDS, Construct, nnx

import jaxtap

LEAF_KINDS = ("auxiliary", "noise", "tap")


@st.composite
def stateful_blocks(draw, depth=3, in_jvp=False):
    kinds = list(LEAF_KINDS)
    if depth:
        customs = ["custom_jvp"] if in_jvp else ["custom_jvp", "custom_vjp"]  # Forward mode cannot pass a custom_vjp.
        kinds = [*customs * 3, *SITE_KINDS, "auxiliary", "cond", "jit", "remat", "vmap"]

    def construct():
        kind, name, flag = draw(st.sampled_from(kinds)), draw(st.sampled_from("AB")), draw(st.booleans())
        depths = [] if kind in LEAF_KINDS else [depth - 1, 0] if kind == "cond" else [depth - 1]
        is_forward = in_jvp or (kind == "custom_jvp" and flag)
        bodies = tuple(draw(stateful_blocks(d, is_forward)) for d in depths)
        return Construct(kind, name, flag=flag, bodies=bodies)

    return tuple(construct() for _ in range(draw(st.sampled_from([1, 1, 2]))))


def kinds_in(block):
    inner = (kinds_in(body) for construct in block for body in construct.bodies)
    return {construct.kind for construct in block}.union(*inner)


def needs_a_second_trace(block):
    """Whether a jitted function is called twice, and has a backward rule, or marks that can serve only one call."""

    def needs_one(construct):
        kinds = kinds_in(construct.bodies[0]) if construct.kind == "jit" and construct.flag else set()
        is_marked_at_once = kinds & {"vmap", "custom_jvp", "custom_vjp"} and kinds & {*SITE_KINDS}
        is_traced_again = is_marked_at_once or kinds & {"call", "custom_vjp", *MODULE_KINDS}
        return is_traced_again or any(map(needs_a_second_trace, construct.bodies))

    return any(map(needs_one, block))


class Linen(nn.Module):
    body: object

    def __call__(self, w, state):
        return self.body(w, state)


class Nnx(nnx.Module if nnx else object):
    def __init__(self, body):
        self.body = body

    def __call__(self, w, state):
        return self.body(w, state)


class Equinox(eqx.Module):
    body: object

    def __call__(self, w, state):
        return self.body(w, state)


def layer(body, w, state):
    return body(w, state)


class StatefulProgram:
    """A block with its Python state. `log` lists every effect, in order."""

    def __init__(self, block):
        self.block = block
        self.log, self.count, self.gain, self.rng = [], 0, 1.0, np.random.default_rng(0)

    def loss(self, w, x):
        return (self._closed(self.block, ())(w, jaxtap.tap(x, "start")) ** 2).sum()

    def _factor(self, key, event):
        """A number near 1 that depends on all the effects so far."""
        self.count += 1
        self.log.append((key, event))
        return self.gain + self.count % 7 / 50 + self.rng.uniform(-0.1, 0.1)

    def _closed(self, block, key):
        """The function `(w, x) -> x` of a block. It has a dict of its own, since a tracer cannot leave its trace."""

        def run(w, x):
            state = self._block(block, key, w, {"x": x, "losses": []})
            return state["x"] + sum(state["losses"]) / 8

        return run

    def _block(self, block, key, w, state):
        state["x"] = jnp.sin(w * state["x"]) + self._factor(key, "block") / 4
        for i, construct in enumerate(block):
            if construct.kind in ("scope", "call", "tap", "auxiliary", "noise", *MODULE_KINDS):
                state = self._with_state(construct, (*key, i), w, state)
            else:
                state["x"] = self._transformed(construct, (*key, i))(w, state["x"])
        return state

    def _with_state(self, construct, key, w, state):
        """A step that works on its caller's dict and list."""
        kind, name, losses = construct.kind, construct.name, state["losses"]

        def body(w, given):
            self.log.append((key, "takes", given is state, given["losses"] is losses, list(given)))
            given[f"after {key}"] = None  # It sorts before the other keys, so a rebuilt dict has another order.
            return self._block(construct.bodies[0], (*key, 0), w, given)

        def auxiliary():
            losses.append(self._factor(key, "auxiliary") * jnp.cos(w * state["x"]).mean())
            return state

        def noise():
            state["x"] = state["x"] + np.float32(self.rng.normal(size=2)) / 8
            return state

        returned = {
            "auxiliary": auxiliary,
            "noise": noise,
            "tap": lambda: jaxtap.tap(state, name) if construct.flag else state | {"x": jaxtap.tap(state["x"], name)},
            "scope": lambda: jax.named_scope(name)(body)(w, state),
            "call": lambda: layer(body, w, state),
            "linen": lambda: Linen(body, name=name, parent=None).apply({}, w, state),
            "nnx": lambda: Nnx(body)(w, state),
            "equinox": lambda: Equinox(body)(w, state),
        }[kind]()
        self.log.append((key, "returns", returned is state, returned["losses"] is losses, list(returned), len(losses)))
        return returned

    def _transformed(self, construct, key):
        """A function `(w, x) -> x` that JAX traces apart."""
        kind, size, flag = construct.kind, construct.size, construct.flag
        body, *others = [self._closed(block, (*key, j)) for j, block in enumerate(construct.bodies)]

        def bounded_while(w, x):
            _, y = jax.lax.while_loop(lambda c: c[0] < size, lambda c: (c[0] + 1, body(w, c[1])), (0, x))
            return x + jax.lax.stop_gradient(y)

        def jitted(w, x):
            inner = jax.jit(body)
            return inner(w, inner(w, x)) if flag else inner(w, x)

        if kind in ("custom_jvp", "custom_vjp"):
            return self._custom(construct, key, body)
        return {
            "scan": lambda w, x: jax.lax.scan(lambda h, _: (body(w, h), None), x, length=size, reverse=flag)[0],
            "while": bounded_while,
            "cond": lambda w, x: jax.lax.cond(flag ^ (x[0] > 10), body, others[0], w, x),
            "jit": jitted,
            "remat": jax.checkpoint(body),
            "vmap": lambda w, x: jax.vmap(body, (None, 0))(w, jnp.array(LANE_SCALES[:size])[:, None] * x).mean(0),
        }[kind]

    def _custom(self, construct, key, body):
        """With `flag`, the rules differentiate the body. Named B, the function is called twice."""

        def function(w, x):
            return self._factor(key, "function") * body(w, x)

        def jvp_rule(primals, tangents):
            factor = self._factor(key, "jvp rule")
            y, slope = jax.jvp(body, primals, tangents) if construct.flag else (body(*primals), sum(tangents) / 2)
            return factor * y, self._factor(key, "tangent") * slope

        def forward_rule(w, x):
            factor = self._factor(key, "forward rule")
            y, pullback = jax.vjp(body, w, x) if construct.flag else (body(w, x), None)
            return factor * y, pullback

        def backward_rule(pullback, adjoint):
            adjoint = self._factor(key, "backward rule") * adjoint
            return pullback(adjoint) if construct.flag else (adjoint / 4, adjoint / 2)

        if construct.kind == "custom_jvp":
            custom = jax.custom_jvp(function)
            custom.defjvp(jvp_rule)
        else:
            custom = jax.custom_vjp(function)
            custom.defvjp(forward_rule, backward_rule)

        def run(w, x):
            for _ in range(2 if construct.name == "B" else 1):
                x = custom(w, x)
                self.gain += 1 / 64  # A rule that JAX runs late sees this, and one that it runs at once does not.
            return x

        return run
