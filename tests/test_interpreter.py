"""What survives rewriting, what is compiled, and the primitives whose bodies are not rewritten."""

import ast
import inspect
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.experimental import pallas
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core, source_info_util
from jax.interpreters import mlir
from models import MLP, ONE_THREE_TWO, XS, W, X, assert_close, compilations, energy, equations, layer, mlp_loss
from nnx_models import Pair

import jaxtap
from jaxtap import tap


def find(name, fn, *args):
    return [eqn for eqn in equations(jax.make_jaxpr(fn)(*args).jaxpr) if eqn.primitive.name == name]


def recurrent(x, length=3, **options):
    return energy(lax.scan(lambda h, _: (jax.nn.relu(layer(W, h)), None), x, length=length, **options)[0])


@pytest.mark.parametrize("wrapper", [jaxtap.transform, jaxtap.grad_with_taps])
def test_source_lines_and_scopes_survive(wrapper):
    line = inspect.currentframe().f_lineno + 1
    body = jax.named_scope("inner")(lambda x: lax.erf(x))
    [eqn] = find("erf", wrapper(lambda x: lax.map(jax.jit(body), x).sum()), X)
    assert f"test_interpreter.py:{line}:" in source_info_util.summarize(eqn.source_info)
    assert "inner" in str(eqn.source_info.name_stack)


def test_the_context_of_an_equation_survives():
    def draw(key):
        with jax.threefry_partitionable(False), set_xla_metadata(owner="me"):
            return jax.jit(lambda key: tap(jnp.sin(jax.random.uniform(key, (3,))), "y"))(key)

    key = jax.random.key(0)
    assert_close(jaxtap.transform(draw)(key)[1].intermediates["y"], draw(key))
    assert 'owner = "me"' in jax.jit(jaxtap.transform(draw)).lower(key).as_text()


def test_matmul_precision_follows_the_setting_of_each_call():
    tapped = jaxtap.transform(jax.jit(layer))
    for precision in ("highest", "bfloat16"):
        with jax.default_matmul_precision(precision):
            [found], [expected] = (find("dot_general", lambda f=f: f(W, X)) for f in (tapped, layer))
        assert found.params["precision"] == expected.params["precision"]


def scoped_loss(x):
    return layer(W, x).sum()


@pytest.mark.parametrize(
    ("primitive", "fn", "names"),
    [
        ("scan", lambda x: recurrent(x, reverse=True, unroll=2), ["length", "reverse", "unroll"]),
        (
            "remat2",
            jax.checkpoint(scoped_loss, policy=jax.checkpoint_policies.dots_saveable, prevent_cse=False),
            ["policy", "prevent_cse", "differentiated"],
        ),
        ("jit", jax.jit(scoped_loss, keep_unused=True), ["name", "keep_unused", "inline"]),
        ("cond", lambda x: lax.platform_dependent(x, cpu=scoped_loss, tpu=jnp.sum), ["branches_platforms"]),
    ],
    ids=["scan", "remat", "jit", "cond"],
)
def test_parameters_of_a_rewritten_equation_survive(primitive, fn, names):
    def parameters(fn):
        return {tuple(eqn.params[name] for name in names) for eqn in find(primitive, fn, X)}

    assert set() < parameters(fn) <= parameters(jaxtap.transform(fn))
    assert set() < parameters(jax.grad(fn)) <= parameters(jaxtap.grad_with_taps(fn))


def test_remat_still_recomputes_behind_a_barrier():
    loss = jax.checkpoint(lambda x: energy(layer(W, x)))
    plain, tapped = (jax.jit(gradient(loss)).lower(X).as_text() for gradient in (jax.grad, jaxtap.grad_with_taps))
    assert tapped.count("optimization_barrier") == plain.count("optimization_barrier") > 0


def test_a_scan_stays_a_scan_whatever_its_length():
    def size(length):
        tapped = jaxtap.grad_with_taps(lambda x: recurrent(x, length))
        assert [eqn.params["length"] for eqn in find("scan", tapped, X)] == [length, length]
        return len(list(equations(jax.make_jaxpr(tapped)(X).jaxpr)))

    assert size(3) == size(300)


def test_a_reduced_value_is_never_stacked():
    fn = lambda x: lax.scan(lambda h, _: (tap(jnp.tile(h, 7), "wide")[:, :3], None), x, length=50)[0].sum()
    jaxpr = jax.make_jaxpr(jaxtap.grad_with_taps(fn, reduce=jaxtap.rms))(X)
    assert max(var.aval.size for eqn in equations(jaxpr.jaxpr) for var in eqn.outvars) == 50


def with_rule(x):
    fn = jax.custom_vjp(lambda x: tap(2 * x, "doubled"))
    fn.defvjp(lambda x: (tap(2 * x, "doubled"), None), lambda _, g: (g,))
    return fn(x).sum()


@pytest.mark.parametrize(
    "tapped",
    [
        jaxtap.transform(recurrent),
        jaxtap.grad_with_taps(recurrent, reduce=jaxtap.stats),
        jaxtap.transform(jax.jit(jax.grad(lambda x: mlp_loss(MLP, x)))),
        jaxtap.transform(lambda x: lax.while_loop(lambda x: x.max() < 9, lambda x: tap(x + 1, "x"), x), max_steps=2),
        jaxtap.grad_with_taps(lambda x: lax.cond(x.sum() > 0, jax.checkpoint(scoped_loss), jnp.sum, x)),
        jaxtap.transform(lambda x: lax.map(with_rule, x)),
        jax.vmap(jaxtap.transform(recurrent)),
    ],
    ids=["scan", "gradient", "jitted", "while", "cond", "custom_vjp", "in_vmap"],
)
def test_a_second_call_compiles_nothing(tapped):
    first, second = XS[0], XS[1]
    tapped(first)
    with compilations() as compiled:
        tapped(second)
    assert compiled == []


def test_the_compilation_counter_counts():
    with compilations() as compiled:
        jax.jit(lambda x: x + 1)(X)
    assert len(compiled) == 1


@pytest.mark.parametrize("jit", [jax.jit, nnx.jit])
def test_a_new_learning_rate_compiles_nothing(jit):
    @jit
    def step(model, rate):
        return rate * nnx.grad(lambda model: energy(model(X)))(model).first.w[...]

    tapped, model = jaxtap.transform(step), Pair()
    before, _ = tapped(model, 0.1)
    with compilations() as compiled:
        after, _ = tapped(model, 0.2)
    assert compiled == []
    assert_close(after, 2 * before)


def operations(fn, *args):
    text = jax.jit(fn).lower(*args).compile().as_text()
    return sorted(re.findall(r"= \S+ ([a-z-]+)\(", text))


@pytest.mark.parametrize("gradient", [False, True])
def test_sites_that_are_not_selected_leave_no_operation(gradient):
    def loss(x):
        return tap(recurrent(x) + mlp_loss(MLP, x), "loss")

    if gradient:
        tapped = lambda x: jaxtap.grad_with_taps(loss, where="loss")(x)[0]
    else:
        tapped = lambda x: jaxtap.transform(loss, where="loss")(x)[0]
    assert operations(tapped, X) == operations(jax.grad(loss) if gradient else loss, X)


@pytest.mark.parametrize(
    "wrap", [jax.jit, jax.checkpoint, lambda f: lambda x: lax.map(f, x)], ids=["jit", "remat", "scan"]
)
def test_trace_caches_neither_hide_sites_nor_keep_marks(wrap):
    fn = wrap(lambda x: mlp_loss(MLP, x))
    before = str(jax.make_jaxpr(lambda x: fn(x))(X))
    assert [site.path for site in jaxtap.sites(fn, where="out")(X)] == ["Mlp/out"]
    assert list(jax.eval_shape(jaxtap.transform(fn, where="out", capture="inputs"), X)[1].inputs) == ["Mlp/out"]
    assert str(jax.make_jaxpr(lambda x: fn(x))(X)) == before


def test_compiler_options_belong_on_a_jit_outside_the_wrapper():
    options = {"xla_embed_ir_in_executable": True}
    with pytest.raises(ValueError, match=r"jax\.jit\(jaxtap\.transform"):
        jaxtap.transform(jax.jit(scoped_loss, compiler_options=options))(X)
    assert_close(
        jax.jit(jaxtap.transform(scoped_loss), compiler_options=options)(X)[1].intermediates["layer"], jnp.tanh(X @ W)
    )


unknown_p = core.Primitive("unknown_call")
unknown_p.def_impl(lambda x, *, body: core.jaxpr_as_fun(body)(x)[0])
unknown_p.def_effectful_abstract_eval(lambda x, *, body: (body.out_avals[0], body.effects))
mlir.register_lowering(unknown_p, mlir.lower_fun(unknown_p.impl, multiple_results=False))


def in_pallas(f, x):
    def kernel(source, target):
        target[...] = f(source[...])

    return pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)


def in_custom_vmap(f, x):
    fn = jax.custom_batching.custom_vmap(f)
    fn.def_vmap(lambda size, batched, x: (f(x), batched[0]))
    return fn(x)


def in_compute_on(f, x):
    from jax.experimental import compute_on

    decorator = getattr(compute_on, "compute_on2", compute_on.compute_on)
    return decorator(compute_type="device_host", out_memory_spaces=jax.memory.Space.Device)(f)(x)


SOLVERS = {
    "linear_solve": lambda f, x: lax.custom_linear_solve(lambda v: v / 2, x, lambda _, b: f(b)),
    "custom_root": lambda f, x: lax.custom_root(lambda v: v - 2 * x, x, lambda _, guess: f(guess), lambda _, y: y),
}
# By the name of the primitive.
OPAQUE = {
    "unknown_call": lambda f, x: unknown_p.bind(x, body=jax.make_jaxpr(f)(x)),
    "custom_vmap_call": in_custom_vmap,
    "composite": lambda f, x: lax.composite(f, "test.double")(x),
    "linear_call": lambda f, x: jax.custom_derivatives.linear_call(lambda _, v: f(v), lambda _, v: 2 * v, (), x),
    "reduce": lambda f, x: lax.reduce(x[None], np.float32(0), lambda a, b: f(a + b) / 2, (0,)) * 2,
    "pallas_call": in_pallas,
    "compute_on": in_compute_on,
}
doublings = pytest.mark.parametrize(
    "double", [lambda x: tap(2 * x, "inner"), jax.named_scope("inner")(lambda x: 2 * x)], ids=["tag", "scope"]
)


@pytest.mark.parametrize("solver", SOLVERS)
@doublings
def test_a_site_in_the_body_of_a_solver_is_captured(solver, double):
    fn = lambda x: tap(SOLVERS[solver](double, x), "outer")
    y, taps = jax.jit(jaxtap.transform(fn))(X)
    assert_close((y, dict(taps.intermediates)), (2 * X, {"inner": 2 * X, "outer": 2 * X}))
    assert not taps.skipped
    assert jax.make_jaxpr(jaxtap.transform(fn))(X).effects == jax.make_jaxpr(fn)(X).effects


@pytest.mark.parametrize("primitive", OPAQUE)
@doublings
def test_a_site_in_any_other_body_is_reported(primitive, double):
    fn = lambda x: tap(OPAQUE[primitive](double, x), "outer")
    with pytest.warns(jaxtap.JaxtapWarning, match=f"'inner': it is inside {primitive},"):
        y, taps = jax.jit(jaxtap.transform(fn))(X)
    assert_close((y, dict(taps.intermediates)), (2 * X, {"outer": 2 * X}))
    assert list(taps.skipped) == ["inner"]
    assert primitive in taps.skipped["inner"]["intermediates"]
    with pytest.warns(jaxtap.JaxtapWarning):
        assert jax.make_jaxpr(jaxtap.transform(fn))(X).effects == jax.make_jaxpr(fn)(X).effects


@pytest.mark.filterwarnings("ignore::jaxtap.JaxtapWarning")
@pytest.mark.parametrize("name", ["linear_solve", "custom_root"])
def test_a_gradient_passes_an_implicit_solver_that_holds_a_site(name):
    double = lambda x: tap(2 * x, "inner")
    solve = {
        "linear_solve": lambda x: lax.custom_linear_solve(lambda v: v / 2, x, lambda _, b: double(b), symmetric=True),
        "custom_root": lambda x: SOLVERS["custom_root"](double, x),
    }[name]
    grad, taps = jaxtap.grad_with_taps(lambda x: solve(tap(x, "before")).sum())(X)
    assert_close((grad, taps.adjoints["before"]), (np.full(X.shape, 2),) * 2)
    assert any(path.startswith("inner") and "adjoints" in gaps for path, gaps in taps.skipped.items())


# jaxtap rewrites these.
REWRITTEN = {"jit", "scan", "while", "cond", "remat", "remat_opt", "shard_map", "custom_jvp_call", "custom_vjp_call"}
# These keep each body in a parameter of its own, or in a tuple, which is where jaxtap looks for sites to report.
REPORTED = {
    *("async_start", "call_thunky", "closed_call", "collective_group", "composite", "compute_on", "cudnn_fusion"),
    *("custom_partitioning", "custom_vmap", "eval_jaxpr", "fused", "linear_call", "linear_solve", "program_order"),
    *("reduce", "reduce_window", "run_state", "select_and_scatter", "xla_metadata_call"),
    *("scatter", "scatter_add", "scatter_max", "scatter_min", "scatter_mul", "scatter_sub"),
    *("_dot_product_attention_bwd", "_dot_product_attention_fwd"),
}


def primitives_bound_with_a_body():
    """Reads JAX's source, since many primitives exist only once their module is imported."""
    for path in pathlib.Path(jax.__file__).parent.rglob("*.py"):
        text = path.read_text(encoding="utf-8")
        is_kernel_language = not {"pallas", "mosaic"}.isdisjoint(path.parts)  # All of that is inside `pallas_call`.
        if is_kernel_language or "_p.bind(" not in text or "jaxpr" not in text:
            continue
        for node in ast.walk(ast.parse(text)):
            is_bind = isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "bind"
            if is_bind and any(re.search(r"jaxpr|branches|subfuns|^call(ee)?$", k.arg or "") for k in node.keywords):
                yield from re.findall(r"(\w+)_p\.bind$", ast.unparse(node.func))


def test_jax_has_no_primitive_with_a_body_that_nobody_has_looked_at():
    found = set(primitives_bound_with_a_body())
    assert found >= REWRITTEN
    assert found <= REWRITTEN | REPORTED, "Give each new primitive a rule, or check that its sites are reported."


# jaxtap turns these into constructs that it rewrites.
HIJAX_REWRITTEN = {"RematTraced", "CustomVJPTraced", "CustomJVPTraced", "CustomRoot"}
# These have their bodies among their parameters, where jaxtap looks for sites to report.
HIJAX_REPORTED = {"Scan3", "OptRemat", "Fusible", "CustomRemat"}


def hijax_primitives_with_a_body():
    for path in pathlib.Path(jax.__file__).parent.rglob("*.py"):
        text = path.read_text(encoding="utf-8")
        for node in ast.walk(ast.parse(text)) if "HiPrim" in text else ():
            if isinstance(node, ast.ClassDef) and any("HiPrim" in ast.unparse(base) for base in node.bases):
                [constructor] = [each for each in node.body if getattr(each, "name", "") == "__init__"] or [None]
                if constructor and re.search(r"jaxpr|traced", ast.unparse(constructor.args)):
                    yield node.name


def test_jax_has_no_hijax_primitive_with_a_body_that_nobody_has_looked_at():
    found = set(hijax_primitives_with_a_body())
    assert found >= {"RematTraced", "CustomVJPTraced"}
    assert found <= HIJAX_REWRITTEN | HIJAX_REPORTED, "Describe each new one in constructs.py, or check its report."


@pytest.mark.parametrize("derivative", [jax.grad, jax.hessian])
def test_equations_that_repeat_keep_their_own_parameters_and_leave_no_call(derivative):
    def chain(x):
        for shift, power, scale in [(1, 2, 0.5), (1, 2, 0.25), (2, 3, 0.5), (1, 3, -0.25), (2, 2, 0.5)]:
            rolled = jax.lax.concatenate([jax.lax.slice(x, (shift,), (3,)), jax.lax.slice(x, (0,), (shift,))], 0)
            x = jaxtap.tap(jax.lax.sin(jax.lax.add(x, jax.lax.mul(jax.lax.integer_pow(rolled, power), scale))), "x")
        return jax.lax.reduce_sum(x, (0,))

    tapped = jaxtap.transform(derivative(chain), capture="intermediates")
    np.testing.assert_allclose(tapped(ONE_THREE_TWO)[0], derivative(chain)(ONE_THREE_TWO), rtol=1e-5)
    assert "name=<lambda>" not in str(jax.make_jaxpr(tapped)(ONE_THREE_TWO))
