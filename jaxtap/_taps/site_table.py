"""The list that `sites` returns."""

import os

from jaxtap._taps.site import Site


class SiteList(list[Site]):
    """A list of sites that prints as a table."""

    def __repr__(self) -> str:
        rows = [("path", "kind", "module", "shape", "source")]
        for site in self:
            module = site.module_type.__name__ if site.module_type else ""
            shape = "skipped" if site.shape is None else str(site.shape)
            rows.append((site.path, site.kind, module, shape, site.source.rpartition(os.sep)[2]))
        widths = [max(len(row[column]) for row in rows) for column in range(len(rows[0]))]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
