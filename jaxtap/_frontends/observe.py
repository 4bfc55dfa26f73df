"""What all front ends share: running a module's method between marks."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.core import ShapedArray, Tracer
from jax.extend import source_info_util

from jaxtap._errors import explain
from jaxtap._frontends.held import held_arrays
from jaxtap._interpreter import compat
from jaxtap._sites import gaps, marks
from jaxtap._sites.labels import Address, Call, Label
from jaxtap._sites.session import Needs, Session, begin_marking, wants_gates
from jaxtap._sites.trees import Template, cut, flatten, hides_tracers, is_array, is_inexact, is_number

_STATEFUL_TYPES = (nnx.Pytree, nnx.Variable)
_PLAIN_TYPES = frozenset({dict, list, tuple, compat.DeviceArray})  # `isinstance` is slow for a variable.
_PATH_HINT = "jaxtap: this was raised in the module"


@dataclasses.dataclass
class Running:
    """A module call that has not returned yet."""

    front_end: FrontEnd
    module: Any
    method: str
    function: Any
    address: Address
    submodules: dict[Any, Address] | None = None
    has_begun: bool = False  # Whether the method's own code has been seen to start, where calls are watched.


def running(session: Session) -> list[Running]:
    return session.state.setdefault("running", [])


class FrontEnd:
    """What jaxtap has to know about a model library."""

    # Its class of modules, if they may compute with their weights before they are called, and keep the result.
    module_with_setup: type | tuple[()] = ()

    def intercepting(self) -> contextlib.AbstractContextManager[None]:
        """While it is entered, the library's module methods go through `observe`."""
        raise NotImplementedError

    def address(self, module: Any, session: Session) -> Address:
        raise NotImplementedError

    def variables(self, module: Any) -> Any:
        """All that the module and its submodules hold, nested by name."""
        raise NotImplementedError

    def weights(self, module: Any) -> dict[str, Any]:
        """The module's own trainable arrays, by name."""
        raise NotImplementedError

    def is_helper(self, module: Any, method: str, caller: Running) -> bool:
        """Whether a call merely continues the innermost one."""
        return module is caller.module

    def is_initializing(self, module: Any) -> bool:
        """Whether the module is being called to make its variables."""
        return False

    def adopt(self, arguments: Any) -> None:
        """Sees the arguments of the traced function."""

    def filtered_jit(self, fn: Any) -> Any:
        """The `jax.jit` function behind the library's own `jit`, if `fn` is from that and traces arrays alone."""

    def owns_methods(self, value: object) -> bool:
        """Whether a bound method of `value` must be looked up again to be intercepted."""
        return False


def is_stateful(value: object) -> bool:
    """Whether `value` is an NNX object. Those are known by identity, so they are never taken apart like pytrees."""
    return type(value) not in _PLAIN_TYPES and isinstance(value, _STATEFUL_TYPES)


def describe_value(call: Call, slot: str, value: Any) -> tuple[list[Any], Template, marks.MarkParams]:
    """The arrays and numbers in a Python value, the rest of it, and the parameters for a mark without a gate."""
    leaves, template = cut(value, lambda leaf: is_array(leaf) or is_number(leaf), is_stateful, named=True)
    constants = tuple((index, leaf) for index, leaf in enumerate(leaves) if is_number(leaf))
    mark = dataclasses.replace(marks.new_mark(call, slot, template, leaves), gated=(), constants=constants)
    if slot == "intermediates" and (hiding := [leaf for leaf in template.leaves if _hides_arrays(leaf)]):
        kind = type(jax.typeof(hiding[0]) if isinstance(hiding[0], Tracer) else hiding[0]).__name__
        mark = mark.lacking(gaps.hides_arrays(kind))
    elif slot == "intermediates" and any(type(leaf) is int for leaf in template.leaves):
        mark = mark.lacking(gaps.TOO_LARGE)
    return leaves, template, mark


def mark_value(
    call: Call,
    slot: str,
    value: Any,
    needs: Needs,
    *,
    is_made_from_no_array: bool = False,
    untouched: Collection[int] = (),
) -> Any:
    """Marks the arrays in a Python value, and returns it with the marked ones.

    `is_made_from_no_array` says that it was made from no array, so that NumPy arrays in it should stay such. The
    arrays whose identities are in `untouched` get no gate.
    """
    leaves, template, mark = describe_value(call, slot, value)

    def is_gated(leaf: Any) -> bool:
        # The code that follows may need a constant to stay one: for a shape, an index or an `if`.
        if isinstance(leaf, Tracer) or compat.is_folding_constants():
            return isinstance(leaf, Tracer)
        if is_number(leaf):
            return call.kind == "tag" and is_inexact(jax.typeof(leaf))
        return needs.edits or (
            is_inexact(jax.typeof(leaf)) and not (is_made_from_no_array and isinstance(leaf, np.ndarray))
        )

    gated = (
        ()
        if slot == "variables"
        else tuple(index for index, leaf in enumerate(leaves) if id(leaf) not in untouched and is_gated(leaf))
    )
    constants = tuple((index, number) for index, number in mark.constants if index not in gated)
    marked = marks.insert(dataclasses.replace(mark, gated=gated, constants=constants), leaves)
    return template.fill(marked) if gated else value


def mark_tag(value: Any, name: str) -> Any:
    """What `tap` does."""
    sessions = begin_marking()
    if not sessions:
        return value
    call = Call("tag", name)
    with jax.named_scope(Label(name, call, "silent")):
        return mark_value(call, "intermediates", value, sessions[-1].needs)


def _hides_arrays(leaf: Any) -> bool:
    if isinstance(leaf, Tracer):  # A ref, a token or a hijax value. The tangent of an integer holds nothing.
        return not isinstance(jax.typeof(leaf), ShapedArray)
    return isinstance(leaf, nnx.Variable) or (not is_stateful(leaf) and hides_tracers(leaf))


def report_unseen(module: Any, name: str, addresses: Mapping[int, Address], problem: str) -> None:
    """Makes a module call that could not be intercepted show up as skipped."""
    call = Call("module", name, module_type=type(module), addresses=addresses)
    mark = marks.new_mark(call, "intermediates", cut(None, bool)[1], [])
    with jax.named_scope(Label(name, call, "silent")):
        marks.record(dataclasses.replace(mark, problem=problem), [])


def _open_weights(call: Call, front_end: FrontEnd, module: Any) -> dict[str, Any]:
    """Says where the uses of a module's weights may begin. Returns those that are known already."""
    marks.record(dataclasses.replace(describe_value(call, "weights", None)[2], phase="opening"), [])
    return front_end.weights(module)


def _request_weights(call: Call, weights: dict[str, Any]) -> None:
    leaves, _, mark = describe_value(call, "weights", weights)
    # NumPy computes with its own arrays out of JAX's sight.
    gated = tuple(index for index, leaf in enumerate(leaves) if isinstance(leaf, jax.Array))
    concrete = tuple((index, leaf) for index, leaf in enumerate(leaves) if not isinstance(leaf, Tracer))
    if leaves:
        marks.record(dataclasses.replace(mark, phase="request", gated=gated, constants=concrete), leaves)


def _note_derived(call: Call, front_end: FrontEnd, module: Any) -> None:
    weights = list(filter(is_array, flatten(front_end.weights(module))[0]))
    if weights and (held := list(held_arrays(module, front_end.module_with_setup))):
        leaves, _, mark = describe_value(call, "weights", (weights, held))
        marks.record(dataclasses.replace(mark, phase="derived"), leaves)


def with_method(address: Address, method: str) -> Address:
    return address if method == "__call__" else (*address[:-1], f"{address[-1]}.{method}")


def holds_arrays(value: Any) -> bool:
    return any(map(is_array, flatten(value, is_stateful)[0]))


@contextlib.contextmanager
def _marked_inputs(call: Call, given: Mapping[Any, Any], needs: Needs) -> Iterator[dict[Any, Any]]:
    """Marks the arguments that hold arrays, which come in signature order. Gives those to pass in their place."""
    keys = [key for key, value in given.items() if holds_arrays(value)]
    if len(keys) == 1:
        marked = [mark_value(call, "inputs", given[keys[0]], needs)]
    else:
        marked = mark_value(call, "inputs", tuple(given[key] for key in keys), needs)
    passed = dict(given) | dict(zip(keys, marked, strict=True))
    with _writing_through([(given[key], passed[key]) for key in keys]):
        yield passed


def _in_signature_order(method: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[Any, Any]:
    try:
        order = list(inspect.signature(method).parameters)
    except (TypeError, ValueError):
        order = []
    names = sorted(kwargs, key=lambda name: order.index(name) if name in order else len(order))
    return dict(enumerate(args)) | {name: kwargs[name] for name in names}


def _entries(container: Any) -> dict[Any, Any]:
    return dict(container) if type(container) is dict else dict(enumerate(container))


@contextlib.contextmanager
def _writing_through(pairs: list[tuple[Any, Any]]) -> Iterator[None]:
    """Repeats in each original what is written to its copy, as a module may do with a cache that it is given."""
    watched, originals = [], {}
    for original, copy in pairs:
        originals[id(copy)] = original
        if original is not copy and type(original) in (dict, list, tuple):
            watched.append((original, copy, _entries(copy)))
            pairs.extend(zip(_entries(original).values(), _entries(copy).values(), strict=True))
    yield
    for original, copy, before in watched:
        now = _entries(copy)
        if list(now) != list(before) or any(now[key] is not before[key] for key in now):
            now = {key: originals.get(id(value), value) for key, value in now.items()}
            original.clear()
            original.update(now) if type(original) is dict else original.extend(now.values())


@contextlib.contextmanager
def replacing_scopes(names: Sequence[str], label: Label) -> Iterator[None]:
    """Puts `label` in place of the scopes that a library has just opened, if it has."""
    stack = source_info_util.current_name_stack()
    if names and [entry.name for entry in stack.stack[-len(names) :]] == list(names):
        stack = stack[: -len(names)]
    with source_info_util.set_name_stack(stack.extend(label)):
        yield


def _new_calls(front_end: FrontEnd, module: Any, name: str, method: Callable[..., Any]) -> dict[Session, Running]:
    """For each session to which a method's call is a new one, and not a helper of the call that is running."""
    function = getattr(method, "func", getattr(method, "__func__", method))
    entered = {}
    for session in begin_marking():
        caller = running(session)[-1] if running(session) else None
        # A method that is entered again is recursion, and a call of its own.
        could_continue = caller is not None and caller.front_end is front_end and caller.function is not function
        if not (caller and could_continue and front_end.is_helper(module, name, caller)):
            entered[session] = Running(front_end, module, name, function, front_end.address(module, session))
    return entered


def _name_in_error(error: Exception, session: Session, method: str) -> None:
    """Only the innermost module adds its path."""
    if not any(_PATH_HINT in text for text in (str(error), *getattr(error, "__notes__", ()))):
        explain(error, f"{_PATH_HINT} {'/'.join(with_method(_module_path(running(session)), method))}.")


def observe(
    front_end: FrontEnd,
    module: Any,
    name: str,
    method: Callable[..., Any],
    run: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    scopes: Sequence[str] = (),
) -> Any:
    """Calls `run(*args, **kwargs)`, and marks it as a call of a module's method.

    Args:
        front_end: That of the module's library.
        module: The module.
        name: The method's name.
        method: The method, for its signature.
        run: Calls the method.
        args: Its positional arguments, without the module.
        kwargs: Its keyword arguments.
        scopes: The named scopes that the library has opened for this call.
    """
    entered = _new_calls(front_end, module, name, method)
    if not entered:
        with replacing_scopes(scopes, Label(name, role="name" if scopes else "silent")):
            return run(*args, **kwargs)

    addresses = {session.depth: with_method(entry.address, name) for session, entry in entered.items()}
    session = max(entered, key=lambda session: session.depth)
    call = Call(
        "module",
        addresses[session.depth][-1],
        module_type=type(module),
        addresses=addresses,
        is_init=front_end.is_initializing(module),
    )
    with contextlib.ExitStack() as stack:
        stack.enter_context(replacing_scopes(scopes, Label(call.name, call)))
        for each, entry in entered.items():
            running(each).append(entry)
            stack.callback(running(each).pop)
        weights = _open_weights(call, front_end, module) if session.needs.weights else None
        if session.needs.variables:
            mark_value(call, "variables", front_end.variables(module), session.needs)
        if session.needs.inputs:
            passed = stack.enter_context(_marked_inputs(call, _in_signature_order(method, args, kwargs), session.needs))
            args, kwargs = [passed[index] for index in range(len(args))], {name: passed[name] for name in kwargs}
        if session.needs.weights or session.needs.variables:
            _note_derived(call, front_end, module)
        arguments = flatten((args, kwargs), is_stateful)[0]
        try:
            result = run(*args, **kwargs)
        except Exception as error:
            _name_in_error(error, session, name)
            raise
        # A method such as `get_config` computes nothing, and is no site.
        if not (name == "__call__" or holds_arrays(result) or hides_tracers(result)):
            return result
        if weights is not None:
            _request_weights(call, front_end.weights(module) | weights)
        # A gate makes a new object, and the caller may test whether it got its own argument back.
        untouched = set() if wants_gates() else set(map(id, arguments))
        is_made_from_no_array = not any(map(is_array, arguments))
        return mark_value(
            call,
            "intermediates",
            result,
            session.needs,
            is_made_from_no_array=is_made_from_no_array,
            untouched=untouched,
        )


def _module_path(callers: Sequence[Running]) -> Address:
    path: list[str] = []
    previous: Address = ()
    for caller in callers:
        is_below = len(caller.address) > len(previous) and caller.address[: len(previous)] == previous
        path.extend(caller.address[len(previous) :] if is_below else caller.address)
        previous = caller.address
    return tuple(path)
