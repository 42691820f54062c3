"""A script that calls one of its functions, with pickled arguments and results. It imports no part of qatkit."""

import bisect
import os
import pickle
import resource
import sys

import numpy as np
from tflite_micro import runtime

_LARGEST_ARENA = 2**30  # Only the pages that a model uses take memory.
_ALIGNMENT = 16


def run(content: bytes, inputs: list[np.ndarray], output_count: int) -> list[np.ndarray]:
    interpreter = runtime.Interpreter.from_bytes(content, arena_size=_LARGEST_ARENA)
    for place, x in enumerate(inputs):
        interpreter.set_input(x, place)
    interpreter.invoke()
    return [interpreter.get_output(place) for place in range(output_count)]


def least_arena(content: bytes) -> int:
    """Search, since the interpreter's own count leaves out what it needs while it plans its memory."""

    def fits(size: int) -> bool:
        if child := os.fork():  # Too small an arena may crash it.
            return os.waitpid(child, 0)[1] == 0
        try:
            runtime.Interpreter.from_bytes(content, arena_size=size)
            os._exit(0)
        finally:
            os._exit(1)

    return _ALIGNMENT * bisect.bisect_left(range(0, _LARGEST_ARENA, _ALIGNMENT), True, key=fits)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    result = globals()[sys.argv[1]](*pickle.load(sys.stdin.buffer))
    pickle.dump(result, sys.stdout.buffer)
