"""Runs a function one primitive at a time. For a tiny program, that is much faster than compiling it.

It reads JAX's parameters itself, so that it shares no mistake with jaxtap.
"""

import functools

import jax
import numpy as np
from jax.extend.core import Literal

CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


def step_through(fn, *args):
    jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    return jax.tree.unflatten(jax.tree.structure(shapes), map(np.asarray, evaluate(jaxpr, args)))


def evaluate(jaxpr, args):
    body = getattr(jaxpr, "jaxpr", jaxpr)
    env = dict(zip([*body.constvars, *body.invars], [*getattr(jaxpr, "consts", ()), *args], strict=True))

    def read(atoms):
        return [atom.val if isinstance(atom, Literal) else env[atom] for atom in atoms]

    for eqn in body.eqns:
        env.update(zip(eqn.outvars, apply(eqn, read(eqn.invars)), strict=True))
    return read(body.outvars)


def apply(eqn, args):
    name, params = eqn.primitive.name, eqn.params
    if name in CALLS:
        return evaluate(params[CALLS[name]], args)
    if name == "cond":
        return evaluate(params["branches"][int(args[0])], args[1:])
    if name == "while" and not params["cond_jaxpr"].out_avals[0].shape:
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = args[second:]
        while evaluate(params["cond_jaxpr"], [*args[:first], *carry])[0]:
            carry = evaluate(params["body_jaxpr"], [*args[first:second], *carry])
        return carry
    if name == "scan":
        is_counted = "num_carry" in params
        consts, carried = (
            (params["num_consts"], params["num_carry"]) if is_counted else map(len, params["ft_in"].unpack()[:2])
        )
        carry, rows = args[consts : consts + carried], [None] * params["length"]
        for i in range(params["length"])[:: -1 if params["reverse"] else 1]:
            results = evaluate(
                params["jaxpr"], [*args[:consts], *carry, *(np.asarray(x)[i] for x in args[consts + carried :])]
            )
            carry, rows[i] = results[:carried], results[carried:]
        return [*carry, *map(np.stack, zip(*rows, strict=True))]
    if name == "shard_map":  # Its shards may exchange values, so it is compiled whole.
        return jax.device_get(compiled(eqn)(*args))
    return bind(eqn, *args)


def bind(eqn, *args):
    results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


@functools.lru_cache(maxsize=16)  # A loop meets an equation at each step.
def compiled(eqn):
    return jax.jit(functools.partial(bind, eqn))
