"""`Costs`, the result of `jaxtap.costs`."""

import dataclasses
from collections.abc import Iterator, Mapping

from jaxtap._taps.contents import PathMap
from jaxtap._taps.cost import Cost
from jaxtap._taps.printing import cost_table


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Costs(Mapping[str, Cost]):
    """A read-only mapping from path to `Cost`, in forward order. A key is a whole path or a unique end of one.

    Attributes:
        total: The cost of the whole function, whatever `where` selects.
        skipped: Path to `{field: reason}`, for each loop, kernel or site that could not be counted in full.
    """

    _costs: PathMap[Cost]
    total: Cost
    skipped: Mapping[str, Mapping[str, str]]
    _lower_bounds: frozenset[tuple[str | None, str]]  # A path, or `None` for the total, and a field.
    _overlapping: frozenset[str]  # The loops and calls, which are not in the paths of the sites within them.

    def __getitem__(self, key: str) -> Cost:
        return self._costs[key]

    def __contains__(self, key: object) -> bool:
        return key in self._costs

    def __iter__(self) -> Iterator[str]:
        return iter(self._costs)

    def __len__(self) -> int:
        return len(self._costs)

    def _table(self) -> cost_table.CostTable:
        return cost_table.CostTable(self._costs, self.total, self.skipped, self._lower_bounds, self._overlapping)

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().markup()
