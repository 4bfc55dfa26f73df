"""What it costs to leave `watch` on, beside the same statistics written into the model by hand."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict
from measuring import in_turn, summary
from workloads import VOCABULARY, WIDTH, attend, next_token_loss

import jaxtap

EDGES = np.linspace(-4, 4, 65)
STATISTICS = ("mean", "std", "rms", "absmax", "zeros", "nonfinite")

Reducer = Callable[[jax.Array], jax.Array]  # Gives a vector of floats.


def stats_by_hand(x: jax.Array) -> jax.Array:
    x = x.astype(jnp.float32)
    fractions = (x == 0).mean(), (~jnp.isfinite(x)).mean()
    return jnp.stack([x.mean(), x.std(), jnp.sqrt(jnp.mean(x**2)), jnp.abs(x).max(), *fractions])


def histogram_by_hand(x: jax.Array) -> jax.Array:
    return jnp.histogram(x, EDGES)[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=[0])
def probed(reduce: Reducer, x: jax.Array, probe: jax.Array) -> jax.Array:
    """The identity. The gradient of `probe` is the reduced adjoint of `x`."""
    return x


probed.defvjp(lambda reduce, x, probe: (x, None), lambda reduce, _, adjoint: (adjoint, reduce(adjoint)))


class Noting(nn.Module):
    """A module that, if it has a reducer, taps the result of each submodule by hand."""

    reduce: Reducer | None = None

    def note(self, name: str, x: jax.Array) -> jax.Array:
        if self.reduce is None:
            return x
        reduced = self.reduce(x)
        self.put_variable("values", f"{name}:", reduced)
        return probed(self.reduce, x, self.variable("probes", f"{name}:", jnp.zeros_like, reduced).value)

    def run(self, module: nn.Module, x: jax.Array) -> jax.Array:
        return self.note(module.name, module(x))


class Block(Noting):
    @nn.compact
    def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
        qkv = self.run(nn.Dense(3 * WIDTH), self.run(nn.LayerNorm(), x))
        x += self.run(nn.Dense(WIDTH), attend(qkv))
        hidden = nn.gelu(self.run(nn.Dense(4 * WIDTH), self.run(nn.LayerNorm(), x)))
        return self.note("", x + self.run(nn.Dense(WIDTH), hidden)), None


class Model(Noting):
    layers: int = 6

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        axes = dict.fromkeys(["params", "values", "probes"], 0)
        blocks = nn.scan(nn.remat(Block, prevent_cse=False), axes, split_rngs={"params": True}, length=self.layers)
        x, _ = blocks(self.reduce, name="blocks")(self.run(nn.Embed(VOCABULARY, WIDTH), tokens), None)
        return next_token_loss(self.run(nn.Dense(VOCABULARY), x), tokens)


def step_by_hand(model: Model, tokens: jax.Array, *, with_weights: bool) -> Callable[..., Any]:
    probes = jax.jit(model.init)(jax.random.key(0), tokens)["probes"]

    def loss(params: Any, probes: Any, tokens: jax.Array) -> tuple[jax.Array, Any]:
        return model.apply({"params": params, "probes": probes}, tokens, mutable="values")

    def by_layer(tree: Any) -> dict[str, jax.Array]:
        leaves = flatten_dict(tree, sep="/").items()
        return {path: (jax.vmap(model.reduce) if "blocks" in path else model.reduce)(leaf) for path, leaf in leaves}

    @jax.jit
    def step(params: Any, tokens: jax.Array) -> tuple[Any, dict[str, Any]]:
        (grads, adjoints), state = jax.grad(loss, (0, 1), has_aux=True)(params, probes, tokens)
        found = {"intermediates": flatten_dict(state["values"], sep="/"), "adjoints": flatten_dict(adjoints, sep="/")}
        if with_weights:
            found |= {"weights": by_layer(params), "weight_adjoints": by_layer(grads)}
        return grads, found

    return step


def check_agreement(taps: jaxtap.Taps, by_hand: Mapping[str, Mapping[str, jax.Array]], atol: float) -> None:
    for attribute, entries in by_hand.items():
        for key, expected in entries.items():
            path, _, leaf = key.rpartition("/") if "weight" in attribute else (key.rstrip("/:"), "", "")
            found = getattr(taps, attribute)[f"Model/{path}"]
            found = found[leaf] if leaf else found[0] if path == "blocks" else found
            found = np.stack([found[name] for name in STATISTICS], -1) if isinstance(found, dict) else found
            np.testing.assert_allclose(found, expected, rtol=1e-2, atol=atol, err_msg=f"{attribute} of {key}")


def print_times(layers: int, rounds: int) -> None:
    tokens, model = jax.random.randint(jax.random.key(0), (8, 128), 0, VOCABULARY), Model(layers=layers)
    args = jax.jit(model.init)(jax.random.key(1), tokens)["params"], tokens
    untapped, logged = jax.jit(jax.grad(lambda params, tokens: model.apply({"params": params}, tokens))), []
    always = jaxtap.watch(untapped, lambda taps, _: logged.append(taps))
    steps = {
        "untapped": untapped,
        "`watch`, between two logged steps": jaxtap.watch(untapped, every=10**6, start=1),
        "`watch`, a logged step": lambda *args: (always(*args), logged.pop()),
        "the same statistics by hand": step_by_hand(Model(stats_by_hand, layers), tokens, with_weights=True),
        "`histogram`": jaxtap.transform(untapped, where=nn.Module, reduce=jaxtap.histogram(EDGES)),
        "`jnp.histogram` by hand": step_by_hand(Model(histogram_by_hand, layers), tokens, with_weights=False),
    }
    _, _, stats, hand_stats, counts, hand_counts = (step(*args) for step in steps.values())
    check_agreement(stats[1], hand_stats[1], atol=1e-4)
    check_agreement(counts[1], hand_counts[1], atol=8)  # Another fusion may round an element across an edge.

    seconds = in_turn({name: functools.partial(step, *args) for name, step in steps.items()}, rounds)
    print(f"\nA gradient step of a scanned, rematerialized {layers}-layer transformer on 8 x 128 tokens.")
    print("\n| Step | ms | Ratio |\n|---|--:|--:|")
    for name, times in seconds.items():
        ratio = "1" if name == "untapped" else summary(np.divide(times, seconds["untapped"]), 2)
        print(f"| {name} | {summary(np.multiply(times, 1e3), 0)} | {ratio} |")


def print_trainer_times(layers: int, rounds: int) -> None:
    """`watching` with its defaults, which include the optimizer's gradients and updates."""
    tokens, model = jax.random.randint(jax.random.key(0), (8, 128), 0, VOCABULARY), Model(layers=layers)
    params, optimizer, logged = jax.jit(model.init)(jax.random.key(1), tokens)["params"], optax.adamw(1e-3), []
    state = params, optimizer.init(params)

    def train_step(params: Any, moments: Any) -> tuple[Any, Any]:
        grads = jax.grad(lambda params: model.apply({"params": params}, tokens))(params)
        updates, moments = optimizer.update(grads, moments, params)
        return optax.apply_updates(params, updates), moments

    untapped = functools.partial(jax.jit(train_step), *state)
    print("\nA whole step of that model with AdamW.")
    print("\n| Step | ms | Ratio | Target |\n|---|--:|--:|--:|")
    for name, every, target in [("between two logged steps", 10**6, 1.02), ("a logged step", 1, 1.2)]:
        with jaxtap.watching(lambda taps, _: logged.append(taps), every=every):
            step = functools.partial(jax.jit(train_step), *state)
            jax.block_until_ready([untapped(), step(), step()])  # Compiles the programs with taps and without.
            assert logged[0].updates
            logged.clear()
            watched = lambda step=step: (step(), logged and logged.pop())
            seconds = in_turn({"untapped": untapped, "watched": watched}, rounds)
        ratio = summary(np.divide(seconds["watched"], seconds["untapped"]), 2)
        print(f"| `watching`, {name} | {summary(np.multiply(seconds['watched'], 1e3), 0)} | {ratio} | {target} |")


def head_gradient(loss_dtype: Any, *, by_hand: bool) -> Callable[..., Any]:
    """The gradient of a language model's head."""

    def loss(kernel: jax.Array, probe: jax.Array, x: jax.Array, tokens: jax.Array) -> tuple[jax.Array, Any]:
        logits, reduced = jaxtap.tap(x @ kernel, "logits"), None
        if by_hand:
            logits, reduced = probed(stats_by_hand, logits, probe), stats_by_hand(logits)
        return next_token_loss(logits.astype(loss_dtype), tokens), reduced

    return lambda kernel, *data: jax.grad(loss, (0, 1), has_aux=True)(kernel, jnp.zeros(len(STATISTICS)), *data)


def print_memory() -> None:
    """Compiles these steps, and never runs them."""
    kernel, x = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(WIDTH, 32768), (8, 512, WIDTH)])

    def memory(step: Callable[..., Any]) -> int:
        compiled = jax.jit(step).lower(kernel, x, jax.ShapeDtypeStruct((8, 512), jnp.int32)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    print(
        "\nMemory of the gradient through 8 x 512 x 32,768 bfloat16 logits, with statistics of them and their adjoint."
    )
    print("\n| Loss in | Untapped, MiB | `stats` / untapped | By hand / untapped |\n|---|--:|--:|--:|")
    for dtype in ("float32", "bfloat16"):
        step = head_gradient(dtype, by_hand=False)
        untapped, tapped = memory(step), memory(jaxtap.transform(step, reduce=jaxtap.stats))
        by_hand = memory(head_gradient(dtype, by_hand=True))
        print(f"| {dtype} | {untapped / 2**20:,.0f} | {tapped / untapped:.2f} | {by_hand / untapped:.2f} |")
