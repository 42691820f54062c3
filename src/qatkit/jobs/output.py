"""A run's output: keeping other runs away from it, writing its files aside, and moving them into place at the end."""

import contextlib
import dataclasses
import os
import re
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

import qatkit
from qatkit.deploy.exporting import in_job
from qatkit.deploy.quality import QualityWarning
from qatkit.deploy.result import format_bytes
from qatkit.deploy.runtimes.llama_cpp import library
from qatkit.deploy.verify.tokens import check_tokenizer
from qatkit.deploy.writers.writer import Description
from qatkit.jobs.card import Card
from qatkit.jobs.loading.preprocessing import LoadedModel
from qatkit.jobs.settings import FOLDER_TARGETS, Settings
from qatkit.models.pretrained import pretrained_in
from qatkit.run.engine import engine_of
from qatkit.support import files, folders
from qatkit.support.errors import QuantizationError
from qatkit.support.progress import waiting
from qatkit.targets import TARGETS


class Output:
    """The file or folder that the user asked for.

    Attributes:
        staging: the hidden folder beside it, which holds all that is written until the run has succeeded.
    """

    def __init__(self, settings: Settings) -> None:
        self.path, self.is_folder, self.target = settings.output, settings.is_folder, TARGETS[settings.target]
        self.template = settings.template
        self.staging = settings.base.with_name(f".{settings.base.stem}.qatkit")

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other runs from the output and its checkpoint, and clear the staging folder before and after."""
        refusal = f"another run is writing {self.path}; wait for it, or choose another --output"
        with files.locked(self.staging.with_name(f"{self.staging.name}.lock"), refusal):
            shutil.rmtree(self.staging, ignore_errors=True)  # A killed run leaves it.
            files.clear_leftovers()
            try:
                yield
            except QuantizationError as error:
                error.args = (self._unstaged(str(error)),)
                raise
            finally:
                shutil.rmtree(self.staging, ignore_errors=True)

    def _unstaged(self, message: str) -> str:
        """The user knows the output's name, and not where it is staged."""
        staged = rf"{re.escape(str(self.staging))}(\S*?[/\\]{re.escape(self.path.name)}|\S*?(?=[:,;]? |$))"
        return re.sub(staged, lambda _: str(self.path), message)

    @contextlib.contextmanager
    def _with_own_warnings(self) -> Iterator[None]:
        """Have warnings name the output. Those of quality go, since the data says more of that than the example."""
        show = warnings.showwarning
        with warnings.catch_warnings(action="ignore", category=QualityWarning):
            warnings.showwarning = lambda message, *more, **named: show(self._unstaged(str(message)), *more, **named)
            yield

    def require_fit(self, loaded: LoadedModel) -> None:
        """Refuse a model that can't become this kind of file or folder."""
        task, target = loaded.task, self.target
        if target.is_for_language_models:
            self._require_free_projector(getattr(loaded.model, "config", None))
            if self.template is None:  # With one, the job checks once the model is prepared.
                check_tokenizer(target, loaded.model, loaded.preprocessor)
        elif task.generates and not self.is_folder:
            raise QuantizationError(f"a {task.name} becomes three graphs; give a folder as --output")
        elif self.is_folder and task.reads == "passages":
            raise QuantizationError(f"a language model's folder is for --target {' or '.join(FOLDER_TARGETS)}")
        elif self.is_folder and pretrained_in(loaded.model) is None:
            raise QuantizationError(
                f"--output: only a model of transformers gets a folder; end the name in .onnx, unlike {self.path}"
            )
        elif self.is_folder and not loaded.fits_optimum:
            raise QuantizationError(
                f"--output: optimum could not load this {task.name} from a folder; end the name in .onnx"
            )

    def _require_free_projector(self, config: Any) -> None:
        """Refuse to replace a projector file from elsewhere, which the user has not named as an output."""
        path = self.path.with_name(f"mmproj-{self.path.name}")
        if not self.target.ggml or getattr(config, "vision_config", None) is None or not os.path.lexists(path):
            return
        with contextlib.suppress(OSError, ValueError, LookupError):  # It is no GGUF file, or lacks the key.
            if library().GGUFReader(path).fields["general.quantized_by"].contents() == "qatkit":
                return
        raise QuantizationError(
            f"the vision tower goes to {path}, and qatkit did not write the file that is there; move it, or choose "
            "another --output"
        )

    def require_room(self, model: nn.Module) -> None:
        """Refuse a disk on which not even the codes of a prepared model's weights fit."""
        quantizers, weights = engine_of(model).quantizers, model.named_parameters()
        least = sum(w.numel() * quantizers[name].format.bits // 8 for name, w in weights if name in quantizers)
        if (free := shutil.disk_usage(self.staging.parent).free) < least:
            raise QuantizationError(
                f"{self.path} will take over {format_bytes(least)}, and its disk has {format_bytes(free)} left; free "
                "some space, or choose another --output"
            )

    def staged_path(self, stage: str) -> Path:
        """Return where to write the model of a stage, such as "float". It has the output's own name."""
        path = self.staging / stage / self.path.name
        with files.writing(self.path):
            (path if self.is_folder else path.parent).mkdir(parents=True, exist_ok=True)
        return path

    def export(
        self, loaded: LoadedModel, example: Any, stage: str, device: torch.device, card: Card | None
    ) -> qatkit.ExportResult:
        """Write the quantized model into the staging folder, and verify it."""
        beside = {"tokenizer": loaded.preprocessor} if card else {}
        described = Description(card.sources, card.keys()) if card and self.target.ggml else None
        with (
            waiting(f"Exporting and verifying the {stage} model"),
            self._with_own_warnings(),
            in_job(device, described) if self.target.is_for_language_models else contextlib.nullcontext(),
        ):
            try:
                return qatkit.export(loaded.model, example, self.staged_path(stage), **beside)
            except qatkit.VerificationError as error:
                if error.result is not None and not self.target.is_for_language_models:
                    # The library's advice names arguments of prepare, which the command does not have.
                    rule = f'give {error.skip!r} weight = "float" and activation = "float", by a rule in a recipe file'
                    error.args = (
                        f"verification failed at {error.result.first_mismatch}: the {stage} model's file disagrees "
                        f"with it, so {self.path} was not written" + (f"; {rule}" if error.skip else ""),
                    )
                raise

    def publish(self, export: qatkit.ExportResult, extras: dict[str, Path], card: Card | None) -> qatkit.ExportResult:
        """Put the staged model in the output's place. A folder also gets copies of ``extras``, by their names."""
        if card is not None:
            place = export.path / folders.CARD if self.is_folder else export.path.with_name(f"{self.path.name}.md")
            with files.writing(self.path):
                place.write_bytes(card.markdown(export))
        if self.is_folder:
            with files.writing(self.path):
                for name, source in extras.items():
                    (export.path / name).parent.mkdir(exist_ok=True)
                    shutil.copyfile(source, export.path / name)
            folders.publish(export.path, self.path)
        else:
            files.publish_all(export.path.parent, self.path)
        return dataclasses.replace(export, path=self.path)
