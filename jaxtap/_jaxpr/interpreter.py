"""The interpreter that every pass shares: it binds a jaxpr's equations again, one by one.

A pass is a subclass. It says which equations to enter, and the rules in `rules.py` rebuild those around their
rewritten bodies. Whatever a pass puts in its frame's `extra_outputs` is carried out through every enclosing equation.
If the pass puts `y` there in the body of

    ys = scan(lambda x: (y := sin(x)) + 1, xs)

the rule for `scan` makes `y` one more result, and the frame outside gets a row of `y` for each step.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.core import AbstractValue, eval_jaxpr
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal, Var

from jaxtap._jax import compat, custom_calls, traces
from jaxtap._jax.compat import Atom, Jaxpr, OpenJaxpr, TreeDef
from jaxtap._jax.meshes import moved_here
from jaxtap._jaxpr.constructs import Construct, Kind, Mapped, construct_of

# The way to an equation: its index, after the index of each enclosing equation and of the body within that.
Position = tuple[int, ...]
Value = jax.Array  # What an equation takes and gives: mostly a tracer.
ExtraOutputs = dict[int, Any]  # Pytrees of values, by a key that the pass chooses.


class Ambient(NamedTuple):
    """The traced values that a pass needs inside bodies. `shard_map` must be handed them as operands."""

    steps: tuple[Value, ...] = ()
    guards: tuple[Value, ...] = ()  # Whether each branch or loop step really runs, where `vmap` runs it regardless.
    operands: Any = None
    arguments: Sequence[Value] = ()  # The arrays of the wrapped call, if an option asks for them.


@dataclasses.dataclass(slots=True)
class Frame:
    """Where the interpreter is."""

    position: Position = ()
    ambient: Ambient = Ambient()  # noqa: RUF009
    extra_outputs: ExtraOutputs = dataclasses.field(default_factory=dict)

    def at(self, index: int) -> Frame:
        return Frame((*self.position, index), self.ambient, self.extra_outputs)

    def on_this_mesh(self) -> Frame:
        """The frame for an equation in a region with other axis types."""
        return Frame(self.position, moved_here(self.ambient), self.extra_outputs)

    def take_extra_outputs(self) -> ExtraOutputs:
        """Empties the frame, so that the tracers in it do not outlive their trace."""
        extra_outputs = dict(self.extra_outputs)
        self.extra_outputs.clear()
        return extra_outputs

    def inside(self, body: int = 0, *, step: Value | None = None, guard: Value | None = None) -> Frame:
        """The frame for a body of the current equation, with no extra outputs yet."""
        steps, guards, *rest = self.ambient
        steps = steps if step is None else (*steps, step)
        guards = guards if guard is None else (*guards, guard)
        return Frame((*self.position, body), Ambient(steps, guards, *rest))


class LoopAccumulator:
    """How a loop keeps the extra outputs of each step. This one suits a `scan`, which stacks them."""

    keeps_order = False  # Whether the steps must run one after another, which unrolled ones need not.

    def start(self) -> Any:
        """The state to carry beside the user's."""
        return ()

    def add(self, state: Any, extra_outputs: ExtraOutputs) -> tuple[Any, ExtraOutputs]:
        """The next state, and what to stack."""
        return state, extra_outputs

    def finish(self, state: Any, stacked: ExtraOutputs) -> ExtraOutputs:
        return stacked


@dataclasses.dataclass(frozen=True)
class Staged:
    """A traced function of flat arguments. Its jaxpr takes `consts` first."""

    jaxpr: OpenJaxpr
    consts: list[Value]
    tree: TreeDef

    def __call__(self, *args: Value) -> Any:
        return self.tree.unflatten(eval_jaxpr(self.jaxpr, (), *self.consts, *args))

    def with_consts(self, consts: Sequence[Value]) -> Staged:
        """The same function, for use where the values that it closed over have other names."""
        return Staged(self.jaxpr, list(consts), self.tree)

    @property
    def in_avals(self) -> list[AbstractValue]:
        return in_avals(self.jaxpr)[len(self.consts) :]

    @property
    def avals(self) -> Any:
        return self.tree.unflatten([var.aval for var in self.jaxpr.outvars])


def stage(fn: Callable[..., Any], avals: Sequence[AbstractValue], like: Jaxpr | None = None) -> Staged:
    """Traces `fn`, which may return any pytree. `like` lends the new jaxpr its name and source."""
    trees = []

    def flat(*args: Value) -> list[Value]:
        leaves, tree = jax.tree.flatten(fn(*args))
        trees.append(tree)
        return leaves

    return Staged(*compat.trace_flat(flat, avals, like), trees[0])


def in_avals(jaxpr: Jaxpr) -> list[AbstractValue]:
    return [compat.initial_type(var) for var in compat.opened(jaxpr).invars]


def bind(eqn: JaxprEqn, args: Sequence[Value], params: dict[str, Any] | None = None) -> list[Value]:
    """Binds an equation's primitive as it is, or with other parameters."""
    if (params is None or params is eqn.params) and (copied := traces.staged_again(eqn, args)) is not None:
        return copied
    results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params if params is None else params))
    return list(results) if eqn.primitive.multiple_results else [results]


class Environment(dict[Var, Value]):
    """The value of each variable of one jaxpr."""

    @classmethod
    def of(cls, atoms: Sequence[Atom], values: Sequence[Value]) -> Environment:
        return cls((atom, value) for atom, value in zip(atoms, values, strict=True) if not isinstance(atom, Literal))

    def read(self, atoms: Sequence[Atom]) -> list[Value]:
        return [atom.val if isinstance(atom, Literal) else self[atom] for atom in atoms]

    def write(self, variables: Sequence[Var], values: Sequence[Value]) -> None:
        self.update(zip(variables, values, strict=True))


Rule = Callable[["Interpreter", JaxprEqn, Construct, list[Value], Frame], list[Value]]
RULES: dict[Kind, Rule] = {}


class Interpreter:
    """Evaluates a jaxpr unchanged. Passes override the hooks."""

    tracks_lanes = False  # Whether `Ambient.guards` prepares for a `vmap` that is applied later.

    def evaluate(self, program: Staged, args: Sequence[Value] = (), frame: Frame | None = None) -> Any:
        """What a whole program returns."""
        return program.tree.unflatten(self.run(program.jaxpr, [*program.consts, *args], frame or Frame()))

    def run(self, jaxpr: Jaxpr, args: Sequence[Value], frame: Frame) -> list[Value]:
        body = compat.opened(jaxpr)
        env = Environment(zip([*body.constvars, *body.invars], [*compat.consts_of(jaxpr), *args], strict=True))
        self.equations(body, env, frame)
        return env.read(body.outvars)

    def equations(self, jaxpr: OpenJaxpr, env: Environment, frame: Frame) -> None:
        for index, eqn in enumerate(jaxpr.eqns):
            self.execute(eqn, env, frame.at(index))

    def execute(self, eqn: JaxprEqn, env: Environment, frame: Frame) -> None:
        with self.source(eqn), eqn.ctx.manager:
            env.write(eqn.outvars, self.equation(eqn, env.read(eqn.invars), frame))

    def source(self, eqn: JaxprEqn, depth: int | None = None) -> contextlib.AbstractContextManager[object]:
        """Gives new equations the source line of `eqn` and its name stack, or the first `depth` entries of that."""
        entries = self.scopes(eqn.source_info.name_stack.stack[:depth])
        stack = source_info_util.NameStack(source_info_util.current_name_stack().stack + entries)
        return source_info_util.user_context(eqn.source_info.traceback, name_stack=stack)

    def equation(self, eqn: JaxprEqn, args: list[Value], frame: Frame) -> list[Value]:
        construct = construct_of(eqn)
        if construct.kind in RULES and self.enters(eqn, construct, frame):
            return RULES[construct.kind](self, eqn, construct, args, frame.on_this_mesh())
        return bind(eqn, args)

    def enters(self, eqn: JaxprEqn, construct: Construct, frame: Frame) -> bool:
        """Whether to rewrite the bodies of an equation."""
        return False

    def stage(self, fn: Callable[..., Any], avals: Sequence[AbstractValue], like: Jaxpr) -> Staged:
        """Traces a rewritten body."""
        return stage(fn, avals, like)

    def counts_steps(self, loop: Construct) -> bool:
        """Whether a loop adds its index to `Ambient.steps`."""
        return False

    def scopes(self, entries: tuple[Any, ...]) -> tuple[Any, ...]:
        """The name stack entries that an equation is bound under."""
        return entries

    def moved_condition(self, *, is_first: bool) -> contextlib.AbstractContextManager[object]:
        """A scope for the condition of a `while` loop that tracks lanes, which runs before the loop and in its body."""
        return contextlib.nullcontext()

    def carry(self, loop: JaxprEqn, carry: list[Value], frame: Frame) -> list[Value]:
        """Sees the carry at the end of a loop's body."""
        return carry

    def end_of_shard(self, mapped: Mapped, frame: Frame) -> None:
        """Sees the extra outputs of one shard, before they leave their `shard_map`."""

    def accumulator(self, loop: Construct, avals: ExtraOutputs, frame: Frame) -> LoopAccumulator:
        """How to keep a loop's extra outputs, given the types of one step's."""
        return LoopAccumulator()

    def custom_call(self, eqn: JaxprEqn, primal: Staged, args: list[Value], frame: Frame) -> list[Value]:
        """Binds a `custom_jvp` or `custom_vjp` call to its rewritten function, and keeps its rules.

        The rules know nothing of extra outputs, so a pass that takes any from `primal` must override this.
        """
        with primal_replaced(eqn, primal) as params:
            return eqn.primitive.bind(*args, **params)


@contextlib.contextmanager
def primal_replaced(eqn: JaxprEqn, primal: Staged) -> Iterator[dict[str, Any]]:
    """The `bind` parameters of a custom call, with a rewritten function that also returns extra outputs."""
    params, held = eqn.primitive.get_bind_params(eqn.params), [primal]
    function, *rules = params["subfuns"]
    yield params | {"subfuns": (custom_calls.replace_subfun(function, lambda *values: held[0](*values)[0]), *rules)}
    held.clear()  # The new equation keeps the function, which must not keep the tracers that it closed over.


def replaced(values: Sequence[Any], indices: Sequence[int], new: Sequence[Any]) -> list[Any]:
    replacements = dict(zip(indices, new, strict=True))
    return [replacements.get(index, value) for index, value in enumerate(values)]


def enclosing(position: Position) -> Iterator[Position]:
    """The positions of the constructs around an equation, outermost first."""
    return (position[:end] for end in range(1, len(position), 2))


def renamed(atoms: Sequence[Atom], new: Mapping[Var, Any]) -> list[Any]:
    return [atom if isinstance(atom, Literal) else new.get(atom, atom) for atom in atoms]


def last_uses(jaxpr: OpenJaxpr) -> dict[Var, int]:
    """The index of the last equation that reads each variable. Results are read after all of them."""
    readers = [*(eqn.invars for eqn in jaxpr.eqns), jaxpr.outvars]
    return {atom: index for index, atoms in enumerate(readers) for atom in atoms if not isinstance(atom, Literal)}


def free_variables(eqns: Sequence[JaxprEqn]) -> list[Var]:
    """What flows into some equations, in order of first use."""
    made = {var for eqn in eqns for var in eqn.outvars}
    atoms = (atom for eqn in eqns for atom in eqn.invars)
    return list(dict.fromkeys(atom for atom in atoms if not isinstance(atom, Literal) and atom not in made))
