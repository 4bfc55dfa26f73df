"""Finds what holds the tracers of a function that has just returned.

Reference counts tell whether anything does beside the trace itself, and whether all holders have been found. So the
search can begin with the likely objects, and goes through the whole heap only if those leave a reference unexplained.
"""

from __future__ import annotations

import collections
import dataclasses
import gc
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.core import Tracer

from jaxtap._heap import places
from jaxtap._heap.nearby import nearby
from jaxtap._heap.places import is_a
from jaxtap._jax.trace_parts import TRACE_PARTS
from jaxtap._python_state.noting import GivenTracers

Objects = dict[int, Any]  # By identity.

_CHUNK = 256  # The heap is sifted in pieces, since few hold a tracer.
_searching = threading.RLock()  # One thread's list of the heap would be a holder of another's tracers.


@dataclasses.dataclass
class Escapes:
    tracers: list[Any] = dataclasses.field(default_factory=list)
    holders: list[Any] = dataclasses.field(default_factory=list)  # Those in which they can be replaced.
    obstacles: list[Any] = dataclasses.field(default_factory=list)  # Those in which they cannot.
    is_complete: bool = True  # Whether every reference is known.


def find(given: GivenTracers, carriers: Sequence[Any], roots: Sequence[Any]) -> Escapes:
    """What holds the `given` tracers, beside the `carriers`, which take theirs out of the trace anyway.

    The holders are first sought near the `roots`.
    """
    near = lambda: nearby(roots)
    with _searching:
        escapes = _among(near, given, carriers)
        for generation, candidates in ((1, near), (2, gc.get_objects)):
            if escapes.is_complete and not escapes.obstacles:
                break
            del escapes  # It would count as a holder.
            gc.collect(generation)  # Garbage is no reason to refuse a step.
            escapes = _among(candidates, given, carriers)
    return escapes


def _references(objects: Objects, identity: int) -> int:
    return sys.getrefcount(objects[identity]) - 2  # Without those of the dict and of the argument.


def _serves_the_trace(value: Any) -> bool:
    return is_a(value, TRACE_PARTS) or str(getattr(type(value), "__module__", "")).startswith("jaxtap._marking.")


def _owned(roots: Sequence[Any]) -> tuple[set[int], collections.Counter[int]]:
    """The objects that serve the trace or that only the `roots` lead to, and how often they refer to each object."""
    met: Objects = {id(root): root for root in roots}
    owned, waiting, counts = set(met), list(met), collections.Counter[int]()
    while waiting:
        for identity in _noted(met, gc.get_referents(met[waiting.pop()])):
            counts[identity] += 1
            if identity in owned:
                continue
            if counts[identity] == _references(met, identity) or _serves_the_trace(met[identity]):
                owned.add(identity)
                waiting.append(identity)
    return owned, counts


def _noted(met: Objects, values: list[Any]) -> list[int]:
    tracked = list(filter(gc.is_tracked, values))  # The others hold no tracer.
    identities = list(map(id, tracked))
    met.update(zip(identities, tracked, strict=True))
    return identities


def _among(candidates: Callable[[], list[Any]], given: GivenTracers, carriers: Sequence[Any]) -> Escapes:
    owned, counts = _owned([*carriers, *given.values()])
    alive = dict(given.items())
    held = {identity: alive[identity] for identity in alive if _references(alive, identity) > counts[identity]}
    del alive
    if not held:
        return Escapes()
    escapes = Escapes()
    for holder in _holders(candidates(), held, owned | {id(held)}):
        _count(holder, held, counts, escapes)
    holder = None  # It may be one of the tuples that are counted next.
    escapes.is_complete = all(_references(held, identity) <= counts[identity] for identity in held)
    escapes.tracers = [value for value in held.values() if is_a(value, Tracer)]
    return escapes


def _referrers(candidates: list[Any], identities: set[int]) -> Iterator[Any]:
    """As `gc.get_referrers`, which takes as long again for each object that it is given."""
    refer = lambda *holders: not identities.isdisjoint(map(id, gc.get_referents(*holders)))
    for start in range(0, len(candidates), _CHUNK):
        chunk = candidates[start : start + _CHUNK]
        if refer(*chunk):
            yield from filter(refer, chunk)


def _holders(candidates: list[Any], held: Objects, ignored: set[int]) -> list[Any]:
    """Those that refer to `held` objects. A tuple must be replaced as a whole, so it joins `held`."""
    # Python caches a class's attributes, so they must be assigned through the class, and never in its dict.
    classes = [each for each in candidates if issubclass(type(each), type)]
    namespaces = gc.get_referents(*map(vars, classes))
    owners = dict(zip(map(id, namespaces), classes, strict=True))
    candidates += namespaces
    found: Objects = {}
    sought = set(held)
    while sought:
        referrers = [each for each in _referrers(candidates, sought) if id(each) not in ignored]
        tuples = {id(each): each for each in referrers if is_a(each, tuple) and id(each) not in held}
        held.update(tuples)
        sought = set(tuples)
        for referrer in referrers:
            for holder in (owners.get(id(referrer), referrer), places.attributes_of(referrer)):
                found[id(holder)] = holder
    return list(found.values())


def _count(holder: Any, held: Objects, counts: collections.Counter[int], escapes: Escapes) -> None:
    """Adds an object's references to `counts`, and the object to `escapes`."""
    assignable = [id(value) for _, value in places.places(holder) if id(value) in held]
    references = assignable or [identity for identity in map(id, gc.get_referents(holder)) if identity in held]
    is_in_attributes = any(id(value) in held for _, value in places.places(places.attributes_of(holder)))
    if is_in_attributes and not assignable:  # Python 3.13 has the object and its dict share these references.
        return
    counts.update(references)
    if not references or is_a(holder, (tuple, Tracer, types.FrameType)):
        return  # Another trace's tracer is of no use without jaxtap either, nor is the frame in a traceback.
    if assignable and not is_a(holder, jax.Ref):
        escapes.holders.append(holder)
    elif is_a(holder, jax.Ref) or places.library_of(holder) not in ("jax", "jaxlib"):
        escapes.obstacles.append(holder)
