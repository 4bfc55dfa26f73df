"""NNX modules: attribute paths, the NNX transforms, and state that reaches the caller."""

import concurrent.futures
import functools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.errors import TraceContextError
from models import (
    MLP,
    ONE_THREE_TWO,
    ONE_TWO,
    XS,
    Mlp,
    W,
    X,
    assert_close,
    assert_taps,
    checking_leaks,
    energy,
    layer,
    mixed_sites_answer,
    mixed_sites_loss,
    stack,
    values_and_adjoints,
    zeros_added,
)
from nnx_models import Affine, Pair, pair_answer, probed_pair
from test_custom_derivatives import quantize

import jaxtap
from jaxtap import tap

PAIR_PATHS = ["Pair/first", "Pair/second", "Pair"]


def loss(model, x):
    return energy(model(x))


class Noisy(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.affine = Affine(0)
        self.norm = nnx.BatchNorm(3, momentum=0.5, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.drop(self.norm(self.affine(x)))


class Counter(nnx.Module):
    def __init__(self):
        self.count = nnx.Variable(jnp.float32(0))

    def __call__(self, x):
        self.count[...] += 1
        return x * self.count[...]


class Outer(nnx.Module):
    """Calls `inner` as `how` says."""

    def __init__(self, inner, how):
        self.inner, self.how = inner, how

    def __call__(self, x):
        return self.how(self.inner, x)


def call(model, x):
    return model(x)


def numbers(*nodes):
    def plain(leaf):
        return jax.random.key_data(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf

    return [plain(leaf) for leaf in jax.tree.leaves(nnx.state(nodes))]


@pytest.mark.parametrize(
    "run",
    [
        lambda model: jaxtap.transform(model)(X),
        lambda model: jaxtap.transform(model.__call__)(X),
        lambda model: jaxtap.transform(call)(model, X),
        lambda model: jaxtap.transform(call)(x=X, model=model),
        lambda model: jaxtap.transform(lambda d: d["models"][0](X))({"models": [model]}),
        lambda model: jaxtap.transform(functools.partial(call, model))(X),
        lambda model: nnx.jit(jaxtap.transform(call))(model, X),
        lambda model: jaxtap.transform(nnx.jit(call))(model, X),
    ],
    ids=["module", "method", "argument", "keyword", "nested", "partial", "in_jit", "around_jit"],
)
def test_batch_statistics_and_rng_counts_reach_the_caller(run):
    model, twin = Noisy(), Noisy()
    for _ in range(2):
        y, taps = run(model)
        assert_close(y, twin(X), 1e-4)
        assert_close(taps.intermediates["Noisy/drop"], y)
    assert_close(numbers(model), numbers(twin))


def merged(model, x):
    return nnx.merge(*nnx.split(model))(x)


WAYS = {
    "plain": call,
    "jit": nnx.jit(call),
    "remat": nnx.remat(call),
    "jit_remat": nnx.jit(nnx.remat(call)),
    "tree_jit": nnx.jit(call, graph=False),
    "jax_jit": jax.jit(call),
    "jax_checkpoint": jax.checkpoint(call),
    "merge": merged,
    "clone": lambda model, x: nnx.clone(model)(x),
    "tree_map": lambda model, x: jax.tree.map(lambda p: p * 1, model)(x),
    "vmap": nnx.vmap(call, in_axes=(None, 0)),
    "cond": lambda model, x: nnx.cond(x.sum() < 99, call, lambda _, x: x, model, x),
}


@pytest.mark.parametrize("how", WAYS.values(), ids=WAYS)
def test_a_transformed_submodule_keeps_its_attribute_path(how):
    model = Outer(Pair(), how)
    _, taps = jaxtap.transform(nnx.grad(loss))(model, X)
    assert list(taps.intermediates) == ["Outer/inner/first", "Outer/inner/second", "Outer/inner", "Outer"]
    assert_taps(taps, pair_answer(model.inner))


@pytest.mark.parametrize("how", ["jit", "remat", "merge", "jax_jit"])
def test_siblings_that_share_one_transformed_function_keep_their_own_paths(how):
    class Two(nnx.Module):
        def __init__(self):
            self.left, self.right = Pair(1), Pair(5)

        def __call__(self, x):
            return WAYS[how](self.right, WAYS[how](self.left, x))

    model = Two()
    _, taps = jaxtap.transform(model, where="first")(X)
    expected = {"Two/left/first": model.left.first(X), "Two/right/first": model.right.first(model.left(X))}
    assert_close(dict(taps.intermediates), expected)


def test_layers_of_a_list_under_one_remat_keep_their_indices():
    class Tower(nnx.Module):
        def __init__(self):
            self.blocks = nnx.List([Affine(i) for i in range(3)])

        def __call__(self, x):
            step = nnx.remat(call)
            for block in self.blocks:
                x = step(block, x)
            return x

    def probed(probe):
        x = X
        for i, block in enumerate(model.blocks):
            x = probe(f"Tower/blocks/{i}", x @ block.w[...] + 0.25)
        return energy(x)

    model = Tower()
    assert_taps(jaxtap.grad_with_taps(loss)(model, X)[1], zeros_added(probed))


@pytest.mark.parametrize("gradient", [jaxtap.grad_with_taps, lambda f: jaxtap.transform(nnx.jit(nnx.grad(f)))])
@pytest.mark.parametrize("reverse", [False, True])
def test_scanned_layers_give_one_row_each(gradient, reverse):
    axes = {"in_axes": (0, nnx.Carry), "out_axes": nnx.Carry, "reverse": reverse}
    model = Outer(Pair(3, 4), nnx.scan(nnx.remat(call), **axes))

    def probed(probe):
        x = X
        for row in range(4)[:: -1 if reverse else 1]:
            x = probed_pair(probe, model.inner, x, row)
        return energy(x)

    expected = jax.tree.map(lambda rows: rows[:: -1 if reverse else 1], zeros_added(probed))
    if gradient is jaxtap.grad_with_taps:
        grads, taps = gradient(loss)(model, X)
        assert_close(taps.carries["Outer/scan"], expected[0]["second"])
        assert_close(taps.carry_adjoints["Outer/scan"], expected[1]["second"])
    else:
        grads, taps = jaxtap.transform(nnx.jit(nnx.grad(loss)), where=Affine)(model, X)
    assert "Outer/inner/first" in list(taps.intermediates)
    assert_taps(taps, expected)
    assert_close(grads, nnx.grad(loss)(model, X))


def test_an_ensemble_under_vmap_has_the_member_axis_first():
    model = Outer(Pair(3, 4), nnx.vmap(call, in_axes=(0, None), out_axes=2))
    _, taps = jaxtap.grad_with_taps(loss)(model, X)
    assert_taps(taps, zeros_added(lambda p: sum(energy(probed_pair(p, model.inner, X, i)) for i in range(4))))


def test_a_module_closed_over_by_a_plain_scan_is_seen():
    model = Outer(Pair(), lambda pair, x: jax.lax.scan(lambda h, _: (pair(h), None), x, length=2)[0])
    _, taps = jaxtap.grad_with_taps(loss)(model, X)
    inner = model.inner
    assert_taps(taps, zeros_added(lambda p: energy(probed_pair(p, inner, probed_pair(p, inner, X)))))
    assert "Outer/inner/first" in list(taps.adjoints)


def test_a_recurrent_layer_shows_its_cell_and_its_state():
    model, xs = nnx.RNN(nnx.LSTMCell(3, 2, rngs=nnx.Rngs(0))), XS.swapaxes(0, 1)
    state, rows = (jnp.zeros((2, 2)),) * 2, []
    for x in XS:
        state, _ = model.cell(state, x)
        rows.append(state)
    expected = tuple(map(np.stack, zip(*rows, strict=True)))
    _, taps = jaxtap.transform(model)(xs)
    assert_close(taps.intermediates["RNN/cell"][0], expected)
    assert_close(taps.carries["RNN/scan"], expected)


def test_a_model_merged_inside_the_function_has_attribute_paths():
    model = Pair()
    graph, state = nnx.split(model)
    step = jax.jit(jax.grad(lambda state: loss(nnx.merge(graph, state), X)))
    expected = step(state)
    grads, taps = jaxtap.transform(step)(state)
    assert list(taps.adjoints) == PAIR_PATHS
    assert_taps(taps, pair_answer(model))
    assert_close(grads, expected)


@pytest.mark.parametrize("wrap", [lambda f: f, nnx.jit, nnx.grad])
def test_a_submodule_called_directly_keeps_its_whole_path(wrap):
    model = Outer(Pair(), call)
    _, taps = jaxtap.transform(wrap(lambda m: m.inner.second(X).sum()))(model)
    assert_close(dict(taps.intermediates), {"Outer/inner/second": model.inner.second(X)})


def test_another_entry_method_is_a_suffix_and_a_helper_is_not():
    class Tied(nnx.Module):
        def __init__(self):
            self.embed, self.mix = nnx.Embed(5, 3, rngs=nnx.Rngs(0)), Affine(0)

        def hidden(self, tokens):
            return self.mix(self.embed(tokens))

        def __call__(self, tokens):
            return self.embed.attend(self.hidden(tokens))

    model, tokens = Tied(), jnp.array([1, 4])
    y, taps = jaxtap.transform(model)(tokens)
    assert list(taps.intermediates) == ["Tied/embed", "Tied/mix", "Tied/embed.attend", "Tied"]
    assert_close(taps.intermediates["embed.attend"], y)
    _, taps = jaxtap.transform(model.hidden)(tokens)
    assert list(taps.intermediates) == ["Tied.hidden/embed", "Tied.hidden/mix", "Tied.hidden"]


def test_a_shared_module_takes_its_first_path_and_each_call_has_its_own_adjoint():
    model = Pair()
    model.second = model.first
    grads, taps = jaxtap.grad_with_taps(loss)(model, X)
    assert list(taps.adjoints) == ["Pair/first#0", "Pair/first#1", "Pair"]
    assert_close(list(taps.adjoints.values())[:2], [pair_answer(model)[1][name] for name in ("first", "second")])
    assert_close(grads, nnx.grad(loss)(model, X))


def test_containers_add_their_keys_to_the_path():
    class Heads(nnx.Module):
        def __init__(self):
            self.heads = nnx.Dict(b=Affine(0), a=nnx.Sequential(Affine(1), jnp.tanh, Affine(2)))
            self.extra = nnx.data({"pair": (Affine(3), Affine(4))})

        def __call__(self, x):
            return self.extra["pair"][1](self.heads["a"](self.heads["b"](x)))

    assert [site.path for site in jaxtap.sites(Heads(), where=Affine)(X)] == [
        "Heads/heads/b",
        "Heads/heads/a/layers/0",
        "Heads/heads/a/layers/2",
        "Heads/extra/pair/1",
    ]


def test_two_models_of_one_class_are_told_apart():
    student, teacher = Pair(1), Pair(5)
    _, taps = jaxtap.grad_with_taps(lambda a, b: energy(a(X)) + 2 * energy(b(X)), where="first")(student, teacher)
    expected = {"Pair#0/first": pair_answer(student)[1]["first"], "Pair#1/first": 2 * pair_answer(teacher)[1]["first"]}
    assert_close(dict(taps.adjoints), expected)


def test_a_call_to_super_is_one_site():
    class Doubled(Affine):
        def __call__(self, x):
            return 2 * super().__call__(x)

    y, taps = jaxtap.transform(Doubled(0))(X)
    assert_close(dict(taps.intermediates), {"Doubled": 2 * Affine(0)(X)})
    assert_close(y, 2 * Affine(0)(X))


@pytest.mark.parametrize("decorator", [nnx.jit, nnx.remat, nnx.vmap(in_axes=(None, 0))], ids=["jit", "remat", "vmap"])
def test_a_decorated_call_method_is_one_site(decorator):
    class Decorated(Pair):
        @decorator
        def __call__(self, x):
            return self.second(jnp.tanh(self.first(x)))

    model = Decorated()
    _, taps = jaxtap.grad_with_taps(loss)(model, X)
    assert list(taps.adjoints) == ["Decorated/first", "Decorated/second", "Decorated"]
    assert_taps(taps, pair_answer(model))


def test_a_bound_method_that_was_stored_before_the_call_is_reported_and_its_submodules_are_seen():
    model = Pair()
    forward = model.__call__
    with pytest.warns(jaxtap.JaxtapWarning, match="bound before"):
        y, taps = jaxtap.transform(lambda x: forward(x))(X)
    assert_close(dict(taps.intermediates), {"Pair/first": model.first(X), "Pair/second": y})
    assert list(taps.skipped) == ["Pair"]


def test_dropout_in_eval_mode_is_a_site_with_its_own_adjoint():
    model = Noisy()
    model.eval()
    _, taps = jaxtap.grad_with_taps(loss)(model, X)
    assert_close(taps.intermediates["drop"], model(X))
    assert_close(taps.adjoints["drop"], jax.grad(energy)(model(X)))


def test_gradient_calls_return_what_nnx_returns_and_update_state_once():
    model, twin = Noisy(), Noisy()
    with_aux = lambda m, x: (loss(m, x), {"label": x.sum()})
    found, _ = jaxtap.value_and_grad_with_taps(with_aux, (0, 1), has_aux=True)(model, X)
    assert_close(found, nnx.value_and_grad(with_aux, argnums=(0, 1), has_aux=True)(twin, X), 1e-3)
    assert_close(numbers(model), numbers(twin))


def test_a_diff_state_filter_selects_the_gradients():
    model, wrt = Pair(), nnx.DiffState(0, nnx.PathContains("second"))
    grads, taps = jaxtap.grad_with_taps(loss, wrt)(model, X)
    assert_close(grads, nnx.grad(loss, argnums=wrt)(model, X))
    assert_taps(taps, pair_answer(model))


def test_a_training_step_updates_model_and_optimizer_as_it_does_alone():
    @nnx.jit
    def step(model, optimizer, x):
        value, grads = nnx.value_and_grad(loss)(model, x)
        optimizer.update(model, grads)
        return value

    model, twin = Pair(), Pair()
    optimizer, other = (nnx.Optimizer(m, optax.adam(0.1), wrt=nnx.Param) for m in (model, twin))
    tapped = jaxtap.transform(step)
    for _ in range(2):
        expected = pair_answer(twin)
        value, taps = tapped(model, optimizer, X)
        assert_close(value, step(twin, other, X))
        assert_taps(taps, expected, 1e-4)
    assert_close(numbers(model, optimizer), numbers(twin, other), 1e-4)


def test_a_module_passed_twice_is_one_object():
    counter = Counter()
    y, _ = jaxtap.transform(lambda a, b: b(a(X)))(counter, counter)
    assert_close((y, counter.count[...]), (2 * X, 2.0))


def test_variables_keep_their_identity():
    counter = Counter()
    count = counter.count
    returned, _ = jaxtap.transform(lambda m: (m(X), m)[1])(counter)
    assert returned is counter
    assert counter.count is count
    assert count[...] == 1


def test_new_variables_and_mode_switches_reach_the_caller():
    def run(model):
        model.eval()
        model.seen = nnx.Intermediate(model(X))

    model, twin = Noisy(), Noisy()
    jaxtap.transform(run)(model)
    run(twin)
    assert model.drop.deterministic
    assert_close(model.seen.get_value(), twin.seen.get_value())
    assert_close(nnx.state(model, nnx.Intermediate), nnx.state(twin, nnx.Intermediate))


def test_rngs_passed_as_an_argument_advance():
    drop, rngs, twin = nnx.Dropout(0.5), nnx.Rngs(1), nnx.Rngs(1)
    for _ in range(2):
        assert_close(jaxtap.transform(drop)(XS, rngs=rngs)[0], drop(XS, rngs=twin))
    assert_close(numbers(rngs), numbers(twin))


def test_a_module_built_inside_the_function_comes_out_usable():
    def build(x):
        model = Pair()
        return model, model(x)

    (model, y), taps = jaxtap.transform(build)(X)
    assert list(taps.intermediates) == PAIR_PATHS
    assert_close(model(X), y)
    model.first.w[...] *= 0
    assert_close(model.first(X), jnp.full_like(X, 0.25))


def test_state_is_carried_by_an_nnx_scan_around_the_wrapper():
    def body(counter, x):
        return counter, jaxtap.transform(counter)(x)[1]

    counter = Counter()
    _, taps = nnx.scan(body)(counter, XS)
    assert_close(taps.intermediates["Counter"], XS * jnp.arange(1.0, 5)[:, None, None])
    assert counter.count[...] == 4


def test_nnx_transforms_work_around_the_wrapper():
    model = Pair(3, 4)
    _, taps = nnx.vmap(jaxtap.grad_with_taps(loss), in_axes=(0, None))(model, X)
    assert_taps(taps, zeros_added(lambda p: sum(energy(probed_pair(p, model, X, i)) for i in range(4))))
    model = Pair()
    hidden = nnx.remat(lambda m: energy(jaxtap.transform(m)(X)[1].intermediates["first"]))
    assert_close(nnx.grad(hidden)(model), nnx.grad(lambda m: energy(m.first(X)))(model))


def test_a_closed_over_module_is_read_afresh_at_each_call():
    model = Affine(0)
    tapped = jaxtap.transform(lambda x: model(x))
    tapped(X)
    model.w[...] *= 0
    assert_close(tapped(X)[1].intermediates["Affine"], jnp.full_like(X, 0.25))


@pytest.mark.parametrize("wrapper", [jaxtap.transform, jaxtap.grad_with_taps])
def test_a_closed_over_module_that_changes_state_is_refused(wrapper):
    counter = Counter()
    with pytest.raises(TraceContextError, match="as an argument"):
        wrapper(lambda x: counter(x).sum())(X)
    assert counter.count[...] == 0


def test_listing_sites_changes_no_state():
    counter = Counter()
    assert [site.path for site in jaxtap.sites(counter)(X)] == ["Counter"]
    assert counter.count[...] == 0


def test_a_variable_given_as_an_argument_is_differentiated_like_nnx_does():
    w = nnx.Param(X)
    fn = lambda w: energy(jaxtap.tap(2 * w[...], "doubled"))
    assert_close(jaxtap.grad_with_taps(fn)(w)[0], nnx.grad(fn)(w))


def test_a_module_that_writes_to_a_cache_argument_still_does_when_inputs_are_captured():
    class Writer(nnx.Module):
        def __call__(self, x, cache):
            cache["layers"][0] = cache["layers"][0] + x
            return x

    def run(x):
        inner = [x]
        Writer()(x, {"layers": inner})
        return inner[0]

    assert_close(jaxtap.transform(run, capture="inputs")(X)[0], 2 * X)


def test_attention_with_a_decoding_cache_advances_as_it_does_alone():
    def build():
        attention = nnx.MultiHeadAttention(1, 3, decode=True, rngs=nnx.Rngs(0))
        attention.init_cache((2, 2, 3))
        return attention

    model, twin = build(), build()
    for x in XS[:2, :, None]:
        _, taps = nnx.jit(jaxtap.transform(call))(model, x)
        assert_close(taps.intermediates["MultiHeadAttention/out"], nnx.jit(call)(twin, x))
    assert_close(numbers(model), numbers(twin))


def test_a_module_in_a_cached_partial_counts_as_closed_over():
    model = Noisy()
    with pytest.raises(TraceContextError, match="as an argument"):
        jaxtap.transform(nnx.cached_partial(nnx.jit(call), model))(X)
    assert_close(numbers(model), numbers(Noisy()))


def test_a_module_that_returns_its_parameter_is_reported():
    class Table(Affine):
        def __call__(self):
            return self.w

    model = Table(0)
    with pytest.warns(jaxtap.JaxtapWarning, match="'Table': it has arrays in a Param"):
        _, taps = jaxtap.transform(lambda model: jaxtap.tap(X @ model()[...], "y"))(model)
    assert list(taps.skipped) == ["Table"]
    assert_close(dict(taps.intermediates), {"y": X @ model.w[...]})


@pytest.mark.parametrize("loop", ["scan", "fori", "while"])
def test_a_module_in_a_carry_keeps_its_state_and_shifts_no_leaf(loop):
    step = lambda carry: (carry[0], carry[0](carry[1]))
    run = {
        "scan": lambda carry: nnx.scan(lambda carry, _: (step(carry), None))(carry, jnp.zeros(3))[0],
        "fori": lambda carry: nnx.fori_loop(0, 3, lambda _, carry: step(carry), carry),
        "while": lambda carry: nnx.while_loop(lambda carry: carry[1] < 5, step, carry),
    }[loop]
    counter = Counter()
    _, taps = jaxtap.transform(lambda carry: run(carry)[1], max_steps=3)((counter, jnp.float32(1)))
    [carry] = taps.carries.values()
    assert carry[1].tolist() == taps.intermediates["Counter"].tolist() == [1, 2, 6]
    assert counter.count[...] == 3
    if loop == "scan":
        assert "nnx.scan carries the state of modules" in taps.skipped["scan"]["carries"]
    else:
        assert ([leaf.tolist() for leaf in jax.tree.leaves(carry[0])], dict(taps.skipped)) == ([[1, 2, 3]], {})


def test_a_scan_that_carries_only_a_module_is_skipped():
    scan = nnx.scan(lambda counter, x: (counter, counter(x)))
    with pytest.warns(jaxtap.JaxtapWarning, match="'scan': nnx.scan carries the state of modules"):
        _, taps = jaxtap.transform(lambda counter: scan(counter, XS)[1])(Counter())
    assert not taps.carries


def test_a_linen_module_bridged_into_nnx_keeps_its_names():
    model = nnx.bridge.ToNNX(Mlp(), rngs=nnx.Rngs(0)).lazy_init(X)
    _, taps = jaxtap.transform(model, where="out")(X)
    assert_close(dict(taps.intermediates), {"ToNNX/Mlp/out": model(X)})


def test_an_error_about_an_argument_does_not_say_that_it_is_closed_over():
    def change_in_a_rule(model, x):
        fn = jax.custom_vjp(lambda x: model.first.w.set_value(x.T @ x) or x)
        fn.defvjp(lambda x: (x, None), lambda _, g: (g,))
        return fn(x)

    with pytest.raises(Exception, match="Cannot mutate") as caught:
        jaxtap.transform(change_in_a_rule)(Pair(), X)
    assert "closed over" not in "".join([str(caught.value), *getattr(caught.value, "__notes__", [])])


def test_a_change_under_an_outer_jax_jit_is_refused_and_not_applied():
    norm = nnx.BatchNorm(3, rngs=nnx.Rngs(0))
    with pytest.raises(TraceContextError, match=r"use nnx\.jit"):
        jax.jit(lambda x: jaxtap.transform(norm)(x))(X)
    assert not norm.mean[...].any()


def test_an_attribute_that_the_call_deletes_is_gone():
    class Once(nnx.Module):
        def __init__(self):
            self.offset = nnx.Variable(jnp.ones(3))

        def __call__(self, x):
            y = x + self.offset[...]
            del self.offset
            return y

    once = Once()
    assert_close(jaxtap.transform(once)(X)[0], X + 1)
    assert not hasattr(once, "offset")


def test_siblings_that_one_jitted_function_copies_keep_their_own_paths():
    cast = jax.jit(lambda module: jax.tree.map(jnp.float32, module))
    net = nnx.Sequential(nnx.Linear(3, 3, rngs=nnx.Rngs(0)), nnx.Linear(3, 3, rngs=nnx.Rngs(1)))
    _, taps = jaxtap.transform(lambda net: [cast(layer)(X) for layer in net.layers])(net)
    assert_close(dict(taps.intermediates), {f"Sequential/layers/{i}": net.layers[i](X) for i in range(2)})


class Scaled(nnx.Module):
    def __init__(self):
        self.linear, self.scale = nnx.Linear(3, 3, rngs=nnx.Rngs(0)), nnx.Param(jnp.arange(3.0))

    def loss(self, x):
        return energy(self.linear(x) * self.scale)

    @nnx.jit
    def jitted(self, x):
        return self.loss(x)


def test_a_bound_method_from_nnx_jit_is_a_site_with_its_weights():
    model = Scaled()
    with pytest.warns(jaxtap.JaxtapWarning, match="Scaled.jitted"):  # Its program must not be reused below.
        jaxtap.transform(Scaled.jitted, capture=("intermediates", "weights"))(model, X)
    _, taps = jaxtap.transform(model.jitted, capture=("intermediates", "weights"))(X)
    assert_close(dict(taps.intermediates), {"Scaled.jitted/linear": model.linear(X), "Scaled.jitted": model.loss(X)})
    assert_close(taps.weights["Scaled.jitted"], {"scale": model.scale[...]})


def test_a_method_from_its_class_is_reported_only_if_weights_go_missing():
    model = Scaled()
    assert list(jaxtap.grad_with_taps(Scaled.loss)(model, X)[1].adjoints) == ["Scaled/linear"]
    with pytest.warns(jaxtap.JaxtapWarning, match="Scaled.loss"):
        _, taps = jaxtap.grad_with_taps(Scaled.loss, capture="weight_adjoints")(model, X)
    assert list(taps.weight_adjoints) == ["Scaled/linear"]


def test_a_wrapper_may_take_the_place_of_the_method_that_it_wraps():
    class Model(nnx.Module):
        def step(self, x):
            return jaxtap.tap(2 * x, "double")

    model = Model()
    model.step = jaxtap.transform(model.step)
    assert model.step(3.0)[1].intermediates["double"] == 6


def test_a_method_that_is_bound_through_super_is_not_replaced_by_the_subclasses():
    class Doubled(Scaled):
        def loss(self, x):
            return 2 * super().loss(x)

    model = Doubled()
    loss, _ = jaxtap.transform(super(Doubled, model).loss)(X)
    assert_close(loss, Scaled().loss(X))


def test_a_new_nnx_object_shares_the_layers_of_an_argument_that_it_wraps():
    def wrap(model):
        model.alias = nnx.Sequential(model.layers[0])
        model.layers[0].kernel.set_metadata(frozen=True)
        return nnx.Sequential(model.layers[0])

    model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    layer = model.layers[0]
    wrapper, _ = jaxtap.transform(wrap)(model)
    assert model.alias.layers[0] is layer
    assert wrapper.layers[0] is layer
    assert layer.kernel.get_metadata()["frozen"]


def test_transform_can_decorate_the_call_method_of_a_module():
    class Outer(nnx.Module):
        def __init__(self):
            self.inner = nnx.Linear(2, 2, rngs=nnx.Rngs(0))

        @jaxtap.transform
        def __call__(self, x):
            return self.inner(x)

    model = Outer()
    _, taps = model(ONE_TWO)
    np.testing.assert_allclose(taps.intermediates["Outer/inner"], model.inner(ONE_TWO), rtol=1e-6)


def test_a_partialmethod_is_a_module_call():
    class Scale(nnx.Module):
        def times(self, x, factor):
            return factor * x

        __call__ = functools.partialmethod(times, factor=2)

    assert jaxtap.transform(Scale())(ONE_TWO)[1].intermediates["Scale"].tolist() == [2, 4]


def test_cached_partial_around_a_wrapped_step():
    @nnx.jit(graph=True, graph_updates=True)
    def step(model, x):
        model.bias[...] += 1
        return model(x)

    model = nnx.Linear(3, 1, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    cached = nnx.cached_partial(jaxtap.transform(step), model, graph=True, graph_updates=True)
    assert [cached(ONE_THREE_TWO)[1].intermediates["Linear"].item() for _ in range(3)] == [7, 8, 9]
    assert model.bias[0] == 3


def test_a_method_keeps_its_attributes_while_it_is_watched():
    class Layer(nnx.Module):
        @functools.cache  # noqa: B019
        def table(self):
            return ONE_THREE_TWO

        def __call__(self, x):
            return x + self.table() * self.table.cache_info().currsize

    np.testing.assert_array_equal(jaxtap.transform(Layer())(ONE_THREE_TWO)[0], 2 * ONE_THREE_TWO)


@pytest.mark.parametrize("differentiate", [jax.grad, lambda fn: lambda p: jax.jvp(fn, (p,), (p,))[1]])
def test_variables_that_a_gradient_has_unflattened_can_enter_nnx_transformations(differentiate):
    model = Pair(10, 2)
    graph, params = nnx.split(model)

    def loss(params):
        scan = nnx.scan(lambda x, pair: pair(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return energy(scan(X, nnx.merge(graph, params)))

    result, taps = jaxtap.transform(differentiate(loss), where="first")(params)
    assert_close(result, differentiate(loss)(params))
    assert_close(taps.intermediates["first"][0], X @ model.first.w[0] + 0.25)


def test_every_kind_of_site_under_an_nnx_gradient_that_was_made_beforehand():
    gradient = nnx.grad(mixed_sites_loss)
    expected = gradient(X)
    result, taps = jax.jit(jaxtap.transform(gradient))(X)
    assert_close((result, values_and_adjoints(taps)), (expected, mixed_sites_answer()))
    assert not taps.skipped


def test_per_example_gradients_under_an_nnx_vmap_put_the_batch_axis_first():
    _, taps = jax.jit(jaxtap.transform(nnx.vmap(jax.grad(mixed_sites_loss), in_axes=1)))(XS)
    assert_close(values_and_adjoints(taps), stack([mixed_sites_answer(x) for x in XS.swapaxes(0, 1)]))


def test_an_inner_wrappers_paths_start_at_its_own_function():
    class Host(nnx.Module):
        def __init__(self):
            self.pair = Pair()

        def __call__(self, x):
            return dict(jaxtap.transform(self.pair, where="first")(x)[1].intermediates)

    inner, outer = jaxtap.transform(Host(), where="first")(X)
    assert_close(
        (inner, dict(outer.intermediates)), ({"Pair/first": Pair().first(X)}, {"Host/pair/first": Pair().first(X)})
    )


def test_threads_that_trace_at_the_same_moment_see_only_their_own_sites():
    meeting, call = threading.Barrier(3, timeout=120), Pair.__call__

    def work(seed):
        model = Pair(seed)

        def fn(x):
            meeting.wait()
            y = tap(model(x), f"thread{seed}")
            meeting.wait()
            return energy(y)

        return jaxtap.grad_with_taps(fn)(X)[1] if seed else str(jax.make_jaxpr(fn)(X))

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        plain, *tapped = pool.map(work, range(3))
    assert plain == str(jax.make_jaxpr(lambda x: energy(Pair(0)(x)))(X))
    for seed, taps in enumerate(tapped, 1):
        assert list(taps.adjoints) == ["Pair/first", "Pair/second", "Pair", f"thread{seed}"]
        assert_taps(taps, pair_answer(Pair(seed)))
    assert Pair.__call__ is call


def test_modules_nested_a_hundred_deep():
    class Shell(nnx.Module):
        def __init__(self, inner):
            self.inner = inner

        def __call__(self, x):
            return (self.inner(x) if self.inner else x) + 1

    model = None
    for _ in range(100):
        model = Shell(model)
    _, taps = jaxtap.transform(model)(jnp.float32(0))
    assert [float(value) for value in taps.intermediates.values()] == list(range(1, 101))


@pytest.mark.parametrize("gradient", [jaxtap.grad_with_taps, lambda f: jaxtap.transform(jax.grad(f))])
def test_no_tracer_leaks(gradient):
    model = Pair()

    def loss(x):
        body = jax.checkpoint(lambda h, _: (layer(W, jax.nn.relu(model(Mlp().apply(MLP, h)))), None))
        return energy(jax.lax.scan(body, x, length=2)[0])

    with checking_leaks():
        grad, _ = jax.jit(gradient(loss))(X)
    assert_close(grad, jax.jit(jax.grad(loss))(X))


def test_an_nnx_custom_vjp_keeps_its_rule_and_the_modules_paths():
    fn = nnx.custom_vjp(lambda model, x: model(x))

    def backward(model, gs):
        return jax.tree.map(jnp.ones_like, gs[0][0]), 2 * gs[1]

    fn.defvjp(lambda model, x: (model(x), model), backward)
    loss, model = lambda model, x: energy(fn(model, x)), Pair()
    grads, taps = jaxtap.grad_with_taps(loss, (0, 1))(model, X)
    assert_close(grads, nnx.grad(loss, argnums=(0, 1))(model, X))
    assert_close(taps.intermediates["Pair/first"], model.first(X))


def test_statistics_from_both_rules_can_be_stored_in_an_nnx_variable():
    class Quantized(nnx.Module):
        def __init__(self):
            self.scale, self.seen = nnx.Param(jnp.float32(3)), nnx.Variable(jnp.zeros(2))

        def __call__(self, x):
            return quantize(self.scale[...] * x)

    @nnx.jit
    def step(model, optimizer):
        grads, taps = jaxtap.grad_with_taps(lambda m: m(X).sum() / 4, reduce=jaxtap.absmax)(model)
        optimizer.update(model, grads)
        model.seen[...] = jnp.stack([taps.intermediates[f"Quantized/{name}"] for name in ("rounded", "clipped")])

    model = Quantized()
    step(model, nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param))
    assert_close(model.seen[...], np.array([np.abs(np.round(3 * X)).max(), 0.25]))
    assert_close(model.scale[...], 3 - X.sum() / 4)


def test_nnx_state_changes_reach_the_caller_of_a_stream():
    norm, events = nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0)), []
    x = np.float32([[0.5], [-1], [2], [0.25]])
    y = jaxtap.stream(norm, events.append)(x)
    jax.effects_barrier()
    normalized = (x - x.mean()) / np.sqrt(x.var() + 1e-5)
    assert_close(norm.mean[...], x.mean(0) / 2, atol=1e-6)
    assert_close((events[0].value, y), (normalized, normalized), atol=1e-6)
