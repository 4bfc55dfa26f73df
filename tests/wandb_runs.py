"""Logs to offline runs of Weights & Biases, each in a folder of its name within the current one."""

import gc
import json
import os
import shutil
import tracemalloc
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import jaxtap
from jaxtap._display import wandb as display

STEPS = 6
# For each training step, the options of the user's own call of `run.log`, or `None` for no call.
USERS = {
    "unnumbered": lambda i: {},
    "by_step": lambda i: {"step": i},
    "by_step_committed": lambda i: {"step": i, "commit": True},
    "by_tokens": lambda i: {"step": 1000 * i},
    "by_epoch": lambda i: {"step": i // 3} if i % 3 == 2 else None,
    "committed_seldom": lambda i: {"commit": i % 3 == 2},
    "silent": lambda i: None,
}
WIDE = np.array([-1e300, -3.0, 1e-300, 1e300])


def train(run, user, outer=lambda fn: fn, **options):
    step = outer(jaxtap.watch(lambda x: jaxtap.tap(x, "x"), jaxtap.to_wandb(run, **options), reduce=jaxtap.absmax))
    for i in range(STEPS):
        step(jnp.float32(10 + i))
        if (how := USERS[user](i)) is not None:
            run.log({f"loss{i}": i}, **how)


def start(name, mode="offline"):
    import wandb

    os.mkdir(name)
    quiet = {"x_disable_stats": True, "x_disable_meta": True, "x_disable_machine_info": True, "disable_git": True}
    return wandb.init(dir=name, mode=mode, settings=wandb.Settings(console="off", silent=True, **quiet))


def bytes_per_waiting_row(run, rows=200):
    taps = jaxtap.transform(jax.vmap(lambda x: jaxtap.tap(x, "x")), reduce=jnp.negative)(np.ones(20, np.float32))[1]
    log, sizes = jaxtap.to_wandb(run), []
    tracemalloc.start()
    for _ in range(2):
        for step in range(rows):
            log(taps, step)
        gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    return (sizes[1] - sizes[0]) // rows


def main():
    for user in USERS:
        with start(user) as run:
            train(run, user)
    with start("traced") as run:
        train(run, "by_epoch", jax.jit)
    with start("disabled", mode="disabled") as run:
        train(run, "by_step")
    with start("two_loggers") as run:
        train(run, "silent")
        train(run, "by_epoch")
    with start("histograms") as run, jax.enable_x64():
        fn = lambda x, y: (jaxtap.tap(x, "a*b"), jaxtap.tap(y, "wide"))
        jaxtap.watch(fn, jaxtap.to_wandb(run), reduce=jaxtap.histogram())(np.float32([1, 1.5, 5]), WIDE)
    with start("long") as run:
        print(f"Bytes kept for each waiting row: {bytes_per_waiting_row(run)}")
    with start("interrupted") as run:
        train(run, "by_epoch")
        shutil.copy(os.path.join(run.dir, "jaxtap-waiting.jsonl"), "left.jsonl")  # As a kill would leave it now.
    with start("recovered") as run, open("left.jsonl") as lines:
        for line in lines:
            run.log(json.loads(line))
    display._PATIENCE = -1
    with start("committing") as run:
        train(run, "unnumbered", commit=True)
        print(f"Rows before the end: {run.step}")
    with warnings.catch_warnings(record=True, action="always") as caught:
        train(start("never_finished"), "by_epoch")
    print(*(each.message for each in caught if each.category is jaxtap.JaxtapWarning), sep="\n")


if __name__ == "__main__":
    main()
