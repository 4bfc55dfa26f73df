"""`stream`: taps that go to the host while the program runs."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ParamSpec, TypeVar

from jaxtap._api.invocation import Invocation
from jaxtap._api.late_rules import LateRules
from jaxtap._api.pipeline import survey_call
from jaxtap._api.running import Job, Marked, run
from jaxtap._api.wrapping import wraps
from jaxtap._jax import compat
from jaxtap._lowering.base import Lowering
from jaxtap._lowering.extras import asked_by, check_names
from jaxtap._lowering.loop_steps import positive_count
from jaxtap._lowering.options import Options
from jaxtap._lowering.plan import make_plan
from jaxtap._lowering.query import Query
from jaxtap._lowering.stream.callbacks import Delivery, Streamer
from jaxtap._lowering.stream.events import Event, Listener
from jaxtap._lowering.stream.outer_constructs import mend_for_good
from jaxtap._lowering.values import Reduce, fixed_part, reducers_in
from jaxtap._paths import listed
from jaxtap._sites.selection import Where
from jaxtap._taps.contents import ADJOINT_OF, ADJOINTS, FROM_OPTIMIZER, VALUES

P = ParamSpec("P")
R = TypeVar("R")


@dataclasses.dataclass(eq=False)
class _MarkedForStream(Marked):
    where: Hashable = None  # Unless it is `None`, the program's custom rules warn of the sites that this selects.


class _Stream(Job):
    def __init__(self, query: Query, delivery: Delivery, *, is_traced: bool) -> None:
        self.query, self.delivery = query, delivery
        self.is_traced = is_traced  # Whoever traces the call may yet differentiate it.
        self.leaves_dead_code = query.asks_for_adjoint  # The backward pass gets the values of all sites.
        self.needs, self.options = query.needs, (query.reduce, delivery.when)
        self.asked = asked_by([*reducers_in(query.reduce), delivery.when])
        self.where = tuple(map(str, query.selection.matchers))

    def mark(self, invocation: Invocation) -> Marked:
        late_rules = LateRules(self.query.selection)
        program, survey = survey_call(invocation, self.needs, run_late_rule=late_rules)
        late_rules.streamed.update(node.call.name for node in survey.sites)
        return _MarkedForStream(program, survey, where=self.where if survey.has_user_rules else None)

    def can_use(self, marked: Marked) -> bool:
        return isinstance(marked, _MarkedForStream) and marked.where in (None, self.where)

    def key(self, marked: Marked) -> Hashable | None:
        delivery = self.delivery
        # A backward pass outside the wrapper calls the options on its adjoints, long after the program was lowered.
        if compat.is_differentiating() and (delivery.when is not None or fixed_part(self.query.reduce) is True):
            return None
        return (
            self.query.key(marked.survey),
            delivery.listener,
            delivery.every,
            None if delivery.when is None else asked_by([delivery.when]),
            delivery.buffer,
            self.is_traced,
        )

    def lower(self, marked: Marked, options: Options) -> Lowering:
        if self.query.asks_for_adjoint and not (self.is_traced or marked.survey.differentiates):
            raise ValueError(
                "A reducer asks for `adjoint`, but nothing differentiates this call. "
                "Take jax.grad of the streamed function, or stream a function that calls jax.grad."
            )
        return Streamer(make_plan(marked.survey, self.query), self.delivery, options, is_traced=self.is_traced)


def stream(
    fn: Callable[P, R],
    on_event: Callable[[Event], object] | None = None,
    *,
    where: Where = None,
    capture: str | Sequence[str] | None = None,
    reduce: Reduce = None,
    every: int | None = None,
    when: Callable[..., Any] | None = None,
    buffer: int | None = None,
) -> Callable[P, R]:
    """Makes a function send the values inside it to the host as it runs: one `Event` per site, kind, step and shard.

    Adjoints come from whoever differentiates, inside or outside. All events have arrived once
    `jax.effects_barrier()` returns.

    Args:
        fn: Any JAX function, or an NNX or Equinox module.
        on_event: Takes each event. By default it is printed. An exception in it costs one warning, not the run.
        where: As for `transform`.
        capture: Which kinds of event to send. By default, all but tangents and those about inputs and weights.
        reduce: As for `transform`.
        every: Keep only steps 0, `every`, 2 * `every` and so on of the innermost loop.
        when: Takes the whole reduced value and returns one boolean, on the device. An event is sent if that holds
            in any `vmap` lane. It may ask for more, as a reducer may.
        buffer: How many events of a site to gather on the device before sending them. With 1, each is sent as it
            happens. By default, 512 or what fits in 1 MiB.

    Returns:
        A function with the same arguments and result as `fn`.

    Raises:
        NoMatchError: At the call, if an entry of `where` matches no site.
        ValueError: If a transformation outside would garble the events, as a `vmap` of a `cond` would.
        TypeError: Under an outer `jax.jvp`, unless `capture` leaves out the adjoints.

    Example:
        >>> import jax, jaxtap
        >>> def count(x):
        ...     return jax.lax.while_loop(lambda x: x < 100, lambda x: x + 1, x)
        >>> events = []
        >>> _ = jaxtap.stream(count, events.append, every=40)(0)
        >>> jax.effects_barrier()
        >>> [(event.step, int(event.value)) for event in events]
        [((0,), 1), ((40,), 41), ((80,), 81)]
    """
    decorate = wraps(fn, "stream")
    query = dataclasses.replace(Query.checked(where, capture, reduce), streams=True)
    if named := [name for name in query.attributes if name in FROM_OPTIMIZER]:
        raise ValueError(f"A stream cannot send {named[0]!r}. Use jaxtap.watch, which also works inside jit and scan.")
    if not any(map(query.wants, ADJOINT_OF)):
        raise ValueError(f"`capture` names no kind of event. Choose from {listed((*VALUES, *ADJOINTS, 'tangents'))}.")
    every = None if every is None else positive_count("every", every)
    buffer = None if buffer is None else positive_count("buffer", buffer)
    for name, value in (("on_event", on_event), ("when", when)):
        if value is not None and not callable(value):
            raise TypeError(f"`{name}` must be a function of one argument, and is a {type(value).__name__}.")
    check_names(when, "`when`")
    mend_for_good()  # A custom rule calls the stream only after JAX has transformed the constructs around that rule.
    delivery = Delivery(Listener(print if on_event is None else on_event), every, when, buffer)
    traced_job, eager_job = _Stream(query, delivery, is_traced=True), _Stream(query, delivery, is_traced=False)

    @decorate
    def streamed(*args: Any, **kwargs: Any) -> Any:
        job = traced_job if compat.is_tracing() else eager_job
        return run(job, Invocation(fn, args, kwargs))[0]

    return streamed
