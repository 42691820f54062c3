import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from qatkit import kernels
from qatkit.kernels import products

settings.register_profile(
    "qatkit", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("qatkit")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # The workers fill the cores already.
    os.environ["OMP_NUM_THREADS"] = "1"

os.environ["MLX_DISABLE_COMPILE"] = "1"  # On Linux it would run a C++ compiler for each fused op.

gc.set_threshold(100_000)  # Tracing makes millions of objects, and each full collection walks all of PyTorch's.


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["fused", "reference"])
def backend(request):
    """Run a test once on the fused kernels and once on the reference."""
    with kernels.fused_kernels(request.param == "fused"):
        yield request.param


@pytest.fixture
def on_codes(monkeypatch):
    """Return a function after which even tiny layers run on their codes. It returns a list of what each one gave."""
    results, multiply = [], products.multiply

    def noting(*args):
        results.append(multiply(*args))
        return results[-1]

    def start():
        monkeypatch.setattr(products, "_OVERHEADS", dict.fromkeys(products._OVERHEADS, (0, 0, 0, 0)))
        monkeypatch.setattr(products, "repays", products.repays.__wrapped__)
        monkeypatch.setattr(products, "multiply", noting)
        return results

    return start


@pytest.fixture
def threads():
    """Return a function that sets the number of threads for the rest of the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
