"""Matching the calls of a run in training mode to those that were recorded in eval mode.

An op that only training runs would otherwise take the key, and so the quantizers, of a later op of the same kind.
"""

import inspect
from collections import defaultdict
from typing import Any, NamedTuple

from qatkit.plan import Scope
from qatkit.recording.frames import Interceptor

_BOUNDARY = Interceptor.run_module.__code__


class Event(NamedTuple):
    """One call within a scope, of an op or of a child module. ``place`` says where in the user's code it was made."""

    what: str
    key: str
    place: tuple[Any, ...]
    scope: str | None = None


def place_in_code(*, entering: bool) -> tuple[Any, ...]:
    """Return the instructions of the user's code that are running within the current module."""
    frame, depth, place = inspect.currentframe(), 1 + entering, []
    while frame is not None and depth:
        depth -= frame.f_code is _BOUNDARY
        if not frame.f_globals.get("__name__", "").startswith(("torch.", "qatkit.")):
            place.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return tuple(place)


def match_training(
    scopes: dict[str, Scope], name: str, twin: str, evaluated: dict[str, list[Event]], trained: dict[str, list[Event]]
) -> None:
    """Fill ``in_training`` for the scope ``name`` and those within it, from its ``twin`` in a training run."""
    groups: dict[str, tuple[list[Event], list[Event]]] = defaultdict(lambda: ([], []))
    for side, events in enumerate((evaluated[name], trained[twin])):
        for event in events:
            groups[event.what][side].append(event)
    for ours, theirs in groups.values():
        rest = iter(theirs)
        pairs = [(event, next((other for other in rest if other.place == event.place), None)) for event in ours]
        # More calls from the same places are a longer loop, and a missing one means that training takes another branch.
        if {e.place for e in theirs} > {e.place for e in ours} and ours and all(other for _, other in pairs):
            places = {event.place for event in ours}
            keys = {event.key: "" for event in theirs if event.place not in places}
            scopes[name].in_training |= keys | {b.key: a.key for a, b in pairs if b and b.key != a.key}
        else:
            pairs = list(zip(ours, theirs, strict=False))
        for event, other in pairs:
            if event.scope is not None and other is not None and other.scope is not None:
                match_training(scopes, event.scope, other.scope, evaluated, trained)
