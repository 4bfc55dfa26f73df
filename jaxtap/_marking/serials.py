"""Numbers the calls of a trace, so that `patch` can know them again when it traces the function a second time."""

import collections
import contextlib
from collections.abc import Iterator

from jaxtap._marking import session
from jaxtap._marking.marks import MarkParams


class _Namesakes(collections.Counter[tuple[str, str]]):
    """How many calls of each kind and name have had marks."""


def note_call(mark: MarkParams) -> None:
    """Is called for each mark as it is made or passed on."""
    call = mark.call
    for each in session.sessions():
        if each.needs.edits and each.depth not in call.serials:
            call.serials[each.depth] = None if each.muted else _next_serial(each, call.kind, call.name)
    if call.serials and mark.draft is not None and mark.draft not in call.drafts:
        call.drafts.append(mark.draft)


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """Goes around traces that are dropped, and that the second trace of the function does not make."""
    before = [(counts := each.state(_Namesakes), counts.copy()) for each in session.sessions()]
    yield
    for counts, earlier in before:
        counts.clear()
        counts.update(earlier)


def _next_serial(opened: session.Session, kind: str, name: str) -> tuple[str, str, int]:
    counts = opened.state(_Namesakes)
    counts[kind, name] += 1
    return kind, name, counts[kind, name]
