"""The tags of `to_tensorboard`, and its other writers."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboardX import SummaryWriter

import jaxtap


def read_back(folder):
    events = EventAccumulator(str(folder)).Reload()
    return {tag: [event.value for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def tagged(names, first=0):
    fn = lambda xs: [jaxtap.tap(x, name) for x, name in zip(xs, names, strict=True)]
    return jaxtap.transform(fn)(list(np.arange(first, first + len(names), dtype=np.float32)))[1]


def test_sites_keep_apart_even_if_other_loggers_write_them(tmp_path):
    awkward = ["a" + "".join(letters) for letters in itertools.product("-_ :1", repeat=2)]
    groups = ["block", "block", "self-attn.0"], ["block_1", "block--1", "block-1", "a--x20-1", *awkward]
    with SummaryWriter(str(tmp_path)) as writer:
        jaxtap.to_tensorboard(writer)(tagged(groups[0]), 0)
        jaxtap.to_tensorboard(writer)(tagged(groups[1], first=3), 1)
    found = read_back(tmp_path)
    assert sorted(found.values()) == [[value] for value in range(sum(map(len, groups)))]
    plain = {"block--1": [1], "self-attn.0": [2], "block_1": [3], "block-1": [5]}
    assert {name: found[f"intermediates/{name}"] for name in plain} == plain


def test_a_row_keeps_apart_from_sites_that_are_named_like_it(tmp_path):
    def fn(x):
        return jax.lax.map(lambda x: jaxtap.tap(x, "a"), x), jaxtap.tap(3 * x[0], "a/0"), jaxtap.tap(4 * x[0], "a[0]")

    with SummaryWriter(str(tmp_path)) as writer:
        jaxtap.watch(fn, jaxtap.to_tensorboard(writer), reduce=jaxtap.absmax)(jnp.array([1.0, 2.0]))
    assert sorted(read_back(tmp_path).values()) == [[1], [2], [3], [4]]


def log_two_calls(writer):
    fn = lambda x: jaxtap.tap(2 * jaxtap.tap(x, "x"), "x")
    reduce = {"peak": jaxtap.absmax, "bins": jaxtap.histogram()}
    jaxtap.watch(fn, jaxtap.to_tensorboard(writer), reduce=reduce, start=7)(jnp.array([1, 1.5, 5]))


def test_a_histogram_without_edges_is_written_from_its_first_filled_bin_to_its_last(tmp_path):
    with SummaryWriter(str(tmp_path)) as writer:
        log_two_calls(writer)
    [event] = EventAccumulator(str(tmp_path)).Reload().Histograms("intermediates/x--0/bins")
    written = event.histogram_value
    assert (written.min, written.bucket_limit, written.bucket) == (1, [2, 4, 8], [2, 0, 1])


# The real writers need TensorFlow. These have their signatures.
class FlaxWriter(dict):
    def scalar(self, tag, value, step):
        self[tag, step] = value

    def write(self, tag, tensor, step, metadata=None):
        self[tag, step] = metadata.plugin_data.plugin_name, tensor.tolist()


class CluWriter(dict):
    def write_scalars(self, step, scalars):
        self.update({(tag, step): value for tag, value in scalars.items()})

    def write_summaries(self, step, values, metadata=None):
        for tag, tensor in values.items():
            self[tag, step] = metadata[tag].plugin_data.plugin_name, tensor.tolist()


@pytest.mark.parametrize("kind", [FlaxWriter, CluWriter])
def test_the_writers_of_flax_and_clu(kind):
    log_two_calls(writer := kind())
    assert writer == {
        ("intermediates/x#0/peak", 7): 5,
        ("intermediates/x#1/peak", 7): 10,
        ("intermediates/x#0/bins", 7): ("histograms", [[1, 2, 2], [2, 4, 0], [4, 8, 1]]),
        ("intermediates/x#1/bins", 7): ("histograms", [[2, 4, 2], [4, 8, 0], [8, 16, 1]]),
    }
