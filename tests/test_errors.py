import errno

import pytest
import torch

from qatkit.support.errors import QuantizationError, explained, is_out_of_memory


def failed_allocation():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    return caught.value


def wrapped():
    error = RuntimeError("layer 3 failed")
    error.__cause__ = MemoryError()
    return error


@pytest.mark.parametrize(
    "make",
    [
        MemoryError,
        torch.OutOfMemoryError,
        failed_allocation,
        wrapped,
        lambda: OSError(errno.ENOMEM, "mmap"),
        lambda: RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes."),
        lambda: RuntimeError("MPS backend out of memory (MPS allocated: 8.00 GB)"),
        lambda: RuntimeError("Invalid buffer size: 64.00 GB"),
        lambda: RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        lambda: RuntimeError("std::bad_alloc"),
    ],
)
def test_running_out_of_memory_passes_as_itself(make):
    error = make()
    with pytest.raises(type(error)) as caught, explained("the batch is wrong"):
        raise error
    assert caught.value is error and is_out_of_memory(error)


@pytest.mark.parametrize(
    "error", [RuntimeError("an illegal memory access"), OSError(errno.ENOENT, "out of memory.txt")]
)
def test_other_errors_are_explained(error):
    with pytest.raises(QuantizationError, match="the batch is wrong"), explained("the batch is wrong"):
        raise error
