"""Running a command in a process of its own, and measuring its time, memory and disk. Linux only."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

_RUINED = 3  # qatkit's status when it has written a poor model, as a random one may be.
_THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")


def anonymous_bytes(pid: int | str, parents_command: bytes = b"") -> int:
    """Return the RssAnon of a process and its descendants. That leaves out mapped files, which the system can drop."""
    folder, total = Path(f"/proc/{pid}"), 0
    with contextlib.suppress(OSError):  # It may end at any moment.
        # Until a child has loaded its own program, it shows all of its parent's memory.
        if (command := (folder / "cmdline").read_bytes()) != parents_command:
            total += 1024 * sum(map(int, re.findall(r"RssAnon:\s+(\d+)", (folder / "status").read_text())))
        for children in folder.glob("task/*/children"):
            total += sum(anonymous_bytes(child, command) for child in children.read_text().split())
    return total


def watch(command: Sequence[object], folder: Path, threads: int, statuses: Sequence[int] = (0,)) -> tuple[dict, str]:
    """Return what a command costs, and what it printed. Its progress is shown with the time and the recent peak.

    The disk is that of the file system which holds ``folder``, since unnamed files count too. Keep it quiet meanwhile.
    """
    environment = os.environ | dict.fromkeys(_THREAD_COUNTS, str(threads))
    begin, free, memory, disk = time.perf_counter(), shutil.disk_usage(folder).free, [0], 0

    def stamp(lines: Iterable[str]) -> None:
        seen = 0
        for line in filter(str.strip, lines):
            peak, seen = max(memory[seen:]), len(memory) - 1
            print(f"{time.perf_counter() - begin:6.0f} s {peak / 1e9:5.2f} GB  {line.rstrip()}", flush=True)

    with tempfile.TemporaryFile("w+") as printed:
        streams = {"stdout": printed, "stderr": subprocess.PIPE, "errors": "replace"}
        with subprocess.Popen(list(map(str, command)), env=environment, **streams) as process:
            (stamper := threading.Thread(target=stamp, args=(process.stderr,))).start()
            while process.poll() is None:
                memory.append(anonymous_bytes(process.pid))
                disk = max(disk, free - shutil.disk_usage(folder).free)
                time.sleep(0.05)
            minutes = (time.perf_counter() - begin) / 60
            stamper.join()
        if process.returncode not in statuses:
            sys.exit(f"{' '.join(process.args)} ended with status {process.returncode}")
        printed.seek(0)
        return {"minutes": minutes, "peak_gb": max(memory) / 1e9, "disk_gb": disk / 1e9}, printed.read()


def quantize(model: object, output: Path, options: Sequence[object], threads: int, ranks: int = 1) -> dict:
    """Return what ``qatkit quantize`` costs, and what it had expected."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    program = [sys.executable, *(torchrun if ranks > 1 else []), "-m", "qatkit"]
    command = [*program, "quantize", model, "-o", output, "--json", *options]
    costs, printed = watch(command, output.parent, threads, (0, _RUINED))
    result = json.loads(printed)
    if estimate := result.get("estimate"):
        seconds, memory, disk = (estimate[name] for name in ("seconds", "memory", "disk"))
        costs["estimate"] = {"minutes": seconds / 60, "peak_gb": memory / 1e9, "disk_gb": disk / 1e9}
    return costs | {"verified": result["verified"]}


def described(costs: dict) -> str:
    expected = costs.get("estimate", {})
    return ", ".join(
        f"{costs[name]:.2f} {unit}" + (f" (expected {expected[name]:.2f})" if name in expected else "")
        for name, unit in {"minutes": "minutes", "peak_gb": "GB of memory", "disk_gb": "GB of disk"}.items()
    )
