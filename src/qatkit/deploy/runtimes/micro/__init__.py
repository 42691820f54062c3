"""Running a ``.tflite`` file in TFLite Micro's interpreter, which lives in a process of its own since it may abort."""

import pickle
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from qatkit.deploy.result import VerificationError
from qatkit.deploy.runtimes import litert
from qatkit.deploy.runtimes.runtime import Session, Tensors, by_place

_FAILING_OP = re.compile(r"(?:Didn't find op for builtin opcode '|^Node )(\w+)", re.MULTILINE)
_ADVICE = {
    "GELU": "Use a ReLU or hardswish in its place",
    "CAST": "Give the model float32 or uint8 inputs, and start with their cast to float",
}


class TfliteMicro(litert.LiteRT):
    name, extra, distribution = "TFLite Micro", "litert-micro", "tflite-micro"
    modules = (*litert.LiteRT.modules, "tflite_micro")

    def load(self, path: Path, *, float_inputs: bool = False) -> Session:
        from qatkit.deploy.runtimes.tflite_file import TfliteFile

        file = TfliteFile(content := path.read_bytes())
        names = {index: name for name, index in litert.signature_inputs(file).items()}
        takes = {names[index]: litert.details_of(file, index) for index in file.graph.inputs}
        gives = [litert.details_of(file, index) for index in file.graph.outputs]

        def run(inputs: Tensors) -> Tensors:
            given = [litert.as_codes(inputs[name].contiguous(), details) for name, details in takes.items()]
            return by_place(map(litert.as_values, _in_worker("run", content, given, len(gives)), gives))

        return run

    def load_for_scoring(self, path: Path) -> Session:
        """Its reference kernels are too slow for a data set, and LiteRT's compute the same."""
        return litert.RUNTIME.load(path)

    def arena_size(self, path: Path) -> int:
        return _in_worker("least_arena", path.read_bytes())


def _in_worker(function: str, *args: Any) -> Any:
    command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py")), function]
    done = subprocess.run(command, input=pickle.dumps(args), capture_output=True, check=False)
    if not done.returncode:
        return pickle.loads(done.stdout)
    log = done.stderr.decode(errors="replace").strip() or f"it stopped with status {done.returncode}"
    op = found[1] if (found := _FAILING_OP.search(log)) else None
    said = log.partition("Traceback")[0].strip().splitlines() or log.splitlines()[-1:]
    advice = _ADVICE.get(op or "", "Replace the op in the model that leads to it")
    raise VerificationError(
        f"TFLite Micro can't run {f'the op {op} in ' if op else ''}the exported file, which was not written "
        f"({said[0].rstrip('.')}). {advice}, or prepare the model with target='litert', whose runtime has more ops "
        "and types"
    )


RUNTIME = TfliteMicro()
