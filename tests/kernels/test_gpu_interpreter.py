"""The GPU's parity tests in Triton's interpreter. Triton reads its switch on import, so they get their own process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("file", ["test_gpu_parity.py", "test_gpu_rounding.py", "test_step.py"])
def test_the_kernels_equal_the_reference_in_the_interpreter(file):
    pytest.importorskip("triton")
    tests = Path(__file__).with_name(file)
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", "--disable-warnings", str(tests)]
    run = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "skipped" not in run.stdout
