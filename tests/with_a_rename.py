"""Runs a program on a JAX and Flax in whose source one word has been renamed: `with_a_rename.py WORD PROGRAM`."""

import importlib.machinery
import re
import sys
import warnings

word, program = sys.argv[1:]
get_code = importlib.machinery.SourceFileLoader.get_code


def get_renamed_code(loader, module):
    if module.startswith(("jax.", "flax.")) and word in (source := loader.get_source(module)):
        return compile(re.sub(rf"\b{word}\b", "renamed", source), loader.path, "exec")
    return get_code(loader, module)


importlib.machinery.SourceFileLoader.get_code = get_renamed_code

import flax  # noqa: E402
import jax  # noqa: E402

flax.__version__ = "99.0"
names = {"jax": jax, "tap": lambda value, name: value}
exec(program, names)
names["fn"](1.0)
print("JAX still works", flush=True)

import jaxtap  # noqa: E402

warnings.simplefilter("error", jaxtap.JaxtapWarning)
names["tap"] = jaxtap.tap
exec(program, names)
jaxtap.transform(names["fn"])(1.0)
