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
from flax.core import axes_scan, lift
from flax.nnx.transforms import iteration
from jax._src import source_info_util
from jax._src.interpreters import partial_eval

import jaxtap
from jaxtap._api import self_check
from jaxtap._marking import carries


def with_inner_function_renamed(code, inner):
    def visit(const):
        if not isinstance(const, types.CodeType):
            return const
        if const.co_name == inner:
            return const.replace(co_name="renamed", co_qualname="renamed")
        return with_inner_function_renamed(const, inner)

    return code.replace(co_consts=tuple(map(visit, code.co_consts)))


def shapes(fn):
    return {site.path: site.shape for site in jaxtap.sites(fn)(jnp.ones(2))}


class Cell(nn.Module):
    def __call__(self, h, _):
        return 2 * h, None


class Growing(nn.Module):
    def __call__(self, h):
        return nn.while_loop(lambda _, h: h.sum() < 9, lambda _, h: 2 * h, self, h)


def linen_scan(**options):
    found = shapes(lambda x: nn.scan(Cell, length=3, **options)(name="cell").apply({}, x, None))
    return found, {"cell": ((3, 2), None), "scan": (3, 2)}


def linen_while():
    _, taps = jaxtap.transform(lambda x: Growing().apply({}, x), max_steps=3)(jnp.ones(2))
    return taps.carries["while"].tolist(), [[2, 2], [4, 4], [8, 8]]


def nnx_scan(**options):
    scan = nnx.scan(lambda h: 2 * h, in_axes=nnx.Carry, out_axes=nnx.Carry, length=3, **options)
    return shapes(scan), {"scan": (3, 2)}


# A function within another is known by its name alone. All others are known by identity.
INNER_FUNCTIONS = {
    "scan_fn": (axes_scan.scan, linen_scan),
    "body_fn": (axes_scan.scan, linen_scan),
    "simple_scan_fn": (axes_scan.scan, functools.partial(linen_scan, check_constancy_invariants=False)),
    "inner": (lift.while_loop, linen_while),
    "scan_wrapper": (iteration._graph_updates_scan, nnx_scan),
    "simple_scan_wrapper": (iteration._simple_scan, functools.partial(nnx_scan, graph=False, graph_updates=False)),
}


@pytest.mark.parametrize("inner", INNER_FUNCTIONS)
def test_a_renamed_inner_function_is_an_error(inner, monkeypatch):
    owner, program = INNER_FUNCTIONS[inner]
    found, expected = program()
    assert found == expected
    owner = inspect.unwrap(owner)
    monkeypatch.setattr(owner, "__code__", with_inner_function_renamed(owner.__code__, inner))
    with pytest.raises(ImportError, match=f"'{inner}'"):
        program()


# For modules of jaxtap: private names that each needs when it is loaded.
NEEDED = {
    "_jax.compat": [
        "jax._src.ad_checkpoint:RematTraced",
        "jax._src.callback:_OrderedIOEffect",
        "jax._src.custom_derivatives:remat_opt_p",
        "jax._src.hijax:CustomVJPTraced",
        "jax._src.interpreters.ad:JVPTrace",
        "jax._src.interpreters.ad:JVPTracer",
        "jax._src.interpreters.ad:LinearizeTrace",
        "jax._src.interpreters.partial_eval:DynamicJaxprTrace",
        "jax._src.sharding_impls:_internal_use_concrete_mesh",
        "jax._src.source_info_util:Scope",
        "jax._src.source_info_util:Transform",
        "jax._src.traceback_util:api_boundary",
    ],
    "_jax.patches": [
        "jax._src.ad_checkpoint:_trace_to_jaxpr",
        "jax._src.interpreters.ad:jvp",
        "jax._src.interpreters.ad:linearize",
        "jax._src.interpreters.ad:primitive_transposes",
        "jax._src.interpreters.batching:batch",
        "jax._src.interpreters.partial_eval:JaxprTrace",
        "jax._src.interpreters.partial_eval:new_eqn_recipe",
        "jax._src.interpreters.partial_eval:partial_eval_jaxpr_custom_rules",
        "jax._src.interpreters.partial_eval:trace_to_jaxpr",
        "jax._src.lax.control_flow.solves:_transpose_one_output",
        "jax._src.pjit:_infer_params_cached",
    ],
    "_jax.traces": ["jax._src.core:Trace"],
    "_frontends.linen": ["flax.core:apply", "flax.core.axes_scan:scan", "flax.core.lift:while_loop"],
    "_frontends.nnx.modules": [
        "flax.nnx.transforms.compilation:JitWrapped",
        "flax.nnx.transforms.iteration:_graph_updates_scan",
        "flax.nnx.transforms.iteration:_simple_scan",
    ],
    "_frontends.nnx.state": ["flax.nnx.graphlib:GRAPH_CONTEXT", "flax.nnx.pytreelib:PytreeState"],
    "_frontends.haiku": ["haiku._src.base:current_frame", "haiku._src.module:NameScopeModule"],
    "_frontends.equinox": ["equinox._jit:_JitWrapper", "equinox._module._prebuilt:BoundMethod"],
}


@pytest.mark.parametrize(("module", "needed"), [(module, each) for module, names in NEEDED.items() for each in names])
def test_a_name_that_is_gone_fails_the_import(module, needed, monkeypatch):
    owner, name = needed.split(":")
    spec = importlib.import_module(f"jaxtap.{module}").__spec__
    monkeypatch.delattr(importlib.import_module(owner), name)
    with pytest.raises((ImportError, AttributeError), match=f"'{name}'"):
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


# A front end is loaded only if its library is, so each program imports the one that it is about.
PLAIN = "fn = jax.jit(jax.grad(lambda x: tap(x, 'x')))"
CUSTOM_VJP = """
same = jax.custom_vjp(lambda x: x)
same.defvjp(lambda x: (x.value, None), lambda _, g: (g,), symbolic_zeros=True)
fn = jax.grad(lambda x: tap(same(x), 'x'))
"""
HIJAX_CUSTOM_VJP = "jax.config.update('jax_custom_vjp3', True)" + CUSTOM_VJP
REMAT = "jax.config.update('jax_remat3', True); fn = jax.checkpoint(lambda x: tap(x, 'x'))"
CONSTANT = "import numpy; fn = lambda x: x * tap(jax.numpy.asarray(numpy.ones(2)), 'ones')"
LINEN_SCAN = """
import flax.linen as nn
class Cell(nn.Module):
    def __call__(self, h, _):
        return 2 * h, None
fn = lambda x: nn.scan(Cell, length=2)().apply({}, x, None)
"""
NNX = """
from flax import nnx
fn = lambda x: nnx.Linear(1, 1, rngs=nnx.Rngs(0))(jax.numpy.full(1, x))
"""
WORDS = dict.fromkeys(["parent_trace", "donated_invars", "rematted_computation"], PLAIN)
WORDS |= dict.fromkeys(["_weakref", "requires_low", "constid_to_tracer", "process_custom_vjp_call"], PLAIN)
WORDS |= {"out_trees": CUSTOM_VJP, "subfuns": CUSTOM_VJP, "stage_value": CONSTANT}
WORDS |= {"init_mode": LINEN_SCAN, "is_setup": NNX}
if jax.__version_info__ >= (0, 12):
    WORDS |= {"custom_jvp3": PLAIN, "generic_batching": HIJAX_CUSTOM_VJP, "prevent_cse": REMAT}
# JAX is the one that misses these, so the message lacks the old word.
MESSAGES = {"subfuns": "KeyError: 'renamed'", "stage_value": "NotImplementedError: must override"}


@pytest.mark.parametrize(("word", "program"), WORDS.items(), ids=WORDS)
def test_a_word_that_is_renamed_throughout_the_source_is_an_error_or_a_warning(word, program):
    script = pathlib.Path(__file__).with_name("with_a_rename.py")
    run = subprocess.run([sys.executable, script, word, program], capture_output=True, text=True)
    assert run.stdout == "JAX still works\n", run.stderr
    assert run.returncode != 0
    assert MESSAGES.get(word, word) in run.stderr.rpartition("\n    ")[2], run.stderr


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
