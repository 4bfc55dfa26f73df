"""What jaxtap imports, and what it replaces in JAX and for how long. Each program runs in a process of its own."""

import subprocess
import sys

import pytest

CONTENTS = """
import inspect, sys
import jax, jax.experimental.pallas
def contents():
    found = {}
    for module in [name for name in sys.modules if name.startswith("jax._src")]:
        for name, value in list(vars(sys.modules[module]).items()):
            if isinstance(value, type) and value.__module__ == module:
                found |= {(id(value), key): each for key, each in vars(value).items() if callable(each)}
                found[id(value), "__call__"] = inspect.getattr_static(value, "__call__", None)  # It may be inherited.
            elif type(value) is dict and not name.startswith("__"):
                found |= {(id(value), key): rule for key, rule in value.items() if callable(rule)}
            elif callable(value):
                found[id(sys.modules[module]), name] = value
    return found
before = contents()
def replaced():
    now = contents()
    return {key for key, value in before.items() if now.get(key) is not value}
import jaxtap
from jaxtap._jax import patches
def keys(*listed):
    return {(id(patch.owner), patch.key) for patch in listed}
groups = [each if isinstance(each, tuple) else (each,) for each in vars(patches).values()]
LISTED = keys(*(patch for group in groups for patch in group if isinstance(patch, patches.Patch)))
"""


def run_alone(script):
    result = subprocess.run([sys.executable, "-W", "error", "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-1500:]


def test_only_what_is_listed_is_replaced_and_only_for_as_long_as_it_says():
    run_alone(f"""{CONTENTS}
assert not replaced()
WHILE_WATCHING = keys(patches.MAKE_JIT, patches.PMAP_CACHE)
FOR_STREAMS = keys(patches.BATCH_COND, patches.BATCH_WHILE, patches.SPLIT_WHILE, patches.CALL_REMAT)
FOR_STREAMS |= keys(patches.CHECK_WHILE, patches.PRUNE, *patches.SCAN_HOISTING)
FOR_EFFECTS = keys(patches.NEW_EQUATION, patches.WHILE_TRANSPOSE, patches.WHILE_REMAT, *patches.REMAT_DCE)
def fn(x, error):
    assert replaced() == LISTED - WHILE_WATCHING - FOR_STREAMS
    if error:
        raise error
    return jaxtap.tap(x, "x")
for error in (None, KeyError, KeyboardInterrupt):
    try:
        jaxtap.transform(jax.grad(fn))(1.0, error)
    except (KeyError, KeyboardInterrupt):
        pass
    assert not replaced()
    try:
        with jaxtap.watching(lambda *_: None):
            assert replaced() == WHILE_WATCHING
            jax.jit(jax.grad(lambda x: jaxtap.tap(x, "x")))(1.0)
            if error:
                raise error
    except (KeyError, KeyboardInterrupt):
        pass
    assert not replaced()
jaxtap.stream(lambda x: jaxtap.tap(x, "x"), lambda _: None)(1.0)
assert replaced() == FOR_EFFECTS | FOR_STREAMS
""")


@pytest.mark.parametrize("library", ["jax", "flax.linen", "equinox"])
def test_jaxtap_imports_no_model_library(library):
    run_alone(f"""
import sys, jax, {library}
libraries = lambda: sys.modules.keys() & {{"flax", "flax.linen", "flax.nnx", "haiku", "equinox", "keras"}}
before = libraries()
import jaxtap
assert jaxtap.grad_with_taps(lambda x: jaxtap.tap(3 * x, "h") ** 2)(1.0)[1].adjoints["h"] == 6
assert jaxtap.find_nan(jax.numpy.log)(-1.0).operation == "log"
assert libraries() == before
""")
