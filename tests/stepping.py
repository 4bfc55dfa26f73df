"""Runs a function one primitive at a time. For a tiny program, that is much faster than compiling it."""

import jax
import numpy as np
from jax.extend.core import Literal

from jaxtap._interpreter import compat
from jaxtap._interpreter.core import CALLS, CUSTOM_CALLS
from jaxtap._interpreter.rules import is_batched_loop


def step_through(fn, *args):
    jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    return jax.tree.unflatten(jax.tree.structure(shapes), map(np.asarray, evaluate(jaxpr, args)))


def evaluate(jaxpr, args):
    body = compat.opened(jaxpr)
    env = dict(zip([*body.constvars, *body.invars], [*compat.consts_of(jaxpr), *args], strict=True))

    def read(atoms):
        return [atom.val if isinstance(atom, Literal) else env[atom] for atom in atoms]

    for eqn in body.eqns:
        env.update(zip(eqn.outvars, apply(eqn, read(eqn.invars)), strict=True))
    return read(body.outvars)


def apply(eqn, args):
    name, params, bodies = eqn.primitive.name, eqn.params, compat.bodies(eqn)
    if name in (*CALLS, *CUSTOM_CALLS, "custom_vmap_call"):
        return evaluate(bodies[0], args)
    if name == "cond":
        return evaluate(bodies[int(args[0])], args[1:])
    if name == "while" and not is_batched_loop(eqn):
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = args[second:]
        while evaluate(params["cond_jaxpr"], [*args[:first], *carry])[0]:
            carry = evaluate(params["body_jaxpr"], [*args[first:second], *carry])
        return carry
    if name == "scan":
        consts, carried = compat.scan_counts(eqn)
        carry, rows = args[consts : consts + carried], [None] * params["length"]
        for i in range(params["length"])[:: -1 if params["reverse"] else 1]:
            results = evaluate(
                bodies[0], [*args[:consts], *carry, *(np.asarray(x)[i] for x in args[consts + carried :])]
            )
            carry, rows[i] = results[:carried], results[carried:]
        return [*carry, *map(np.stack, zip(*rows, strict=True))]
    results = eqn.primitive.bind(*args, **params)
    return results if eqn.primitive.multiple_results else [results]
