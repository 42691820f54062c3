"""The scenarios under torchrun, on four ranks and then on two."""

import json

import pytest

from tests.distributed.scenarios import SCENARIOS
from tests.support import torchrun


@pytest.mark.slow
def test_every_scenario_passes_on_every_rank(tmp_path):
    for ranks in (4, 2):
        finished = torchrun(ranks, "-m", "tests.distributed.scenarios", tmp_path)
        for rank in range(ranks):
            notes = tmp_path / f"{ranks}-{rank}.json"
            outcomes = json.loads(notes.read_text()) if notes.exists() else {}
            for name in SCENARIOS:
                assert outcomes.get(name) == "passed", (
                    f"{name}, rank {rank} of {ranks}: {outcomes.get(name, finished.stderr)}"
                )
        assert finished.returncode == 0, finished.stderr
