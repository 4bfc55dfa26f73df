"""A harmless refactoring of JAX or Flax never changes a result in silence."""

import collections
import functools
import importlib.util
import inspect
import pathlib
import subprocess
import sys
import threading
import types
import warnings

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from flax.core import axes_scan
from flax.nnx.transforms import iteration
from jax._src import source_info_util
from jax._src.interpreters import ad, partial_eval
from jax._src.lax.control_flow import conditionals, loops

import jaxtap
from jaxtap._api import self_check
from jaxtap._marking import carries


def renamed_code(code, inner):
    if inner is None:
        return code.replace(co_name="renamed", co_qualname="renamed")

    def visit(const):
        if not isinstance(const, types.CodeType):
            return const
        return renamed_code(const, None if const.co_name == inner else inner)

    return code.replace(co_consts=tuple(map(visit, code.co_consts)))


def scaled_gradient(scale):
    fn = jax.custom_vjp(lambda x: x)
    fn.defvjp(lambda x: (x, None), lambda _, g: (scale * g,))
    return jax.grad(lambda x: jaxtap.transform(lambda x: fn(jaxtap.tap(x, "x")))(x)[0])(1.0)


def own_rules():
    return [float(scaled_gradient(scale)) for scale in (1, 5)], [1, 5]


def invariant_rows(wrap=lambda f: f):
    loss = wrap(lambda w: jax.lax.scan(lambda h, _: (h + jaxtap.tap(w, "w"), None), w, length=3)[0])
    return jaxtap.grad_with_taps(loss)(2.0)[1].intermediates["w"].tolist(), [2, 2, 2]


def forward_rule_once():
    fn = jax.custom_jvp(lambda x: x)
    fn.defjvp(lambda primals, tangents: (jaxtap.tap(2 * primals[0], "y"), tangents[0]))
    return float(jaxtap.grad_with_taps(fn)(2.0)[1].intermediates["y"]), 4


def batched_branch():
    fold = lambda x: jax.lax.cond(x > 0, lambda: jaxtap.tap(2 * x, "y"), lambda: jaxtap.tap(-x, "y"))
    return jaxtap.transform(jax.vmap(fold))(jnp.array([1.0, -1]))[1].ran["y#0"].tolist(), [True, False]


def shapes(fn):
    return {site.path: site.shape for site in jaxtap.sites(fn)(jnp.ones(2))}


class Cell(nn.Module):
    def __call__(self, h, _):
        return 2 * h, None


def fori_carry():
    return shapes(lambda x: jax.lax.fori_loop(0, 3, lambda _, h: 2 * h, x)), {"scan": (3, 2)}


def linen_scan():
    found = shapes(lambda x: nn.scan(Cell, length=3)(name="cell").apply({}, x, None))
    return found, {"cell": ((3, 2), None), "scan": (3, 2)}


def nnx_scan():
    return shapes(nnx.scan(lambda h: 2 * h, in_axes=nnx.Carry, out_axes=nnx.Carry, length=3)), {"scan": (3, 2)}


def einsum_scope():
    return shapes(lambda x: jnp.einsum("i,i->", x, x)), {}


RENAMES = {
    "JVPTrace": (ad.JVPTrace, None, own_rules),
    "LinearizeTrace": (ad.LinearizeTrace, None, own_rules),
    "Transform": (source_info_util.Transform, None, batched_branch),
    "_scan_known_hoisting": (loops._scan_known_hoisting, None, invariant_rows),
    "_scan_partial_eval_custom": (loops._scan_partial_eval_custom, None, lambda: invariant_rows(jax.checkpoint)),
    "linearize_from_jvp": (ad.linearize_from_jvp, None, forward_rule_once),
    "cond": (conditionals.cond, None, batched_branch),
    "fori_loop": (jax.lax.fori_loop, None, fori_carry),
    "einsum": (jnp.einsum, None, einsum_scope),
    "scan_fn": (axes_scan.scan, "scan_fn", linen_scan),
    "body_fn": (axes_scan.scan, "body_fn", linen_scan),
    "scan_wrapper": (iteration._graph_updates_scan, "scan_wrapper", nnx_scan),
}


@pytest.mark.parametrize(("owner", "inner", "program"), RENAMES.values(), ids=RENAMES)
def test_a_renamed_function_or_class_changes_nothing_or_is_an_error(owner, inner, program, monkeypatch, request):
    found, expected = program()
    assert found == expected
    if isinstance(owner, type):
        request.addfinalizer(functools.partial(setattr, owner, "__name__", owner.__name__))
        owner.__name__ = "Renamed"
    else:
        monkeypatch.setattr(inspect.unwrap(owner), "__code__", renamed_code(inspect.unwrap(owner).__code__, inner))
    if inner is None:
        assert program()[0] == expected
    else:  # A function within another is known by its name alone.
        with pytest.raises(ImportError, match=inner):
            program()


@pytest.mark.parametrize(
    ("owner", "name", "module"),
    [
        (ad, "JVPTrace", "_interpreter.compat"),
        (ad, "LinearizeTrace", "_interpreter.compat"),
        (ad, "linearize_from_jvp", "_interpreter.compat"),
        (loops, "_scan_known_hoisting", "_interpreter.compat"),
        (loops, "_scan_partial_eval_custom", "_interpreter.compat"),
        (source_info_util, "Transform", "_interpreter.compat"),
        (partial_eval, "_memoize", "_interpreter.rule_traces"),
        (iteration, "_graph_updates_scan", "_frontends.nnx"),
        (axes_scan, "scan", "_frontends.linen"),
    ],
)
def test_a_name_that_is_gone_fails_the_import(owner, name, module, monkeypatch):
    spec = importlib.util.find_spec(f"jaxtap.{module}")
    monkeypatch.delattr(owner, name)
    with pytest.raises((ImportError, AttributeError), match=name):
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


PLAIN = "fn = jax.jit(jax.grad(lambda x: tap(x, 'x')))"
CUSTOM_VJP = """
same = jax.custom_vjp(lambda x: x)
same.defvjp(lambda x: (x.value, None), lambda _, g: (g,), symbolic_zeros=True)
fn = jax.grad(lambda x: tap(same(x), 'x'))
"""
REMAT = "jax.config.update('jax_remat3', True); fn = jax.checkpoint(lambda x: tap(x, 'x'))"
WORDS = dict.fromkeys(["parent_trace", "donated_invars", "is_setup", "rematted_computation"], PLAIN)
WORDS |= {"out_trees": CUSTOM_VJP}
if jax.__version_info__ >= (0, 12):
    WORDS |= {"custom_jvp3": PLAIN, "remat_rules": CUSTOM_VJP, "generic_batching": CUSTOM_VJP, "prevent_cse": REMAT}


@pytest.mark.parametrize(("word", "program"), WORDS.items(), ids=WORDS)
def test_a_word_that_is_renamed_throughout_the_source_is_an_error_or_a_warning(word, program):
    script = pathlib.Path(__file__).with_name("with_a_rename.py")
    run = subprocess.run([sys.executable, script, word, program], capture_output=True, text=True)
    assert run.stdout == "JAX still works\n", run.stderr
    assert run.returncode != 0
    assert word in run.stderr.rpartition("\n    ")[2], run.stderr


def test_the_self_check_finds_nothing_on_this_jax():
    assert self_check.differences() == []


@pytest.fixture
def untested(monkeypatch):
    monkeypatch.setattr(flax, "__version__", "99.0")
    monkeypatch.setattr(self_check, "_is_due", threading.Lock())


def test_an_untested_version_that_behaves_is_checked_once_in_silence(untested, monkeypatch):
    runs, differences = [], self_check.differences
    monkeypatch.setattr(self_check, "differences", lambda: runs.append(1) or differences())
    assert [jax.jit(jaxtap.transform(jnp.negative))(1.0)[0] for _ in range(2)] == [-1, -1]
    assert runs == [1]


def forget_wrappers(monkeypatch):
    monkeypatch.setattr(carries, "_wrappers", {})


def copy_scope_names(monkeypatch):
    extend = source_info_util.NameStack.extend
    monkeypatch.setattr(source_info_util.NameStack, "extend", lambda stack, name: extend(stack, "".join(name)))


def keep_constants_in_another_dict(monkeypatch):
    def set_attribute(frame, name, value):
        object.__setattr__(frame, name, collections.OrderedDict(value) if name == "constid_to_tracer" else value)

    monkeypatch.setattr(partial_eval.JaxprStackFrame, "__setattr__", set_attribute)


@pytest.mark.parametrize(
    ("change", "subject"),
    [(forget_wrappers, "carries"), (copy_scope_names, "NNX"), (keep_constants_in_another_dict, "finished traces")],
)
def test_an_untested_version_that_differs_gets_one_warning(untested, monkeypatch, change, subject):
    change(monkeypatch)
    with warnings.catch_warnings(record=True, action="always") as caught:
        jaxtap.sites(jnp.negative)(1.0), jaxtap.sites(jnp.negative)(1.0)
    [message] = [str(warning.message) for warning in caught]
    assert "Flax 99.0 differs" in message
    assert subject in message
