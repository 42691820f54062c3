"""Running a ``.pte`` file in ExecuTorch."""

from pathlib import Path
from typing import Any

import torch

from qatkit.deploy.runtimes.runtime import Session, Tensors, VendorRuntime, by_place

CHANNELS_LAST = "channels_last_inputs"
"""A method of the file, which returns the places of the inputs that lie in memory with their channels last."""


def memory_format(is_last: bool) -> torch.memory_format:
    return torch.channels_last if is_last else torch.contiguous_format


class ExecuTorch(VendorRuntime):
    """A file does not tell which kernels it has, so its writer counts them as it converts."""

    name, extra, distribution = "ExecuTorch", "executorch", "executorch"
    modules = ("executorch.runtime", "executorch.backends.xnnpack.partition.xnnpack_partitioner")
    layers = frozenset({"convolution", "linear", "addmm", "mm"})

    def load(self, path: Path, *, float_inputs: bool = False) -> Session:
        from executorch.runtime import Runtime

        program = Runtime.get().load_program(path)
        method = program.load_method("forward")
        last = program.load_method(CHANNELS_LAST).execute([]) if CHANNELS_LAST in program.method_names else ()

        def run(inputs: Tensors, program: Any = program) -> Tensors:  # The method needs its program to stay alive.
            # This leaves an input as it is, unless the runtime would refuse its strides.
            given = [x.contiguous(memory_format=memory_format(i in last)) for i, x in enumerate(inputs.values())]
            return by_place(y.clone() for y in method.execute(given))

        return run


RUNTIME = ExecuTorch()
