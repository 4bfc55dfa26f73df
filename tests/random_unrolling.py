"""What a random program must give: its plain Python unrolling in NumPy, forward and backward."""

import collections
import dataclasses

import numpy as np
from hypothesis import assume
from random_programs import LANE_SCALES, MAX_STEPS, SITE_KINDS

LOOPS = ("scan", "while")
AXES = (*LOOPS, "vmap", "shard_map")


@dataclasses.dataclass(eq=False)
class Site:
    """What the unrolling knows of one site."""

    name: str
    parent: "Site | None"
    kind: str
    around: tuple  # The enclosing constructs, outermost first.
    path: str = ""
    rows: dict = dataclasses.field(default_factory=dict)  # From the index on the leading axes to a `Value`.

    @property
    def axes(self):
        return [(c.kind, MAX_STEPS if c.kind == "while" else c.size) for c in self.around if c.kind in AXES]

    def step(self, row):
        """The part of a row's index that counts the steps of loops."""
        return tuple(index for index, (kind, _) in zip(row, self.axes, strict=True) if kind in LOOPS)

    def within(self, *kinds):
        return any(construct.kind in kinds for construct in self.around)


class Value:
    """A vector on a tape. Every operation is elementwise, so each parent comes with a vector of derivatives."""

    def __init__(self, tape, value, *parents):
        self.value, self.parents, self.adjoint = value, parents, np.zeros(2)
        tape.append(self)


class Unrolling:
    """Runs a block step by step, and then backward.

    `bent` maps a site's path to the steps at which `_site` changes its value, or to `None` for all. `seed` is the
    result's adjoint, by default that of the loss. The sites in `ruled` have the derivative of `_with_rule`.
    """

    def __init__(self, block, w, x, bent=None, seed=None, ruled=()):
        self.tape, self.sites, self.bent, self.ruled = [], {}, bent or {}, ruled
        self._find_sites(block, (), None, ())
        self._name_sites(None)
        self.w, self.x = Value(self.tape, np.float64(w)), Value(self.tape, np.float64(x))
        result = self._block(block, (), self.x, ())
        self.loss, result.adjoint = np.sum(result.value**2), 2 * result.value if seed is None else seed
        for value in reversed(self.tape):
            for parent, derivative in value.parents:
                parent.adjoint = parent.adjoint + derivative * value.adjoint

    @property
    def where(self):
        """Selects every site. Calls have to be asked for, and each entry has to match."""
        calls = {site.name for site in self.sites.values() if site.kind == "call"}
        others = [lambda _: True] if any(site.kind != "call" for site in self.sites.values()) else []
        return [*sorted(calls), *others] or None

    def _find_sites(self, block, key, parent, around):
        for i, construct in enumerate(block):
            kind, inner, inside = construct.kind, parent, (*around, construct)
            if kind in SITE_KINDS:
                name = kind if kind in AXES else f"{construct.name}()" if kind == "call" else construct.name
                site = self.sites[(*key, i)] = Site(name, parent, kind, inside)
                inner = parent if kind in (*AXES, "call") else site
            for j, body in enumerate(construct.bodies * (2 if kind == "jit" and construct.flag else 1)):
                self._find_sites(body, (*key, i, j), inner, inside)

    def _name_sites(self, parent):
        children = [site for site in self.sites.values() if site.parent is parent]
        totals, seen = collections.Counter(site.name for site in children), collections.Counter()
        for site in children:
            number = f"#{seen[site.name]}" if totals[site.name] > 1 else ""
            seen[site.name] += 1
            site.path = f"{parent.path}/{site.name}{number}" if parent else site.name + number
            self._name_sites(site)

    def _block(self, block, key, x, row):
        slope = np.cos(self.w.value * x.value)
        x = Value(
            self.tape, np.sin(self.w.value * x.value) + 0.25, (x, slope * self.w.value), (self.w, slope * x.value)
        )
        for i, construct in enumerate(block):
            x = self._construct(construct, (*key, i), x, row)
        return x

    def _site(self, key, x, row):
        site = self.sites[key]
        step, steps = site.step(row), self.bent.get(site.path, ())
        is_bent = steps is None or (bool(step) and step[-1] in steps)
        angle = x.value + sum(step)
        site.rows[row] = Value(self.tape, x.value + is_bent * np.sin(angle) / 4, (x, 1 + is_bent * np.cos(angle) / 4))
        return site.rows[row]

    def _with_rule(self, body, x):
        """Weighs the adjoint by the output's cosine, halves what reaches `w`, and lets a part bypass the body."""
        outer_w = self.w
        self.w = Value(self.tape, outer_w.value, (outer_w, 1 / 2))
        y = body(x)
        self.w = outer_w
        return Value(self.tape, y.value, (y, np.cos(y.value)), (x, x.value))

    @staticmethod
    def _exceeds(number):
        assume(abs(number - 0.3) > 1e-3)  # float32 could decide otherwise.
        return number > 0.3

    def _construct(self, construct, key, x, row):
        kind, size, tape = construct.kind, construct.size, self.tape

        def body(x, row=row, j=0):
            return self._block(construct.bodies[j % len(construct.bodies)], (*key, j), x, row)

        if kind == "scan":
            for step in reversed(range(size)) if construct.flag else range(size):
                x = self._site(key, body(x, (*row, step)), (*row, step))
            return x
        if kind == "while":
            y = x
            for step in range(size if self._exceeds(x.value[0]) else size - 2):
                y = self._site(key, body(y, (*row, step)), (*row, step))
            return Value(tape, x.value + y.value, (x, 1))
        if kind in SITE_KINDS and self.sites[key].path in self.ruled:
            return self._site(key, self._with_rule(body, x), row)
        if kind in SITE_KINDS:
            return self._site(key, x if kind == "tap" else body(x), row)
        if kind in ("vmap", "shard_map"):
            scales = enumerate(LANE_SCALES[:size])
            lanes = [body(Value(tape, scale * x.value, (x, scale)), (*row, lane)) for lane, scale in scales]
            return Value(tape, np.mean([y.value for y in lanes], 0), *((y, 1 / size) for y in lanes))
        if kind == "jvp":
            start = len(tape)
            y = body(Value(tape, x.value, (x, 1)))
            slopes = {tape[start]: 1}
            for value in tape[start + 1 :]:
                slopes[value] = sum(derivative * slopes.get(parent, 0) for parent, derivative in value.parents)
            return Value(tape, y.value + slopes[y] / 4, (y, 1))
        if kind == "invariant":
            y = body(self.w)
            return Value(tape, x.value + y.value, (x, 1), (y, 1))
        y = body(x, j=0 if kind != "cond" or self._exceeds(x.value[1]) else 1)
        if kind == "custom_vjp":
            return Value(tape, y.value, (self.w, 1 / 4), (x, 1 / 2))
        return body(y, j=1) if kind == "jit" and construct.flag else x if kind == "discard" else y
