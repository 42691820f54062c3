"""Changing another library's behaviour for a while, where none of its parameters does."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def overridden(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replace an attribute of a module or a class. One that the class inherits is inherited again afterwards."""
    before = dict(vars(owner))
    getattr(owner, name)  # This raises if a release of the library has renamed it.
    setattr(owner, name, value)
    try:
        yield
    finally:
        if name in before:
            setattr(owner, name, before[name])
        else:
            delattr(owner, name)
