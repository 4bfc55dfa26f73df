"""`Parents`, the mapping from each listed site to those that feed it."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from jaxtap._taps.contents import PathMap


class Parents(Mapping[str, tuple[str, ...]]):
    """A read-only mapping in forward order. A key is a whole path, or an end of one that is unique.

    In a residual network each layer feeds all later ones, so the whole mapping would grow with the square of the sites.
    It is kept as a graph with *junctions*, which stand for sets of sites, and an entry is made when it is looked up.

    Args:
        paths: Those of the sites.
        feeds: For each site and then each junction, the indices of the sites and junctions that feed it.
        aliases: As `PathMap` takes them.
    """

    def __init__(self, paths: Sequence[str], feeds: Sequence[Collection[int]], aliases: Mapping[str, str]) -> None:
        self._paths, self._feeds = list(paths), list(map(tuple, feeds))
        self._indices = PathMap({path: index for index, path in enumerate(paths)}, aliases)

    def __getitem__(self, key: str) -> tuple[str, ...]:
        reached: set[int] = set()
        waiting = list(self._feeds[self._indices[key]])
        while waiting:
            index = waiting.pop()
            if index not in reached and index >= len(self._paths):
                waiting += self._feeds[index]
            reached.add(index)
        return tuple(self._paths[index] for index in sorted(reached) if index < len(self._paths))

    def __contains__(self, key: object) -> bool:
        return key in self._indices

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)

    def __repr__(self) -> str:
        return repr(dict(self))
