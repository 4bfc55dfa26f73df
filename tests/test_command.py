"""`python -m jaxtap`. The answers are worked by hand, or come from running the same script with `python`."""

import importlib
import json
import os
import pathlib
import signal
import socket
import subprocess
import sys
import tomllib

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import jaxtap

ROOT = pathlib.Path(jaxtap.__file__).parent.parent
JAXTAP = [sys.executable, "-m", "jaxtap"]

# The step halves `w`, so the adjoint of `y` is 8, 4, 2 and so on.
STEP = """
import jax

def loss(w):
    with jax.named_scope("y"):
        y = w * 1
    return (y**2).sum()

@jax.jit
def descend(w):
    return w - 0.25 * jax.grad(loss)(w)

def train(steps, w=4.0):
    for _ in range(steps):
        w = descend(w)
    return w
"""
SELF_PORTRAIT = """
import json, sys
main = sys.modules["__main__"]
spec = __spec__ and __spec__.name
print(json.dumps([sys.argv, sys.path[0], __name__, __file__, __package__, spec, vars(main) is globals()]))
"""


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    (tmp_path / "package").mkdir()
    (tmp_path / "package/__init__.py").touch()


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def saved_adjoints(folder):
    return [jaxtap.load(file).adjoints["y"]["absmax"] for file in sorted(pathlib.Path(folder).iterdir())]


def logged_adjoints(folder):
    events = EventAccumulator(folder).Reload().Scalars("adjoints/y/absmax")
    return [(event.step, event.value) for event in events]


@pytest.mark.parametrize("program", [["package/train.py"], ["-m", "package.train"]], ids=["script", "module"])
def test_a_program_runs_as_under_python_and_its_taps_are_printed(program):
    script, arguments = pathlib.Path("package/train.py"), [*program, "--every", "x", "--", "-m", "--help"]
    script.write_text(SELF_PORTRAIT)
    expected = run(sys.executable, *arguments).stdout
    # JAX reads the first variable at its import, and never sees the second.
    settings = "import os\nos.environ['JAX_ENABLE_X64'] = '1'\nimport jax\nos.environ['JAX_DISABLE_JIT'] = '1'\n"
    script.write_text(f"{SELF_PORTRAIT}{settings}{STEP}print(train(3).dtype)\nsys.exit(7)")
    result = run(*JAXTAP, "--every", "2", "--start", "1", "--where", "y", "--step", "descend", *arguments)
    portrait, title, _, row, dtype = result.stdout.splitlines()
    assert (result.returncode, json.loads(portrait), dtype) == (7, json.loads(expected), "float64")
    assert (title.split(":")[0], row.split()[0], row.split()[-2:]) == ("Step 2", "y", ["2", "4"])
    [announcement] = result.stderr.splitlines()
    assert announcement.startswith(f"jaxtap: Watching 'descend' at {script.absolute()}:")


def test_ctrl_c_passes_through_and_leaves_whole_logs():
    interrupt = "signal.signal(signal.SIGINT, signal.default_int_handler); signal.raise_signal(signal.SIGINT)"
    pathlib.Path("train.py").write_text(f"import os, signal{STEP}os.chdir('package'); train(5); {interrupt}")
    result = run(*JAXTAP, "--every", "2", "--start", "8", "--save", "run", "--logdir", "logs/new", "train.py")
    assert (result.returncode, result.stdout) == (-signal.SIGINT, "")
    assert result.stderr.splitlines()[-1] == "KeyboardInterrupt"
    assert saved_adjoints("run") == [8, 2, 0.5]
    assert logged_adjoints("logs/new") == [(8, 8), (10, 2), (12, 0.5)]


def test_a_log_that_cannot_be_written_costs_one_warning_and_a_late_thread_is_watched():
    damage = "warnings.simplefilter('ignore'); os.rmdir('logs'); open('logs', 'w')"
    work = "threading.main_thread().join(), print(sys.modules['__main__'].train(2))"
    late = f"threading.Thread(target=lambda: ({work})).start(); sys.exit()"
    pathlib.Path("package/__main__.py").write_text(f"import os, sys, threading, warnings{STEP}{damage}; {late}")
    result = run(*JAXTAP, "--save", "run", "--logdir", "logs", "-m", "package")
    assert (result.returncode, result.stdout) == (0, "1.0\n")
    assert result.stderr.count("JaxtapWarning") == 1
    assert "cannot write step 0" in result.stderr
    assert saved_adjoints("run") == [8, 4]


def test_of_two_processes_only_one_writes():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    pathlib.Path("train.py").write_text(f"""import sys, numpy{STEP}
rank = int(sys.argv[1])
jax.config.update("jax_num_cpu_devices", 1)
jax.distributed.initialize({address!r}, 2, rank, coordinator_bind_address={address!r})
step, w = jax.pmap(descend), numpy.full(1, 4.0 + 4 * rank)
print(step(step(w))[0])
""")
    command = [*JAXTAP, "--save", "run", "--logdir", "logs", "train.py"]
    processes = [subprocess.Popen([*command, str(rank)], stdout=subprocess.PIPE, text=True) for rank in range(2)]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    assert [output.splitlines()[-1] for output in outputs] == ["1.0", "2.0"]
    assert [rows.tolist() for rows in saved_adjoints("run")] == [[8, 16], [4, 8]]
    assert len(os.listdir("logs")) == 1
    assert logged_adjoints("logs") == [(0, 16), (1, 8)]


@pytest.fixture
def refusal(monkeypatch, capsys):
    """Calls the console script in this process, and gives its exit status and what it has printed."""
    module, name = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]["jaxtap"].split(":")
    pathlib.Path("package/train.py").write_text("raise AssertionError('The script has started.')")

    def refusal(*arguments):
        monkeypatch.setattr(sys, "argv", ["jaxtap", *arguments])
        monkeypatch.setattr(sys, "path", list(sys.path))
        with pytest.raises(SystemExit) as caught:
            getattr(importlib.import_module(module), name)()
        return caught.value.code, "".join(capsys.readouterr())

    return refusal


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "give the script"),
        ("package/trian.py", "Did you mean 'package/train.py'?"),
        ("train.py", "Did you mean 'package/train.py'?"),
        ("package.train", "write -m package.train"),
        ("package", "without a __main__.py. Did you mean 'package/train.py'?"),
        ("nowhere/x.py", "The working directory is"),
        ("-m package.trian", "Did you mean 'package.train'?"),
        ("-m pakcage.train", "Did you mean 'package.train'?"),
        ("-m package/train.py", "leave out -m"),
        ("-m package", "without a __main__.py. Did you mean 'package.train'?"),
        ("python3 package/train.py", "Leave out 'python3'"),
        ("--every 0 package/train.py", "at least 1"),
        ("--start x package/train.py", "whole number"),
        ("--evry 2 package/train.py", "Did you mean '--every'?"),
        ("--batch=2 package/train.py", "come after it"),
        ("--save package/train.py", "give the script"),
        ("--save package/train.py/run package/train.py", "train.py' is a file. Give --save another folder"),
        ("--logdir gs://bucket/logs package/train.py", "a folder on this machine"),
    ],
)
def test_bad_input_gets_one_message_before_the_script_starts(arguments, words, refusal):
    status, message = refusal(*arguments.split())
    assert status == 2
    assert words in message.splitlines()[-1]


def test_logdir_says_what_to_install(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    assert "pip install tensorboardX" in refusal("--logdir", "logs", "package/train.py")[1]


def test_help_has_every_option_and_an_example(refusal):
    status, text = refusal("--help")
    assert status == 0
    for words in ("--every N", "--start N", "--where", "--step", "--logdir", "--save", "jaxtap --every 100 train.py"):
        assert words in text
