"""A site's name stays text in streams, reprs, errors and warnings. The tests of tables cover those."""

import traceback
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import jaxtap

NAME, SPELLED = "a\x1b[2J\r\n\x9b\u202e", r"a\x1b[2J\r\n\x9b\u202e"
X = jnp.ones(2)


def named(x):
    return jaxtap.tap({NAME: x}, NAME)[NAME]


def looping(x):
    return jax.lax.while_loop(lambda x: x[0] < 3, lambda x: named(x + 1), jaxtap.tap(x, "start"))


def fail(*_):
    raise RuntimeError("It failed.")


class Failing(nn.Module):
    def __call__(self, x):
        fail()


def assert_is_text(shown):
    assert SPELLED in shown
    assert shown.replace("\n", "").isprintable()


def test_a_printed_event_takes_one_line(capsys):
    jaxtap.stream(named)(X)
    jax.effects_barrier()
    assert capsys.readouterr().out == f"intermediates {SPELLED}: {SPELLED}=[1., 1.]\n"


def test_reprs():
    events, (_, taps), sites = [], jaxtap.transform(named)(X), jaxtap.sites(named)(X)
    jaxtap.stream(named, events.append)(X)
    jax.effects_barrier()
    assert events[0].path == sites[0].path == NAME
    for shown in (events[0], taps.intermediates, sites, sites[0], jaxtap.compare(taps.intermediates, {NAME: -X})):
        assert_is_text(repr(shown))


@pytest.mark.parametrize(
    "call",
    [
        lambda: jaxtap.transform(named, where="other")(X),
        lambda: jaxtap.transform(named, reduce=fail)(X),
        lambda: jaxtap.transform(named, max_bytes=1)(X),
        lambda: jaxtap.transform(looping, where=NAME)(X),
        lambda: jaxtap.transform(named)(X)[1].scalars(),
        lambda: jaxtap.transform(named)(X)[1].intermediates.stack("other"),
        lambda: jaxtap.transform(Failing(name=NAME).apply)({}, X),
        lambda: jaxtap.stream(named, when=fail)(X),
        lambda: jaxtap.patch(named, intermediates={NAME: fail})(X),
        lambda: jaxtap.patch(named, intermediates={NAME: lambda _: (X, X)})(X),
    ],
)
def test_errors(call):
    with pytest.raises((ValueError, RuntimeError)) as caught:
        call()
    assert_is_text("".join(traceback.format_exception_only(caught.value)))


def test_a_warning():
    with pytest.warns(jaxtap.JaxtapWarning) as caught:
        jaxtap.transform(looping)(X)
    assert_is_text(str(caught[0].message))


@pytest.mark.parametrize("action", ["always", "error"])
def test_the_report_of_a_callback_that_quotes_the_name(action, capsys):
    def on_event(event):
        raise RuntimeError(event.path)

    with warnings.catch_warnings(record=True, action=action) as caught:
        jaxtap.stream(named, on_event)(X)
        jax.effects_barrier()
    assert_is_text(str(caught[0].message) if caught else capsys.readouterr().err)
