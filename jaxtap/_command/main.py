"""Reads the command line, and runs the user's program within `watching`."""

from __future__ import annotations

import argparse
import atexit
import contextlib
import logging
import re
import sys

from jaxtap._api.attaching import watching
from jaxtap._api.step_search import logger
from jaxtap._command import outputs, programs
from jaxtap._command.programs import UsageError
from jaxtap._errors import bypassing_filters, printable
from jaxtap._jax.environment import reading_environment_at_import

_USAGE = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGUMENT ...]"
_DESCRIPTION = """\
Runs a JAX training script as python would, and logs what happens inside its
training step: statistics of each layer's values, weights and adjoints, and of
the optimizer's gradients and updates. They are printed, unless --logdir or
--save is given. All that follows the script or the module is its own."""
_EXAMPLES = """\
examples:
  jaxtap --every 100 train.py --learning-rate 3e-4
  jaxtap --every 100 --logdir logs -m package.train
  jaxtap --every 100 --save run --where 'attn*' --where 'gelu()' train.py

The exit status is the script's. If the step cannot be watched, a warning says
why, and the script runs on. Of several processes, only the first writes."""


def _count(text: str, least: int) -> int:
    if not text.isdecimal() or not least <= int(text) < 2**31 - 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least {least}, such as 100, and is {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "jaxtap",
        _USAGE,
        _DESCRIPTION,
        _EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--every", metavar="N", type=lambda text: _count(text, 1), default=1, help="log every N-th step (default: 1)")
    add(
        "--start",
        metavar="N",
        type=lambda text: _count(text, 0),
        default=0,
        help="the number of the first step, for a run that resumes (default: 0)",
    )
    add("--logdir", metavar="FOLDER", help="write TensorBoard's files here; needs tensorboardX")
    add("--save", metavar="FOLDER", help="write a safetensors file for each logged step here; jaxtap.load reads one")
    add(
        "--where",
        metavar="PATTERN",
        action="append",
        help="log only the sites whose paths end so: 'mlp/Dense_0', 'block*/attn', or 'gelu()' for the calls of a "
        "function; may be repeated (default: every module, scope and tag)",
    )
    add(
        "--step",
        metavar="NAME",
        help="the name of the jitted function to watch (default: the first that takes a gradient and holds a site)",
    )
    add("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    add("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _announce_on_stderr() -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("jaxtap: %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # Or a script that sets up logging would show each line twice.
    bypassing_filters.set()


def main() -> None:
    parser = _parser()
    options, unknown = parser.parse_known_args()
    if unknown:
        option = unknown[0].partition("=")[0]
        meant = programs.suggestion(option, re.findall(r"--\w+", parser.format_help()))
        parser.error(f"there is no option {option!r}.{meant or ' Those of the script come after it.'}")
    program = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not program:
        parser.error("give the script to run, as in: jaxtap --every 100 train.py")
    name, *arguments = program
    try:
        run = programs.module(name) if options.is_module else programs.script(name)
        output = outputs.Output(options.logdir, options.save)
    except UsageError as error:
        parser.exit(2, f"jaxtap: {printable(str(error))}\n")
    _announce_on_stderr()
    sys.argv[:] = [name, *arguments]
    with contextlib.ExitStack() as stack:
        stack.callback(output.close)
        stack.enter_context(
            watching(output.write, step=options.step, every=options.every, start=options.start, where=options.where)
        )
        try:
            with reading_environment_at_import():
                run()
        except SystemExit as end:
            if end.code not in (0, None):  # As under `absl.app`, a script may also end well by `sys.exit`.
                raise
        atexit.register(stack.pop_all().close)  # Python first waits for the script's threads, which may still train.
