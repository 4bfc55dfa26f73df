"""The state of the jaxtap calls that are tracing on this thread."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
from jax.extend import source_info_util

from jaxtap._jax import compat
from jaxtap._marking import cache_tokens
from jaxtap._marking.labels import Call
from jaxtap._marking.reuse import Reuse, limit_reuse

T = TypeVar("T")


class Needs(NamedTuple):
    """Which of the optional marks to make. Each could disturb a program, so none is made unasked."""

    inputs: bool = False
    weights: bool = False  # A module's own trainable arrays.
    variables: bool = False  # All that it and its submodules hold, for `backward` rules.
    edits: bool = False
    streams: bool = False
    derivatives: bool = False  # Whether jaxtap itself will differentiate the program.
    jax_loops: bool = False  # The loops within JAX's own functions.
    batch_dims_first: bool = False  # Whether each `vmap` keeps its axis in front of every value.
    own_operations: bool = False  # Whether each differentiation notes which operations are the user's.
    values_with_adjoints: bool = False  # Whether the record of an adjoint also holds the value.
    tangents: bool = False
    parents: bool = False  # Whether to tell the readers of what a site passes on from those of its input.
    # Only `costs` does without. Then a result gets no gate, and a weight none on its tangent.
    adjoints: bool = True
    ops: frozenset[str] = frozenset()  # Patterns for their names.
    calls: frozenset[str] = frozenset()  # The same, for Python functions.

    def __or__(self, other: Needs) -> Needs:
        return Needs(*map(operator.or_, self, other))


class Method(NamedTuple):
    """A method that is seen only if it is looked up while jaxtap traces."""

    owner: type
    name: str
    code: CodeType  # Within its decorators.
    is_decorated: bool


@dataclasses.dataclass
class Methods:
    by_code: dict[int, Method] = dataclasses.field(default_factory=dict)  # By identity, since code is slow to hash.
    wrapper: CodeType | None = None  # Of the function that calls a method which is seen.
    wrapped_function: CodeType | None = None  # Of the function that the session's wrapper was given.

    def note_wrapped(self, fn: Any) -> None:
        code = self.wrapped_function = getattr(inspect.unwrap(fn), "__code__", None)
        method = self.by_code.get(id(code))
        # If the wrapper is itself a decorator of the method, the call began outside this session.
        if method is not None and method.is_decorated and vars(method.owner)[method.name] is not fn:
            del self.by_code[id(code)]


class Layer(Protocol):
    """A trace between the marks of a function and its differentiation."""

    def finish(self, results: Sequence[Any]) -> list[Any]:
        """What to return in place of the function's flat results."""
        ...


OpenLayer = Callable[[], contextlib.AbstractContextManager[Layer]]


@dataclasses.dataclass(eq=False)
class Session:
    """One jaxtap call that is tracing. They nest when a wrapped function calls another wrapper."""

    needs: Needs  # With those of the sessions around it.
    own_needs: Needs
    depth: int
    # Set while a library traces only to analyse dependencies, which a record would upset.
    muted: bool = False
    differentiations: int = 0  # How many are running within it.
    gradients: list[Any] = dataclasses.field(default_factory=list)  # The name stack's entry for each `vjp` within it.
    has_drafts: bool = False  # In the outermost session: whether any mark has had one.
    trace: Callable[[], object] = lambda: None  # A weak reference to the one that stages its function.
    entry: CodeType | None = None  # Of the frame that calls its function. The frames before that lie outside it.
    running: list[Call] = dataclasses.field(default_factory=list)  # The modules' calls that have not returned yet.
    methods: Methods = dataclasses.field(default_factory=Methods)  # Filled in once it has ended.
    layer: OpenLayer | None = None  # For each differentiation within it.
    run_late_rule: Callable[..., Any] | None = None  # Runs a custom rule for a differentiation outside all wrappers.
    has_user_rules: bool = False  # Whether its program holds a custom rule of the user's.
    _state: dict[type, Any] = dataclasses.field(default_factory=dict)

    def state(self, kind: type[T]) -> T:
        """The session's one instance of a class, in which a front end or a cache keeps what it knows."""
        if kind not in self._state:
            self._state[kind] = kind()
        return self._state[kind]


# While the user's code runs: the marks that are wanted. It joins the key of JAX's tracing caches, since a trace
# without marks is reused, and may hold just what the next call asks for.
_wanted = jax.make_user_context(default_value=None)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.sessions: list[Session] = []
        self.is_in_jvp_rule = False


_thread = _Thread()


def sessions() -> list[Session]:
    """The sessions on this thread, outermost first."""
    return _thread.sessions


def listening() -> list[Session]:
    """The sessions that want marks now."""
    found = [session for session in _thread.sessions if not session.muted]
    if len(found) < len(_thread.sessions):  # The running trace will lack marks.
        limit_reuse(Reuse.NEVER)
    return found


def begin_marking(reuse: Reuse = Reuse.NEVER) -> list[Session]:
    """Says that marks may be about to enter the running trace, so that no cache reuses it. Returns `listening()`."""
    if _thread.sessions:
        limit_reuse(reuse)
    return listening()


class _Wanted(NamedTuple):
    needs: Needs
    custom_function: str | None


@contextlib.contextmanager
def running_user_code(custom_function: str | None = None) -> Iterator[None]:
    """While it is entered, the transformations, the calls and the source lines are the user's.

    `custom_function` names the function with a custom derivative whose body or rule this is.
    """
    wanted = None
    if _thread.sessions:
        needs = _thread.sessions[-1].needs
        wanted = _Wanted(needs, custom_function if needs.ops or needs.calls else None)
    with _wanted(wanted), compat.own_tracebacks():
        yield


def custom_function() -> str | None:
    """Its calls of itself are no new sites, since its rules stand for the one call that the user made."""
    return _wanted.value and _wanted.value.custom_function


def interpreting() -> contextlib.AbstractContextManager[None]:
    """While it is entered, they are jaxtap's own, or those of JAX's rules for the primitives that jaxtap binds."""
    return _wanted(None)


def is_interpreting() -> bool:
    return _wanted.value is None


def is_running_user_code() -> bool:
    return not is_interpreting() and bool(listening())


@contextlib.contextmanager
def in_jvp_rule(is_one: bool) -> Iterator[None]:
    previous, _thread.is_in_jvp_rule = _thread.is_in_jvp_rule, _thread.is_in_jvp_rule or is_one
    try:
        yield
    finally:
        _thread.is_in_jvp_rule = previous


def is_in_jvp_rule() -> bool:
    """Whether the values that are being traced may be tangents."""
    return _thread.is_in_jvp_rule


def wants_gates() -> bool:
    """Whether an adjoint or an edit may be wanted of a value that is marked now."""
    return _wants_gates(_thread.sessions[-1].needs, _thread.sessions[0].differentiations)


def _wants_gates(needs: Needs, differentiations: int) -> bool:
    return needs.edits or needs.streams or needs.derivatives or bool(differentiations)


def wants_edits() -> bool:
    return _thread.sessions[-1].needs.edits


def wants_aliases() -> bool:
    return wants_gates() or _thread.sessions[-1].needs.parents


def hides_aliases() -> bool:
    """Whether they are only for an outer wrapper. That must not change what the innermost one captures."""
    innermost = _thread.sessions[-1]
    are_own = _wants_gates(innermost.own_needs, innermost.differentiations) or innermost.own_needs.parents
    return wants_aliases() and not are_own


def is_under_foreign_interpreter() -> bool:
    return bool(compat.foreign_traces(_thread.sessions[0].trace()))


class Conditions(NamedTuple):
    """All that decides which marks a site makes, beside its arguments."""

    wanted: _Wanted | None = None
    wants_gates: bool = False
    is_under_foreign_interpreter: bool = False
    muted: tuple[bool, ...] = ()  # For each session.
    is_in_jvp_rule: bool = False  # It only matters to the sites in a linear solve.


def conditions() -> Conditions:
    if not _thread.sessions:
        return Conditions()
    are_muted = tuple(session.muted for session in _thread.sessions)
    return Conditions(_wanted.value, wants_gates(), is_under_foreign_interpreter(), are_muted, is_in_jvp_rule())


@contextlib.contextmanager
def as_under(earlier: Conditions) -> Iterator[None]:
    """Brings back the conditions of an earlier moment in the same session, but for a foreign interpreter."""
    outermost = _thread.sessions[0]
    differentiations, outermost.differentiations = outermost.differentiations, int(earlier.wants_gates)
    was_in_jvp_rule, _thread.is_in_jvp_rule = _thread.is_in_jvp_rule, earlier.is_in_jvp_rule
    try:
        with _muted_as(earlier.muted):
            yield
    finally:
        outermost.differentiations, _thread.is_in_jvp_rule = differentiations, was_in_jvp_rule


@contextlib.contextmanager
def differentiating() -> Iterator[None]:
    """Goes around a differentiation within the wrappers."""
    sessions = list(_thread.sessions)
    for session in sessions:
        session.differentiations += 1
    try:
        yield
    finally:
        for session in sessions:
            session.differentiations -= 1


def note_gradient() -> None:
    """Is called as the function of a `vjp` begins, when the name stack ends with that differentiation."""
    entry = source_info_util.current_name_stack().stack[-1]
    for session in _thread.sessions:
        session.gradients.append(entry)


def is_differentiating() -> bool:
    """Whether a differentiation is running within the innermost wrapper."""
    return _thread.sessions[-1].differentiations > 0


@contextlib.contextmanager
def open_session(needs: Needs, layer: OpenLayer | None = None) -> Iterator[Session]:
    outer = _thread.sessions
    session = Session(needs | outer[-1].needs if outer else needs, needs, len(outer), layer=layer)
    with contextlib.ExitStack() as undo:
        if not outer:
            undo.enter_context(cache_tokens.level("top"))
        undo.enter_context(interpreting())
        outer.append(session)
        try:
            yield session
        finally:
            outer.pop()
            session._state.clear()
            session.layer = None


def muted(depth: int = 0) -> contextlib.AbstractContextManager[None]:
    """Stops the sessions that are open now from making marks, from that of some depth inward."""
    return _muted_as(tuple(session.muted or session.depth >= depth for session in _thread.sessions))


@contextlib.contextmanager
def _muted_as(flags: tuple[bool, ...]) -> Iterator[None]:
    before = [(session, session.muted) for session in _thread.sessions]
    for session, is_muted in zip(_thread.sessions, flags, strict=True):
        session.muted = is_muted
    try:
        with cache_tokens.level(("muted", flags)):  # What is traced now may lack marks.
            yield
    finally:
        for session, was_muted in before:
            session.muted = was_muted
