"""`costs`, against formulas, XLA's count and JAX's own list of saved residuals. Nothing here runs a model."""

import dataclasses
import functools
import pickle

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src.ad_checkpoint import saved_residuals
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import pallas as pl
from jax.experimental.ode import odeint
from jax.sharding import PartitionSpec as P

import jaxtap


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


W, H, STACK = f32(16, 16), f32(8, 16), f32(3, 16, 16)
PRODUCT, ACTIVATION, WEIGHT = 2 * 8 * 16 * 16, 8 * 16 * 4, 16 * 16 * 4
POLICIES = jax.checkpoint_policies


def flops(cost):
    return cost.flops, cost.backward_flops, cost.recomputed_flops


def by_xla(fn, *args):
    with jax.default_device("cpu"):  # A GPU's compiler gives no count for a lowered program.
        return jax.jit(fn).lower(*args).cost_analysis()["flops"]


def saved_by_jax(loss, *args):
    """The bytes of the residuals that are computed, if the first argument is differentiated."""
    first, *rest = jax.tree.map(lambda shape: np.zeros(shape.shape, shape.dtype), args)
    residuals = saved_residuals(lambda first, rest: loss(first, *lax.stop_gradient(rest)), first, rest)
    computed = [aval for aval, source in residuals if not source.startswith(("from ", "output of stop_gradient"))]
    return sum(aval.size * aval.dtype.itemsize for aval in computed)


def layer(w, h):
    with jax.named_scope("layer"):
        return jnp.tanh(h @ w)


def shapes_of(model, *args):
    return jax.eval_shape(model.init, jax.random.key(0), *args)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        x = x + checkpoint_name(nn.MultiHeadDotProductAttention(2, name="attn")(nn.LayerNorm()(x)), "mixed")
        hidden = nn.gelu(nn.Dense(4 * x.shape[-1], name="up")(x))
        return x + nn.Dense(x.shape[-1], name="down")(hidden), None


class Transformer(nn.Module):
    block: type = Block
    is_scanned: bool = False

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(x.shape[-1], name="embed")(x)
        if self.is_scanned:
            scanned = nn.scan(self.block, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
            return jnp.sum(scanned(name="blocks")(x, None)[0] ** 2)
        for index in range(2):
            x, _ = self.block(name=f"block{index}")(x, None)
        return jnp.sum(x**2)


# FLOPs.


def test_a_transformer_has_the_flops_of_the_formulas_and_of_xla():
    batch, tokens, width = 2, 64, 512
    model, x = Transformer(), f32(batch, tokens, width)
    step, variables = jax.value_and_grad(model.apply), shapes_of(model, x)
    costs = jaxtap.costs(step)(variables, x)
    attention = 8 * batch * tokens * width**2 + 4 * batch * tokens**2 * width
    assert flops(costs["block1/attn"]) == (attention, 2 * attention, 0)
    assert costs["block0"].flops == attention + 16 * batch * tokens * width**2
    assert sum(flops(costs.total)) == pytest.approx(by_xla(step, variables, x), rel=0.02)
    assert costs.total.weight_bytes == 4 * sum(leaf.size for leaf in jax.tree.leaves(variables))


@pytest.mark.parametrize(
    "options",
    [
        {"padding": "SAME"},
        {"window_strides": (2, 3), "padding": ((2, 1), (-1, 3))},
        {"feature_group_count": 2},
        {"batch_group_count": 2},
        {"lhs_dilation": (2, 3), "padding": ((2, 2), (1, 0))},
        {"lhs_dilation": (2, 4), "rhs_dilation": (3, 2), "window_strides": (2, 3)},
    ],
    ids=str,
)
def test_a_convolution_and_its_gradients_have_the_flops_that_xla_counts(options):
    options = {"window_strides": (1, 1), "padding": ((0, 0), (0, 0)), **options}
    convolve = functools.partial(lax.conv_general_dilated, **options)
    args = f32(2, 4, 9, 11), f32(6, 4 // options.get("feature_group_count", 1), 3, 2)
    total = jaxtap.costs(jax.grad(lambda *args: convolve(*args).sum(), (0, 1)))(*args).total
    expected = by_xla(convolve, *args)
    assert flops(total) == (expected, 2 * expected, 0)


def test_a_transposed_convolution_counts_each_pixel_once_for_each_weight():
    model, x = nn.ConvTranspose(6, (3, 3), strides=(2, 2), padding="VALID"), f32(2, 5, 5, 4)
    assert jaxtap.costs(model.apply)(shapes_of(model, x), x).total.flops == 2 * (2 * 5 * 5) * (3 * 3 * 4 * 6)


def test_a_ragged_product_counts_each_row_for_one_expert():
    loss = lambda x, experts, sizes: lax.ragged_dot(x, experts, sizes).sum()
    costs = jaxtap.costs(jax.grad(loss, (0, 1)))(H, STACK, jax.ShapeDtypeStruct((3,), jnp.int32))
    assert flops(costs.total) == (PRODUCT, 2 * PRODUCT, 0)


def test_jaxs_own_attention_with_shared_keys():
    q, k = f32(2, 8, 4, 16), f32(2, 12, 2, 16)
    assert jaxtap.costs(jax.nn.dot_product_attention)(q, k, k).total.flops == 4 * 2 * 4 * 8 * 12 * 16


def test_an_op_within_a_vmap_of_jaxs_own_counts_for_all_heads():
    costs = jaxtap.costs(jax.nn.dot_product_attention, where="@dot_general")(f32(1, 3, 4, 5), *[f32(1, 7, 2, 5)] * 2)
    assert [cost.flops for cost in costs.values()] == [2 * 4 * 3 * 7 * 5] * 2


def test_a_custom_backward_rule_counts_for_its_site():
    @jax.custom_vjp
    def product(w, h):
        return h @ w

    product.defvjp(lambda w, h: (product(w, h), (w, jnp.sin(h))), lambda saved, g: (saved[1].T @ (g @ saved[0]), None))
    costs = jaxtap.costs(jax.grad(lambda w, h: jax.named_scope("site")(product)(w, h).sum()))(W, H)
    assert costs["site"] == jaxtap.Cost(PRODUCT, 2 * PRODUCT, 0, ACTIVATION, 0)


def test_the_gradient_of_a_penalty_is_part_of_the_forward_pass():
    penalty = lambda w, h: jnp.sum(jax.grad(lambda h: layer(w, h).sum())(h) ** 2)
    costs = jaxtap.costs(jax.grad(penalty))(W, H)
    assert flops(costs["layer"]) == (2 * PRODUCT, 3 * PRODUCT, 0)
    assert costs.total.saved_bytes == saved_by_jax(penalty, W, H)


def test_remat_within_a_penalty_recomputes_once_for_each_gradient():
    penalty = lambda w, h: jnp.sum(jax.grad(lambda h: jax.checkpoint(layer)(w, h).sum())(h) ** 2)
    assert flops(jaxtap.costs(jax.grad(penalty))(W, H).total) == (2 * PRODUCT, 3 * PRODUCT, 2 * PRODUCT)


def test_a_forward_derivative_around_a_gradient_leaves_the_passes_as_they_are():
    curvature = lambda w, h: jax.jvp(lambda w: jax.grad(lambda w: layer(w, h).sum())(w), (w,), (w,))
    assert flops(jaxtap.costs(curvature)(W, H).total) == (2 * PRODUCT, 2 * PRODUCT, 0)


# Saved bytes and `remat`.


@pytest.mark.parametrize("is_scanned", [False, True], ids=["unrolled", "scanned"])
@pytest.mark.parametrize(
    ("policy", "products_again"),
    [
        (None, ()),
        (POLICIES.everything_saveable, ()),
        (POLICIES.dots_saveable, ()),
        (POLICIES.dots_with_no_batch_dims_saveable, ("scores",)),
        (POLICIES.save_only_these_names("mixed"), ("scores", "qkv", "up")),
        (POLICIES.nothing_saveable, ("scores", "qkv", "out", "up")),
    ],
    ids=["none", "everything", "dots", "unbatched dots", "names", "nothing"],
)
def test_each_policy_saves_what_jax_says(policy, products_again, is_scanned):
    model, x = Transformer(nn.remat(Block, policy=policy) if policy else Block, is_scanned), f32(1, 8, 16)
    variables = shapes_of(model, x)
    total = jaxtap.costs(jax.grad(model.apply))(variables, x).total
    products = {"scores": 4 * 8 * 8 * 16, "qkv": 3 * PRODUCT, "out": PRODUCT, "up": 4 * PRODUCT, "down": 4 * PRODUCT}
    blocks, again = 2 * sum(products.values()), 2 * sum(map(products.get, products_again))
    assert flops(total) == (PRODUCT + blocks, PRODUCT + 2 * blocks, again)
    assert total.saved_bytes == saved_by_jax(model.apply, variables, x)


def scanned(step):
    return lambda stack, h: lax.scan(lambda h, w: (step(w, h), None), h, stack)[0]


def twice(step):
    return lambda stack, h: step(stack[1], step(stack[0], h))


LAYOUTS = {
    "jit": twice(jax.jit(layer)),
    "scan": scanned(layer),
    "scan of remat": scanned(jax.checkpoint(layer)),
    "remat of scan": jax.checkpoint(scanned(layer)),
    "nested remat": jax.checkpoint(twice(jax.checkpoint(layer))),
    "nested scans": lambda stack, h: scanned(jax.checkpoint(scanned(layer)))(stack[:, None], h),
    "vmap": lambda stack, h: jax.vmap(layer, (0, None))(stack, h),
    "cast in a scan": lambda stack, h: lax.fori_loop(0, 4, lambda _, h: layer(stack[0] * 2, h), h),
    "dropout": scanned(lambda w, h: jnp.where(jax.random.bernoulli(jax.random.key(0), 0.5, h.shape), layer(w, h), 0)),
}


@pytest.mark.parametrize("model", LAYOUTS.values(), ids=LAYOUTS)
def test_saved_bytes_are_jaxs_in_each_construct(model):
    loss = lambda stack, h: jnp.sum(model(stack, h) ** 2)
    assert jaxtap.costs(jax.jit(jax.grad(loss)))(STACK, H).total.saved_bytes == saved_by_jax(loss, STACK, H)


def test_a_saved_carry_is_charged_to_the_site_that_computes_it():
    costs = jaxtap.costs(jax.grad(lambda *args: scanned(jax.checkpoint(layer))(*args).sum()))(STACK, H)
    assert costs["layer"] == costs["scan"] == jaxtap.Cost(3 * PRODUCT, 6 * PRODUCT, 3 * PRODUCT, 3 * ACTIVATION, 0)


@pytest.mark.parametrize("kind", ["custom_jvp", "custom_vjp"])
def test_a_custom_call_that_no_step_changes_is_computed_and_saved_once(kind):
    prepare = getattr(jax, kind)(lambda h: layer(h.T @ h, h.T @ h))
    if kind == "custom_jvp":
        prepare.defjvp(lambda primals, tangents: (prepare(*primals), jnp.zeros((16, 16))))
    else:
        prepare.defvjp(lambda h: (prepare(h), None), lambda _, g: (None,))
    loss = lambda h, frozen: lax.fori_loop(0, 5, lambda _, h: h @ prepare(frozen), h).sum()
    costs = jaxtap.costs(jax.grad(loss))(H, H)
    assert costs["layer"] == jaxtap.Cost(2 * PRODUCT, 0, 0, WEIGHT)
    assert costs.total == jaxtap.Cost(9 * PRODUCT, 5 * PRODUCT, 0, saved_by_jax(loss, H, H))


def test_what_is_computed_before_the_gradient_is_not_saved_by_it():
    step = lambda w, h: jax.grad(lambda w, h: (h @ w).sum())(2 * w, jnp.sin(h))
    assert jaxtap.costs(step)(W, H).total == jaxtap.Cost(PRODUCT, PRODUCT)


# Loops, branches and devices.


def test_a_gradient_in_a_loop_over_microbatches_counts_each():
    gradient = jax.grad(lambda w, h: layer(w, h).sum())
    one = jaxtap.costs(gradient)(W, H)["layer"]
    all_five = jaxtap.costs(lambda w, hs: lax.map(functools.partial(gradient, w), hs))(W, f32(5, 8, 16))["layer"]
    assert dataclasses.astuple(all_five) == tuple(5 * count for count in dataclasses.astuple(one))
    assert one.saved_bytes > 0


def test_each_shard_counts_and_a_replicated_weight_only_once():
    model, mesh = nn.Dense(16, use_bias=False), jax.sharding.Mesh(jax.devices()[:4], "data")
    sharded = jax.shard_map(
        lambda variables, h: jnp.sin(model.apply(variables, h)),
        mesh=mesh,
        in_specs=(P(), P("data")),
        out_specs=P("data"),
    )
    costs = jaxtap.costs(jax.grad(lambda *args: sharded(*args).sum()))(shapes_of(model, H), H)
    assert costs.total == jaxtap.Cost(PRODUCT, PRODUCT, 0, ACTIVATION, WEIGHT)


def test_each_site_takes_the_dearest_branch_within_it():
    @jax.named_scope("dear")
    def dear(w, h):
        return jnp.sin(jnp.sin(h @ w) @ w)

    @jax.named_scope("either")
    def loss(w, h):
        return lax.cond(h[0, 0] > 0, jax.named_scope("cheap")(lambda w, h: jnp.sin(h[:4] @ w).sum()), dear_sum, w, h)

    dear_sum = lambda w, h: dear(w, h).sum()
    costs = jaxtap.costs(jax.grad(loss))(W, H)
    assert costs["dear"] == jaxtap.Cost(2 * PRODUCT, 3 * PRODUCT, 0, 3 * ACTIVATION)
    assert costs["cheap"] == jaxtap.Cost(PRODUCT // 2, PRODUCT // 2, 0, ACTIVATION)
    assert costs.total == costs["either"]
    assert flops(costs.total) == flops(costs["dear"])
    assert costs.total.saved_bytes == 3 * ACTIVATION + 4  # The index of the branch is saved too.


def iterate(w, h):
    return lax.while_loop(lambda h: h.sum() < 1, functools.partial(layer, w), h)


def two_loops(w, h):
    h = jax.named_scope("first")(iterate)(w, h)
    return jax.named_scope("second")(iterate)(w, jax.named_scope("between")(jnp.matmul)(h, w))


def test_max_steps_may_name_loops_and_the_others_give_lower_bounds():
    assert jaxtap.costs(two_loops, max_steps={"first/while": 2, "second/while": 5})(W, H).total.flops == 8 * PRODUCT
    with pytest.warns(jaxtap.JaxtapWarning, match="'second/while'.*max_steps"):
        costs = jaxtap.costs(two_loops, max_steps={"first/while": 2})(W, H)
    assert {path: list(reasons) for path, reasons in costs.skipped.items()} == {"second/while": ["flops"]}
    marked = [line.strip("│├└ ").split()[0] for line in str(costs).splitlines() if " ≥ " in line]
    assert marked == ["second", "layer", "while", "total"]
    with pytest.raises(jaxtap.NoMatchError, match="third"):
        jaxtap.costs(two_loops, max_steps={"third/while": 2})(W, H)
    with pytest.raises(ValueError, match="positive integer"):
        jaxtap.costs(two_loops, max_steps=0)


def test_a_loop_without_a_cost_needs_no_length():
    assert not jaxtap.costs(lambda a: jax.random.gamma(jax.random.key(0), a))(H).skipped


@pytest.mark.parametrize("tangent_of", [jax.jvp, lambda fn, xs, dots: jax.linearize(fn, *xs)[0]], ids=["jvp", "primal"])
def test_a_differentiated_while_loop_is_counted_once(tangent_of):
    costs = jaxtap.costs(lambda w, h: tangent_of(functools.partial(iterate, w), (h,), (h,)), max_steps=3)(W, H)
    assert costs["layer"].flops == (6 if tangent_of is jax.jvp else 3) * PRODUCT


def test_a_site_in_an_implicit_solver_adds_nothing():
    def loss(scope, w, h):
        solve = scope(lambda _, b: b @ w)
        return jnp.sum(lax.custom_linear_solve(lambda x: 2 * x, h, solve, symmetric=True) ** 2)

    for scope in (lambda fn: fn, jax.named_scope("solve")):
        assert flops(jaxtap.costs(jax.grad(functools.partial(loss, scope), 1))(W, H).total) == (PRODUCT, PRODUCT, 0)


def test_a_body_that_cannot_be_tapped_is_still_counted():
    costs = jaxtap.costs(jax.custom_batching.sequential_vmap(layer))(W, H)
    assert costs["layer"].flops == costs.total.flops == PRODUCT


def pallas(estimate, w, h):
    def kernel(w, h, out):
        out[...] = h[...] @ w[...]

    return pl.pallas_call(kernel, H, cost_estimate=estimate)(w, h)


def test_a_kernel_counts_with_its_own_estimate():
    fused = functools.partial(pallas, pl.CostEstimate(flops=1000, transcendentals=0, bytes_accessed=0))
    assert jaxtap.costs(scanned(jax.named_scope("fused")(fused)))(STACK, H)["fused"].flops == 3000


foreign_p = jax.extend.core.Primitive("foreign")
foreign_p.def_abstract_eval(lambda w, h: h)
KERNELS = {
    "pallas_call": functools.partial(pallas, None),
    "ffi_call": lambda w, h: jax.ffi.ffi_call("product", H)(w, h),
    "pure_callback": lambda w, h: jax.pure_callback(np.matmul, H, h, w),
    "foreign": foreign_p.bind,
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_without_an_estimate_is_skipped(name):
    with pytest.warns(jaxtap.JaxtapWarning, match=f"'fused': {name}"):
        costs = jaxtap.costs(lambda w, h: layer(w, jax.named_scope("fused")(KERNELS[name])(w, h)))(W, H)
    assert list(costs.skipped) == ["fused"]
    assert [line.split()[0] for line in str(costs).splitlines() if " ≥ " in line] == ["fused", "total"]


def test_a_check_of_equinox_is_no_kernel():
    assert not jaxtap.costs(lambda h: eqx.error_if(h, h.sum() < 0, "negative"))(H).skipped


# Weights.


class Tied(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed, cell = nn.Embed(10, 16, name="embed"), nn.Dense(16, use_bias=False, name="cell")
        x = nn.BatchNorm(use_running_average=True, use_bias=False, name="norm")(embed(tokens))
        return embed.attend(cell(cell(x))) + x @ embed.embedding.T


def test_a_weight_counts_once_however_often_it_is_used():
    tokens = jax.ShapeDtypeStruct((8,), jnp.int32)
    shapes = shapes_of(Tied(), tokens)
    arrays = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    for variables in (shapes, arrays, jax.device_put(arrays)):
        costs = jaxtap.costs(lambda variables, tokens: [Tied().apply(variables, tokens) for _ in "ab"])(
            variables, tokens
        )
        assert costs["Tied#0/cell#0"].weight_bytes == costs["Tied#1/cell#1"].weight_bytes == WEIGHT
        assert costs.total.weight_bytes == costs["Tied#0"].weight_bytes == WEIGHT + 4 * (160 + 16)


def dense(w, h):
    return nn.Dense(16, use_bias=False).apply({"params": {"kernel": w}}, h)


STORAGES = {
    "recurrent": (lambda stack, h: lax.fori_loop(0, 5, lambda _, h: dense(stack[0], h), h), 1, 1),
    "indexed": (lambda stack, h: lax.fori_loop(0, 3, lambda i, h: dense(stack[i], h), h), 3, 3),
    "sliced twice": (lambda stack, h: twice(dense)(stack, twice(dense)(stack, h)), 1, 2),
    "cast": (scanned(lambda w, h: dense(w.astype(jnp.bfloat16), h)), 3, 3),
    "beside a larger": (lambda stack, h: dense(lax.optimization_barrier((stack, stack[0]))[1], h), 1, 1),
    "computed": (scanned(lambda w, h: dense(w * 2, h)), 3, 3),
    "added": (scanned(lambda w, h: dense(jnp.eye(16) + w, h)), 3, 3),
    "ensemble": (lambda stack, h: jax.vmap(dense, (0, None))(stack, h), 3, 3),
    "branch": (lambda stack, h: jax.vmap(lambda h: lax.cond(h[0] > 0, dense, lambda _, h: h, stack[0], h))(h), 1, 1),
    "trained": (lambda stack, h: lax.scan(lambda w, _: (w - dense(w, h).sum(), None), stack[0], length=5), 1, 1),
}


@pytest.mark.parametrize(("model", "first", "total"), STORAGES.values(), ids=STORAGES)
def test_weights_count_as_they_are_stored(model, first, total):
    costs = jaxtap.costs(model, where=nn.Dense)(STACK, H)
    assert (next(iter(costs.values())).weight_bytes, costs.total.weight_bytes) == (first * WEIGHT, total * WEIGHT)


def test_weights_that_the_function_makes_and_trains_count_once():
    import optax

    model, optimizer = nn.Dense(16), optax.sgd(0.1)

    def train(scale, h):
        def step(variables, _=None):
            gradient = jax.grad(lambda variables: jnp.sin(model.apply(variables, h)).sum())(variables)
            return optax.apply_updates(variables, optimizer.update(gradient, optimizer.init(variables))[0]), None

        variables, _ = lax.scan(step, {"params": {"kernel": scale * jnp.eye(16), "bias": jnp.zeros(16)}}, length=3)
        return model.apply(step(variables)[0], h)

    assert jaxtap.costs(train)(f32(), H).total.weight_bytes == WEIGHT + 16 * 4
    assert jaxtap.costs(jax.vmap(train, (0, None)))(f32(5), H).total.weight_bytes == 5 * (WEIGHT + 16 * 4)


def test_a_normalized_weight_is_not_counted_beside_its_source():
    model = nn.WeightNorm(nn.Dense(16, use_bias=False))
    assert jaxtap.costs(model.apply)(shapes_of(model, H), H).total.weight_bytes == WEIGHT + 16 * 4


@pytest.mark.parametrize(("argnums", "weight_bytes"), [(0, 3 * 4), ((0, 1), (3 + 5) * 4)])
def test_another_variable_is_a_weight_if_it_is_differentiated(argnums, weight_bytes):
    calls = []

    class Scaled(nn.Module):
        @nn.compact
        def __call__(self):
            calls.append(1)
            return self.param("w", nn.initializers.ones, 3).sum() * self.get_variable("extra", "scale").sum()

    loss = lambda w, scale: Scaled().apply({"params": {"w": w}, "extra": {"scale": scale}})
    assert jaxtap.costs(jax.grad(loss, argnums))(f32(3), f32(5))["Scaled"].weight_bytes == weight_bytes
    assert len(calls) == 1


def test_an_nnx_training_step_is_counted_and_changes_nothing():
    import optax
    from flax import nnx

    model = nnx.Sequential(nnx.Linear(16, 16, use_bias=False, rngs=nnx.Rngs(0)), jnp.sin)
    optimizer, before = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param), model.layers[0].kernel[...]

    @nnx.jit
    def step(model, optimizer, h):
        optimizer.update(model, nnx.grad(lambda model: model(h).sum())(model))

    assert jaxtap.costs(step)(model, optimizer, H)["Sequential"] == jaxtap.Cost(PRODUCT, PRODUCT, 0, ACTIVATION, WEIGHT)
    assert model.layers[0].kernel[...] is before


def test_a_haiku_model_counts_the_weights_that_its_function_reads_itself():
    import haiku as hk

    @hk.transform
    def model(tokens):
        embed = hk.Embed(16, 16)
        x = hk.layer_stack(3)(lambda x: hk.remat(hk.Linear(16, with_bias=False))(x))(embed(tokens))
        return jnp.sum(x @ embed.embeddings.T * hk.get_parameter("scale", (16,), init=jnp.ones))

    tokens = jax.ShapeDtypeStruct((8,), jnp.int32)
    total = jaxtap.costs(jax.grad(model.apply))(shapes_of(model, tokens), None, tokens).total
    assert (*flops(total), total.weight_bytes) == (4 * PRODUCT, 8 * PRODUCT, 0, 4 * WEIGHT + 16 * 4)


def test_an_equinox_model_as_shapes():
    model = eqx.filter_eval_shape(
        eqx.nn.MLP, 16, 16, 16, 1, use_bias=False, use_final_bias=False, key=jax.random.key(0)
    )
    costs = jaxtap.costs(eqx.filter_grad(lambda model, h: jax.vmap(model)(h).sum()))(model, H)
    assert (*flops(costs["MLP"]), costs["MLP"].weight_bytes) == (2 * PRODUCT, 3 * PRODUCT, 0, 2 * WEIGHT)


# Sites and the result.


def test_ops_and_calls_have_costs_and_the_total_is_that_of_the_function():
    loss = lambda stack, h: twice(layer)(stack, h).sum()
    for where in ("@dot_general", "layer()"):
        costs = jaxtap.costs(jax.grad(loss), where=where)(STACK, H)
        assert list(map(flops, costs.values())) == [(PRODUCT, PRODUCT, 0), (PRODUCT, 2 * PRODUCT, 0)]
    assert jaxtap.costs(loss, where="layer#0")(STACK, H).total.flops == 2 * PRODUCT


def test_a_jitted_function_that_is_called_twice_has_two_costs():
    costs = jaxtap.costs(jax.grad(lambda *args: twice(jax.jit(layer))(*args).sum()))(STACK, H)
    assert {path: cost.flops for path, cost in costs.items()} == {"layer#0": PRODUCT, "layer#1": PRODUCT}


def test_a_jaxpr_that_is_evaluated_twice_has_two_costs_or_is_skipped():
    def loss(w, h, between):
        traced = jax.make_jaxpr(dense)(w, h)
        evaluate = lambda h: jax.core.eval_jaxpr(traced.jaxpr, traced.consts, w, h)[0]
        return evaluate(between(evaluate(h))).sum()

    costs = jaxtap.costs(jax.grad(loss))(W, H, jnp.sin)
    assert list(map(flops, costs.values())) == [(PRODUCT, PRODUCT, 0), (PRODUCT, 2 * PRODUCT, 0)]
    with pytest.warns(jaxtap.JaxtapWarning, match="'Dense#0', 'Dense#1'"):
        costs = jaxtap.costs(jax.grad(loss))(W, H, lax.stop_gradient)
    assert (list(costs), flops(costs.total)) == ([], (2 * PRODUCT, PRODUCT, 0))


def test_a_backward_rule_may_evaluate_and_differentiate_one_jaxpr_by_turns():
    loss = lambda w, h: odeint(lambda h, _, w: layer(w, h), h, jnp.arange(2.0), w).sum()
    costs = jaxtap.costs(jax.grad(loss), where="backward/layer*", max_steps=1)(W, H)
    # It evaluates the layer, and then takes its gradient twice to choose a step size, and six times in a step.
    assert [cost.backward_flops // PRODUCT for cost in costs.values()] == [1, 3, 3, 18]


def test_a_scope_within_a_kernel_is_skipped_and_not_given_zeros():
    def kernel(w, h, out):
        out[...] = layer(w[...], h[...])

    estimate = pl.CostEstimate(flops=1000, transcendentals=0, bytes_accessed=0)
    with pytest.warns(jaxtap.JaxtapWarning, match="'layer'.*pallas_call"):
        costs = jaxtap.costs(pl.pallas_call(kernel, H, cost_estimate=estimate))(W, H)
    assert (list(costs), costs.total.flops) == ([], 1000)


def test_the_result_is_a_read_only_mapping_that_can_be_stored():
    costs = jaxtap.costs(two_loops, max_steps=1)(W, H)
    assert ("between" in costs, "layer" in costs, costs["second/layer"].flops) == (True, False, PRODUCT)
    with pytest.raises(KeyError, match="several paths"):
        costs["layer"]
    with pytest.raises(TypeError):
        costs["between"] = jaxtap.Cost()
    assert str(pickle.loads(pickle.dumps(costs))) == str(costs)


def test_a_symbolic_size_is_refused():
    with pytest.raises(ValueError, match="symbolic"):
        jaxtap.costs(layer)(W, f32(*jax.export.symbolic_shape("n, 16")))


def test_seventy_billion_weights_are_costed_without_an_array():
    width, tokens = 8192, 4096
    layers = nn.scan(nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=87)()
    x = f32(1, tokens, width)
    variables, before = shapes_of(layers, x, None), set(map(id, jax.live_arrays()))
    with jax.transfer_guard("disallow_explicit"):
        total = jaxtap.costs(jax.grad(lambda variables, x: layers.apply(variables, x, None)[0].sum()))(
            variables, x
        ).total
    assert total.weight_bytes == 4 * sum(leaf.size for leaf in jax.tree.leaves(variables)) > 4 * 70e9
    assert total.flops == 87 * (24 * tokens * width**2 + 4 * tokens**2 * width)
    assert set(map(id, jax.live_arrays())) <= before
