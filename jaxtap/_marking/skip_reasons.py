"""Every reason for which a value is skipped or an edit refused. Each gives the cause, and then the way out."""

from collections.abc import Sequence

from jaxtap._paths import listed

# Where a site is.
IN_CONDITION = "it is in the condition of a while_loop; compute it in the body and carry it"
UNBOUNDED = "its while_loop has no fixed length; pass max_steps=N to keep the first N steps, or use jaxtap.stream"
OPEN_STEPS = "its while_loop has no fixed length, so `steps` cannot count from its end; give indices from its start"
DIFFERENTIATED_BEFORE = (
    "it is in a jaxpr that was differentiated before jaxtap could see it; give jaxtap the function that was traced"
)
TRACED_BEFORE = "it was traced before jaxtap asked for this value"
BOUND_BEFORE = (
    "its method was bound before jaxtap began to trace, or taken from its class then; "
    "use a lambda that calls the method"
)
IS_THE_FUNCTION = "it is the wrapped function, which was taken from its class; use a lambda that calls the method"
FOREIGN_INTERPRETER = "it runs under an interpreter that knows no marks, such as jet; tap a value outside that"
EVALUATED_TWICE = (
    "it begins with a jaxpr that is evaluated twice in a row, as from closure_convert, so it may be one call or two; "
    "name the value with jaxtap.tap"
)
ONLY_IN_DERIVATIVE = (
    "only the implicit derivative of a solver runs it, and jaxtap captures the forward solve; tap the solution, and "
    "read its adjoint"
)
UNCLEAR_VMAPS = "jaxtap cannot tell which of the enclosing vmaps batch it; apply vmap outside jaxtap"
SPLIT_EXAMPLES = "a vmap with spmd_axis_name splits its examples over a shard_map; select a site outside the shard_map"


def in_opaque_body(construct: str) -> str:
    return f"it is inside {construct}, whose body jaxtap cannot rewrite; tap the result of that call"


# What its value is.
NO_RESULT = "it returns no array; name what it computes with jaxtap.tap"
UNUSED_SCOPE = "no code outside the scope uses what it computes; name the value with jaxtap.tap"
TOO_LARGE = "it has a Python or NumPy integer too large for JAX's integers; set jax_enable_x64, or tap it as a float"
DEPENDS_ON_TANGENTS = "it depends on tangents, which reverse mode never computes; tap the primal value alone"
ALSO_A_CONSTANT = (
    "a jitted function in it closes over one of its inputs, and keeps that as a constant; pass the array to it"
)
ALIAS_MAY_BE_EDITED = (
    "an array that a site only passes on is left out, though the patch around this wrapper may change it; "
    "capture that site, or put the patch inside"
)
CARRIED_APART = (
    "nnx.scan carries the state of modules and variables apart from the other arrays, so that state is left out; name "
    "its arrays with jaxtap.tap in the body"
)
DERIVED_BEFORE = (
    "it uses a value that was computed from its weights before the call, and that jaxtap cannot compute again within "
    "it; give the rule to a module around it"
)


def hides_arrays(kind: str) -> str:
    return f"it has arrays in a {kind}, which jaxtap cannot take apart; tap the arrays"


def borrowed(leaves: Sequence[int], slot: str) -> str:
    if slot == "weights":
        return (
            f"the uses of its leaves {list(leaves)} cannot be followed, since each is made during the call, held "
            "twice, a ref, a constant, returned in a list or dict, or used through a value that was computed from it "
            "before the call; give the weights to a jitted function as JAX arrays, and read them within the call"
        )
    return (
        f"its leaves {list(leaves)} are arrays that come twice or that other code holds too, so their uses cannot be "
        "told apart; name each with jaxtap.tap, bare or in a tuple, which jaxtap may copy"
    )


# Its adjoint.
NOT_COMPUTED = (
    "the function's own differentiation does not compute it: the value is frozen, unused, or bypassed by a custom "
    "derivative rule; jaxtap.grad_with_taps gives frozen and unused values an adjoint"
)
UNPROBED = (
    "it is frozen or unused, and JAX cannot differentiate all of this function's frozen parts; select fewer sites with "
    "`where`, or differentiate by an argument that it depends on"
)
BYPASSED = "a custom derivative rule bypasses it; tap the result of the custom function, or a value in its rule"
SEVERAL_PASSES = "several backward passes reach it; jaxtap.grad_with_taps gives the total for one loss"
ONLY_INNER = (
    "only an inner gradient reaches it, and adjoints are those of the outermost, to which the value is frozen, unused, "
    "or bypassed by a custom derivative rule; jaxtap.grad_with_taps gives frozen and unused values an adjoint"
)
IN_PARTS = (
    "its adjoint comes in parts, as when remat computes the value again for an inner gradient, and only a capture can "
    "add those up; select a site outside the remat, or drop the remat"
)
UNALIGNED_PASSES = "several backward passes reach it, and their rows do not line up; tap a value outside their loops"
REPEATED = "its jaxpr is evaluated several times, and the adjoints of those calls cannot be told apart"


def rerun_by_rule(paths: Sequence[str]) -> str:
    return (
        "a custom derivative rule bypasses it, and the backward pass differentiates a site of the same name; read the "
        f"adjoint at {listed(paths, 2)}, whose rows are in the order in which the rule ran them"
    )


def blocked(operation: str) -> str:
    return f"JAX cannot differentiate {operation} in reverse mode, and this adjoint would pass through it"


COUNTED_ABOVE = (
    "some of these weights are computed from another call's, or a module around it also uses them, so they hold None "
    "here; their gradient is in the weight_adjoints of that module"
)


def constant_leaves(leaves: Sequence[int]) -> str:
    return f"its leaves {list(leaves)} are constants to the differentiation, and hold None"


def unreached_leaves(leaves: Sequence[int]) -> str:
    return (
        f"its leaves {list(leaves)} are frozen or unused in the outermost gradient, and hold None; "
        "jaxtap.grad_with_taps gives them an adjoint"
    )


def without_values(leaves: Sequence[int]) -> str:
    return (
        f"the backward pass does not reach its leaves {list(leaves)}, so a reducer that asks for `adjoint` cannot run "
        "on them there, and they hold None; name each with jaxtap.tap"
    )


NO_GRADIENT = (
    "the reducer asks for `adjoint`, but this call differentiates nothing; wrap a function that calls jax.grad, or "
    "use jaxtap.grad_with_taps(loss)"
)

FROZEN_OUTSIDE = (
    "it does not depend on what is differentiated, so JAX computes no adjoint for it; leave it out with `where`, or "
    "use jaxtap.grad_with_taps"
)
UNUSED_OUTSIDE = (
    "the differentiated result does not depend on it, so JAX computes no adjoint for it; leave it out with `where`, or "
    "use jaxtap.grad_with_taps"
)
NO_OUTER_GRADIENT = (
    "no gradient is taken around it; stream a function that calls jax.grad, take jax.grad of the streamed function, "
    "or leave the site out with `where`"
)

REDUCER_FAILS = "the reducer fails on it, as a mask of the batch would; name it in `capture` to see the error"

# Its tangent.
OUTSIDE_JVP = "it lies outside every jvp and jacfwd that the function takes"
NO_TANGENT = (
    "the function's own jvp does not compute it: the value does not depend on what is differentiated, or a custom "
    "derivative rule bypasses it; jax.linearize records no tangents, so use jax.jvp"
)
UNCLEAR_JVPS = (
    "it lies within several differentiations, and jaxtap cannot tell which its tangent belongs to; wrap a function "
    "that takes one jvp"
)


# Edits.
EDIT_BYPASSED = (
    "it is inside a function with a custom derivative, which would ignore the edit; patch that function's result, or "
    "in a diffrax solve pass adjoint=diffrax.DirectAdjoint()"
)
NOT_REACHED = "the function's own backward pass does not reach it"
EDIT_ONLY_INNER = "only an inner gradient reaches it; to edit that one, patch the function that takes it"
NO_ARRAY = "its value holds no array, or only constants that jaxtap cannot replace; name it with jaxtap.tap"
NO_ADJOINT = "its value is not floating point, so it has no adjoint"
RULE_UNDER_VMAP = "a vmap batched it before jaxtap could see it; patch inside that vmap"
TWO_RULES = "two patterns give it a rule; keep one"
OPEN_EDIT_STEPS = "its while_loop has no fixed length; give `steps` as indices from its start, or a slice with a stop"
CLOSED_OVER_BY_RULE = (
    "an array from the site or its edit is used after their trace has ended, as by a custom rule that closes over it; "
    "pass that array to the custom function as an argument, and to a backward rule as a residual"
)
TRACES_DIFFERENTLY = (
    "an edit under the function's own gradient takes a second trace, and the site was not the same in that; patch the "
    "loss, and differentiate the patched loss"
)


def edit_repeated(twin: str) -> str:
    return (
        f"its jaxpr is evaluated at {twin!r} too, and under the function's own gradient the two cannot be told apart; "
        "give both the same edit, or patch the loss and differentiate the patched loss"
    )


# What an edit reads.
READS_LATER = "it has not run yet; capture it first with jaxtap.transform, and close over the value"
READS_OTHER_BRANCH = "it is in a branch that the edited site is not in; read a site outside the cond"
READS_REPEATED = "its jaxpr is evaluated several times, and those calls cannot be told apart; read another site"
READS_BYPASSED = "it reads a site in a function with a custom derivative, whose rule ignores that use; read another"
READS_IN_NESTED_GRADIENTS = (
    "the edit asks for values of the forward pass, and its site is in nested derivatives; use a `backward` rule"
)
BATCHED_BY_AN_EDIT = "an edit has made it differ between the examples of a vmap; put that vmap outside jaxtap.patch"


def reads_from_ended(construct: str) -> str:
    return f"it is in a {construct} that has ended, and exists only there; tap the result of that"
