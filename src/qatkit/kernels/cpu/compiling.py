"""Compiling a loop, through a disk cache that is checked before it is trusted."""

import contextlib
import functools
import hashlib
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.core.caching import FunctionCache

# Without reference counts: the arrays are views of memory that the caller owns.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}


@functools.cache
def _fingerprint() -> str:
    # Numba's disk cache notices changes to a loop's own file only, and not whether bounds are checked.
    here = Path(__file__).parent
    constants = [here.parent / "grid.py", here.parent / "rows.py"]  # The loops have their tables compiled in.
    sources = b"".join(path.read_bytes() for path in (*sorted(here.glob("*.py")), *constants))
    return hashlib.sha256(sources).hexdigest() + str(numba.config.BOUNDSCHECK)


def compile_loop(loop: Any) -> Any:
    # Numba numbers a function's cached variants without a lock, so processes that compile two of them at once can each
    # load the other's. A name for each variant gives it files of its own.
    variant = repr([_fingerprint(), loop.__qualname__, *(cell.cell_contents for cell in loop.__closure__ or ())])
    name = hashlib.sha256(variant.encode()).hexdigest()[:16]
    loop.__qualname__ += f"_{name}"
    signature = types.void(types.voidptr)
    try:
        seal = Path(FunctionCache(loop).cache_path, f"{name}.sha256")
        # Numba would run damaged machine code as it finds it.
        if not seal.exists() or seal.read_bytes() != _digest(seal):
            for file in _sealed(seal):
                file.unlink(missing_ok=True)
        compiled = numba.cfunc(signature, cache=True, **OPTIONS)(loop)
    except (RuntimeError, OSError):  # No folder to cache in, or a full one.
        return numba.cfunc(signature, **OPTIONS)(loop)
    if not compiled.cache_hits:
        with contextlib.suppress(OSError):
            seal.write_bytes(_digest(seal))
    return compiled


def _sealed(seal: Path) -> list[Path]:
    return sorted(seal.parent.glob(f"*_{seal.stem}-*.nb[ic]"))


def _digest(seal: Path) -> bytes:
    return hashlib.sha256(b"".join(file.read_bytes() for file in _sealed(seal))).digest()
