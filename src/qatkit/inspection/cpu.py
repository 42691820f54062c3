"""Whether this machine's integer kernels add pairs of products in 16 bits."""

import platform
from pathlib import Path
from typing import Literal

Vnni = Literal["yes", "no", "not x86", "unknown"]


def vnni() -> Vnni:
    machine = platform.machine().lower()
    if machine not in ("x86_64", "amd64", "x86", "i386", "i686"):
        return "not x86" if machine else "unknown"
    try:
        flags = set(Path("/proc/cpuinfo").read_text(encoding="utf-8", errors="replace").split())
    except OSError:
        return "unknown"
    return "yes" if flags & {"avx_vnni", "avx512_vnni"} else "no" if "sse2" in flags else "unknown"
