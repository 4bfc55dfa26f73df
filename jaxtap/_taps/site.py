"""`Site`, the public description of a site."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Site:
    """A place where values can be tapped.

    Attributes:
        path: The enclosing modules and scopes, outermost first, joined by `/`.
        kind: `"module"`, `"scope"`, `"loop"`, `"tag"`, `"op"` or `"call"`.
        module_type: The class of a module, else `None`.
        shape: The value with a shape in place of each array, as `Taps` would hold it. The axis of a `while` loop
            has the size `None`. It is `None` as a whole if the site cannot be captured.
        source: The user's file, line and function.
        dtype: As `shape`, with a dtype in place of each array.
    """

    path: str
    kind: str
    module_type: type | None
    shape: Any = dataclasses.field(hash=False)
    source: str
    dtype: Any = dataclasses.field(default=None, hash=False)
