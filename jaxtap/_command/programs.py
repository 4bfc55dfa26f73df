"""Finds a script or a module, and runs it as `python` would."""

from __future__ import annotations

import builtins
import difflib
import functools
import importlib.machinery
import importlib.util
import os
import pathlib
import pkgutil
import re
import runpy
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any


class UsageError(Exception):
    """What is wrong with the command line, found before the program starts."""


def suggestion(wanted: str, names: Iterable[str]) -> str:
    return "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(wanted, names, n=1))


def _search_first(folder: str) -> None:
    """Python has put the working directory there for `-m jaxtap`, or the console script's own folder."""
    if not sys.flags.safe_path:
        sys.path[0] = folder


def script(name: str) -> Callable[[], object]:
    path = pathlib.Path(name)
    if not path.exists():
        raise UsageError(f"There is no script {name!r}.{_meant_by_script(path)}")
    if path.is_dir() and not (path / "__main__.py").is_file():
        scripts = sorted(map(str, path.glob("*.py")))
        raise UsageError(f"{name!r} is a folder without a __main__.py.{suggestion(str(path / 'train.py'), scripts)}")
    if not os.access(path, os.R_OK):
        raise UsageError(f"The script {name!r} may not be read.")
    if path.suffix == ".pyc" or pkgutil.get_importer(name) is not None:  # Also a folder or a zip file.
        _search_first(str(path.resolve().parent if path.suffix == ".pyc" else path.resolve()))
        return functools.partial(runpy.run_path, name, run_name="__main__")
    _search_first(str(path.resolve().parent))
    return functools.partial(_run_source, os.path.abspath(name))


def _meant_by_script(path: pathlib.Path) -> str:
    if re.fullmatch(r"python[\d.]*", str(path)):
        return f" Leave out {str(path)!r}: jaxtap takes its place."
    _search_first(os.getcwd())
    nearby = [*path.parent.glob("*.py"), *pathlib.Path().glob(f"*/{pathlib.Path(path.name).stem}.py")]
    if meant := suggestion(str(path), map(str, nearby)):
        return meant
    is_module = all(part.isidentifier() for part in str(path).split(".")) and _missing_part(str(path)) is None
    return f" To run the module, write -m {path}." if is_module else f" The working directory is {os.getcwd()!r}."


def _run_as_main(code: types.CodeType, main: types.ModuleType) -> None:
    """Unlike `runpy`, it leaves `sys.argv` and `__main__` in place for threads and `atexit`."""
    vars(main).update(__name__="__main__", __builtins__=builtins)
    sys.modules["__main__"] = main
    exec(code, vars(main))


def _run_source(file: str) -> None:
    loader = importlib.machinery.SourceFileLoader("__main__", file)
    main = types.ModuleType("__main__")
    vars(main).update(__file__=file, __cached__=None, __loader__=loader)
    _run_as_main(compile(loader.get_data(file), file, "exec", dont_inherit=True), main)


def _run_module(name: str) -> None:
    spec: Any = importlib.util.find_spec(name)  # This imports the packages around it.
    sys.argv[0] = spec.origin
    _run_as_main(spec.loader.get_code(spec.name), importlib.util.module_from_spec(spec))


def _missing_part(name: str) -> tuple[str, Sequence[str] | None] | None:
    """The first package or module on the way that is not there, and where it was sought. It imports none."""
    found, folders = [], None
    for part in name.split("."):
        found.append(part)
        if folders is None:
            spec = importlib.util.find_spec(part) if part else None
        else:
            spec = importlib.machinery.PathFinder.find_spec(part, folders)
        if spec is None:
            return ".".join(found), folders
        folders = list(spec.submodule_search_locations or ())
    return None


def module(name: str) -> Callable[[], object]:
    _search_first(os.getcwd())
    main = f"{name}.__main__"
    if (missing := _missing_part(main)) is None:
        return functools.partial(_run_module, main)
    absent, folders = missing
    if absent == main and not folders:  # It is no package.
        return functools.partial(_run_module, name)
    if os.path.isfile(name):
        raise UsageError(f"There is no module {name!r}. To run that script, leave out -m.")
    modules = [each.name for each in pkgutil.iter_modules(folders)]
    if absent == main:
        meant = suggestion(f"{name}.train", (f"{name}.{each}" for each in modules))
        raise UsageError(f"{name!r} is a package without a __main__.py.{meant}")
    package, dot, part = absent.rpartition(".")
    close = difflib.get_close_matches(part, modules, n=1)
    meant = "".join(f" Did you mean {package + dot + each + name.removeprefix(absent)!r}?" for each in close)
    raise UsageError(f"There is no module {name!r}.{meant}")
