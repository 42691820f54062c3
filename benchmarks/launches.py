"""Kernel launches in a training step on a GPU, counted without one: CPU tensors take the path of the Triton kernels.

Each of PyTorch's operators counts as one launch unless it only allocates or views, and a convolution's backward as one
for each gradient. cuDNN often takes more, for the float model and the prepared one alike.
"""

import argparse
import contextlib
import copy
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn

import qatkit
from benchmarks import report, workloads
from qatkit.kernels import dispatch, ownership
from qatkit.run.fast_path import weights

_FREE = {
    "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "view", "view_as", "reshape", "t",
    "_unsafe_view", "_reshape_alias", "as_strided", "as_strided_", "transpose", "permute", "expand", "unsqueeze",
    "squeeze", "select", "slice", "narrow", "split", "split_with_sizes", "unbind", "flatten", "detach", "detach_",
    "alias", "set_", "resize_", "resolve_conj", "resolve_neg", "lift_fresh", "result_type", "sum_to_size",
}  # fmt: skip
_WRAPPERS = {"to", "contiguous", "linear", "matmul", "dropout", "cross_entropy_loss", *_FREE}


@contextlib.contextmanager
def interpreted(variants: set[Any], *, runs: bool) -> Iterator[None]:
    """Send CPU tensors to the GPU's kernels. Unless it ``runs`` them, their results are left as they were allocated."""
    from qatkit.kernels.gpu import backend, launch, step

    def counted(kernel: Any, programs: int, *args: Any, **constants: Any) -> None:
        variants.add((kernel.fn.__name__, _specialized(args), str(constants)))
        with torch.profiler.record_function(f"triton::{kernel.fn.__name__}"):
            if runs:
                start(kernel, programs, *args, **constants)

    start = launch.launch
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(dispatch, "_load", lambda device: backend))
        stack.enter_context(mock.patch.object(weights, "_CPU_GROUP", weights._GPU_GROUP))
        stack.enter_context(mock.patch.object(ownership, "_references", lambda *_: None))
        for module in (backend, launch, step):
            stack.enter_context(mock.patch.object(module, "launch", counted))
        yield


def _specialized(value: Any) -> Any:
    """Triton compiles anew for another type, for None, and for integers that are 1 or multiples of 16."""
    if isinstance(value, tuple):
        return tuple(map(_specialized, value))
    return (value == 1, value % 16 == 0) if isinstance(value, int) else getattr(value, "dtype", value is None)


def launches(step: Callable[[], object]) -> Counter[str]:
    with torch.profiler.profile() as profile:
        step()
    found: Counter[str] = Counter()

    def count(event: Any) -> None:
        family, _, name = event.name.partition("::")
        if family == "triton" or (family == "aten" and name not in _WRAPPERS):
            found[name] += 2 if name == "convolution_backward" else 1
        else:
            for child in event.cpu_children:
                count(child)

    for event in profile.events():
        if event.cpu_parent is None:
            count(event)
    return found


def measure(workload: workloads.Workload, recipe: Any, *, runs: bool) -> tuple[Counter[str], Counter[str], int]:
    """Return the launches of the float model's third step and the prepared one's, and its kernels' variants."""
    prepared = qatkit.prepare(copy.deepcopy(workload.model), workload.sample, recipe)
    qatkit.calibrate(prepared, [workload.sample])
    qatkit.quantizers(prepared)  # Learned weights get their first steps.
    found, variants = [], set()
    for model in (workload.model, prepared):
        optimizer = torch.optim.SGD(model.parameters(), 1e-5, foreach=True)

        def step(model: nn.Module = model, optimizer: torch.optim.Optimizer = optimizer) -> None:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(workload.inputs), workload.labels).backward()
            optimizer.step()

        with interpreted(variants, runs=runs):
            step()
            variants.clear()
            step()
            found.append(launches(step))
    return found[0], found[1], len(variants)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=workloads.TITLES, default=list(workloads.TITLES))
    args = parser.parse_args()
    learned = qatkit.Recipe(weight=qatkit.Format(range="learned"), activation=qatkit.Format(range="learned"))
    for name in args.models:
        for title, recipe in (("int8", "int8"), ("learned steps", learned)):
            workload = workloads.build(name, batch=2, size=224, tokens=64, device=torch.device("cpu"))
            floats, ours, variants = measure(workload, recipe, runs=False)
            ratio = f"{ours.total()} against {floats.total()} in float: {ours.total() / floats.total():.2f}"
            report.show(f"{workloads.TITLES[name]}, {title}", f"{ratio}; {variants} variants")


if __name__ == "__main__":
    main()
