"""What all front ends share: running a module's method between marks."""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend import source_info_util

from jaxtap._checked_containers import key_name
from jaxtap._errors import explain
from jaxtap._frontends.values import arrays_in, holds_arrays, mark_result, marking_inputs, request
from jaxtap._marking.labels import Address, Call, Label, relative, with_method
from jaxtap._marking.session import Methods, Needs, Session, begin_marking
from jaxtap._marking.weights import Opening
from jaxtap._trees import hides_tracers, is_array, is_inexact

_PATH_HINT = "jaxtap: this was raised in the module"
Assignments = list[tuple[Callable[[Any], object], Any]]  # What sets a variable, and the value to call that with.


class FrontEnd:
    """What jaxtap has to know about a model library."""

    base: type  # Of all its modules.
    has_setup = False  # Whether they may compute with their weights before they are called, and keep the result.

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

    def declared(self, module: Any, weights: dict[str, Any]) -> dict[str, Any]:
        """Those of its `weights` that are really its own, if that shows only once it has run."""
        return weights

    def possible_weights(self, module: Any) -> dict[str, Any]:
        """The trainable arrays of the module and its submodules, by their paths from it."""
        raise NotImplementedError

    def other_variables(self, module: Any) -> dict[str, Any]:
        """The same for their other variables, which are weights only if they are differentiated."""
        return {}

    def held_modules(self, module: Any) -> dict[str, Any]:
        """The modules in its attributes, if `possible_weights` may lack theirs since they belong to another."""
        return {}

    def is_helper(self, module: Any, method: str, caller: Call) -> bool:
        """Whether a call merely continues the innermost one."""
        return module is caller.module

    def is_initializing(self, module: Any) -> bool:
        """Whether the module is being called to make its variables."""
        return False

    def is_in_probed_loop(self) -> bool:
        """Whether the library is making a loop whose body it runs once more, to find what is constant in it."""
        return False

    def name_outside_calls(self, module: Any) -> str | None:
        """Its name in the path of a method that has only weights. `None` if such a method needs no call now."""
        return type(module).__name__

    def adopt(self, arguments: Any) -> None:
        """Gives the modules among the traced function's arguments, and all their submodules, their paths."""

    def deferring(self, assignments: Assignments) -> contextlib.AbstractContextManager[None]:
        """On exit, variables that were changed in place are as they were, and `assignments` has the changes."""
        return contextlib.nullcontext()

    def here(self) -> Callable[[], contextlib.AbstractContextManager[None]]:
        """Opens a context in which the library takes the module that is running now for the running one again."""
        return contextlib.nullcontext

    def filtered_jit(self, fn: Any) -> Any:
        """The `jax.jit` function behind the library's own `jit`, if `fn` is from that and traces arrays alone."""

    def inner_jit(self, fn: Any) -> Any:
        """The `jax.jit` function behind the library's own `jit`, if `fn` is from that and takes the same arguments."""

    def bound_method(self, fn: Any) -> tuple[Any, Any] | None:
        """The function and the module of a bound method, if the library has a class of its own for those."""

    def add_methods(self, methods: Methods) -> None:
        """Lists the methods that `intercepting` cannot see once they have been looked up."""

    def owns_methods(self, value: object) -> bool:
        """Whether a bound method of `value` must be looked up again to be intercepted."""
        return False


def by_path(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> dict[str, Any]:
    """The leaves of a tree, each under a name such as `embed/embedding`."""
    return {joined_keys(map(key_name, keys)): leaf for keys, leaf in jax.tree.leaves_with_path(tree, is_leaf)}


def joined_keys(keys: Iterable[Any]) -> str:
    return "/".join(map(str, keys))


def _open_weights(
    front_end: FrontEnd, call: Call, arguments: tuple[Sequence[Any], Mapping[str, Any]], needs: Needs
) -> Opening:
    module = call.module
    possible = floats(_within_reach(front_end, module, *arguments)) if needs.weights else {}
    others = floats(front_end.other_variables(module)) if needs.weights else {}
    others = {f"variables/{path}" if path in possible else path: array for path, array in others.items()}
    given = arrays_in((arguments, front_end.variables(module))) if front_end.has_setup else None
    opening = Opening(front_end.weights(module), possible, others, given)
    request(call, "weights", opening, phase="opening")
    return opening


def _within_reach(front_end: FrontEnd, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The weights of a module and its submodules, and of the modules that it holds or is given."""
    given = {f"args/{index}": arg for index, arg in enumerate(args)} | dict(kwargs)
    found = front_end.possible_weights(module)
    for name, other in (front_end.held_modules(module) | given).items():
        if isinstance(other, front_end.base):
            found = found | {f"{name}/{path}": each for path, each in front_end.possible_weights(other).items()} | found
    return found


def floats(arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {path: array for path, array in arrays.items() if is_array(array) and is_inexact(jax.typeof(array))}


def _returned(opening: Opening, result: Any, own: Any) -> dict[str, Any]:
    """The weights of its submodules that a call returns as they are."""
    returned = set(map(id, arrays_in(result))).difference(map(id, arrays_in(own)))
    return {path: array for path, array in opening.possible_weights.items() if id(array) in returned}


def _in_signature_order(method: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[Any, Any]:
    try:
        order = list(inspect.signature(method).parameters)
    except (TypeError, ValueError):
        order = []
    names = sorted(kwargs, key=lambda name: order.index(name) if name in order else len(order))
    return dict(enumerate(args)) | {name: kwargs[name] for name in names}


@contextlib.contextmanager
def _with_marked_inputs(
    call: Call, method: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Iterator[tuple[Sequence[Any], Mapping[str, Any]]]:
    with marking_inputs(call, _in_signature_order(method, args, kwargs)) as passed:
        yield [passed[index] for index in range(len(args))], {name: passed[name] for name in kwargs}


@contextlib.contextmanager
def replacing_scopes(names: Sequence[str], label: Label) -> Iterator[None]:
    """Puts `label` in place of the scopes that a library has just opened, if it has."""
    stack = source_info_util.current_name_stack()
    if names and [entry.name for entry in stack.stack[-len(names) :]] == list(names):
        stack = stack[: -len(names)]
    with source_info_util.set_name_stack(stack.extend(label)):
        yield


def module_call(front_end: FrontEnd, module: Any, method: str, sessions: Sequence[Session]) -> Call:
    """A call of a module's method, with its address in each of some sessions."""
    addresses = {session.depth: front_end.address(module, session) for session in sessions}
    name = with_method(addresses[sessions[-1].depth], method)[-1]
    is_init = front_end.is_initializing(module)
    return Call("module", name, module_type=type(module), method=method, addresses=addresses, is_init=is_init)


def _continues(session: Session, front_end: FrontEnd, module: Any, method: str, function: Any) -> bool:
    """Whether a method is a helper of the call that is running. One that is entered again is a call of its own."""
    if not session.running:
        return False
    caller = session.running[-1]
    could_continue = isinstance(caller.module, front_end.base) and caller.function is not function
    return could_continue and front_end.is_helper(module, method, caller)


@contextlib.contextmanager
def _running(call: Call, module: Any, function: Any, sessions: Sequence[Session]) -> Iterator[None]:
    call.module, call.function = module, function
    for session in sessions:
        session.running.append(call)
    try:
        yield
    finally:
        call.module = call.function = None
        for session in sessions:
            session.running.pop()


def _name_in_error(error: Exception, session: Session) -> None:
    """Only the innermost module adds its path."""
    if not any(_PATH_HINT in text for text in (str(error), *getattr(error, "__notes__", ()))):
        addresses = [(), *(call.address(session.depth) for call in session.running)]
        path = "/".join(relative(inner, outer) for outer, inner in itertools.pairwise(addresses))
        explain(error, f"{_PATH_HINT} {path}.")


def observe(
    front_end: FrontEnd,
    module: Any,
    name: str,
    method: Callable[..., Any],
    run: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    scopes: Sequence[str] = (),
    is_beside: bool = False,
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
        is_beside: Whether to leave its name out of the paths of the sites within it.
    """
    function = getattr(method, "func", getattr(method, "__func__", method))
    sessions = [each for each in begin_marking() if not _continues(each, front_end, module, name, function)]
    if not sessions:
        with replacing_scopes(scopes, Label(name, role="name" if scopes else "silent")):
            return run(*args, **kwargs)

    call = module_call(front_end, module, name, sessions)
    call.is_beside = is_beside
    needs, opening = sessions[-1].needs, None
    call.has_weights = needs.streams and bool(front_end.weights(module))
    with replacing_scopes(scopes, Label(call.name, call)), _running(call, module, function, sessions):
        with contextlib.ExitStack() as until_it_returns:
            inputs_come_first = needs.edits and needs.weights  # An edit of the weights may ask for them.
            if needs.inputs and inputs_come_first:
                args, kwargs = until_it_returns.enter_context(_with_marked_inputs(call, method, args, kwargs))
            if needs.weights or needs.variables:
                opening = _open_weights(front_end, call, (args, kwargs), needs)
            if needs.variables:
                request(call, "variables", front_end.variables(module))
            if needs.inputs and not inputs_come_first:
                args, kwargs = until_it_returns.enter_context(_with_marked_inputs(call, method, args, kwargs))
            try:
                result = run(*args, **kwargs)
            except Exception as error:
                _name_in_error(error, sessions[-1])
                raise
        # A method such as `get_config` computes nothing, and is no site.
        if not (name == "__call__" or holds_arrays(result) or hides_tracers(result)):
            if needs.weights:  # It may still have used some, for a value that it keeps.
                request(call, "weights", {})
            return result
        if needs.weights and opening is not None:
            weights = front_end.declared(module, front_end.weights(module) | opening.weights)
            request(call, "weights", weights | _returned(opening, result, weights))
        return mark_result(call, result)
