"""Plain-text columns."""

from collections.abc import Collection, Sequence

from rich.cells import cell_len

from jaxtap._errors import printable


def shortened(name: str, width: int) -> str:
    """The end of a name, as far as it fits."""
    name = printable(name)
    if cell_len(name) <= width:
        return name
    end = name[-width:]
    while end and cell_len(end) >= width:
        end = end[1:]
    return f"…{end}"


def aligned(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> list[str]:
    """One line per row, with each column padded to one width. The columns in `right` are aligned to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def padded(column: int, cell: str) -> str:
        space = " " * (widths[column] - cell_len(cell))
        return space + cell if column in right else cell + space

    return ["  ".join(padded(*item) for item in enumerate(row)).rstrip() for row in cells]
