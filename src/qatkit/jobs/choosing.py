"""Which job the command's options ask for."""

import warnings
from collections.abc import Callable

from qatkit.jobs import loading
from qatkit.jobs.job import Job
from qatkit.jobs.language_job import LanguageJob
from qatkit.jobs.options import Options
from qatkit.targets import TARGETS


def job_for(options: Options, say: Callable[[str], None]) -> Job:
    def is_language_model() -> bool:
        with warnings.catch_warnings(action="ignore"):  # The job loads the model again, in its own way.
            return loading.task(options).reads == "passages"

    settled = options.settled(is_language_model)
    return (LanguageJob if TARGETS[settled.target].is_for_language_models else Job)(settled, say)
