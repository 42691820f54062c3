"""Running another library's exporter or loader without its chatter."""

import contextlib
import gc
import io
import logging
import warnings
from collections.abc import Iterator

import torch.fx.config

_OBJECTS_PER_COLLECTION = 200_000


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Hold back an exporter's notes on its own internals, and the partial graph that it prints when it fails.

    It makes millions of objects, so the garbage collector runs less often meanwhile, and nodes get no stack traces.
    """
    level = logging.root.manager.disable
    skipped_traces = getattr(torch.fx.config, "do_not_emit_stack_traces", False)  # Older releases lack the switch.
    logging.disable(logging.ERROR)
    torch.fx.config.do_not_emit_stack_traces = True
    try:
        with _rarely_collecting(0), warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        torch.fx.config.do_not_emit_stack_traces = skipped_traces
        logging.disable(level)


def without_full_collections() -> contextlib.AbstractContextManager[None]:
    """Collect only young objects. A trace lives until its file is verified, and each walk over all takes 0.4 s."""
    return _rarely_collecting(2)


@contextlib.contextmanager
def _rarely_collecting(generation: int) -> Iterator[None]:
    before = gc.get_threshold()
    gc.set_threshold(*(max(n, _OBJECTS_PER_COLLECTION) if n and i == generation else n for i, n in enumerate(before)))
    try:
        yield
    finally:
        gc.set_threshold(*before)
