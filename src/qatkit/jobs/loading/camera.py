"""``--layout`` and ``--input-type``: a model that takes an image as a camera gives it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from qatkit.jobs.loading.preprocessing import LoadedModel
from qatkit.jobs.options import Options
from qatkit.recording.inputs import as_inputs
from qatkit.support.errors import QuantizationError, explained

_SIDE, _WHITE = 256, 255
_TOLERANCE = 1.5  # Levels of a byte. Resizing rounds, and rings beside an edge.
# The colours of the upper and the lower half of each picture that tries a normalization. Faint ones show whether it
# depends on the picture's own contrast.
_TRIALS = (((30, 90, 200), (50, 70, 220)), ((130, 230, 20), (110, 210, 40)), ((220, 20, 120), (200, 40, 100)))


class Normalization(NamedTuple):
    """The model's channel ``c`` is ``gain[c] * image[order[c]] + offset[c]``. The last two are [1, channels, 1, 1]."""

    order: list[int]
    gain: Tensor
    offset: Tensor

    def levels(self, pixels: Tensor) -> Tensor:
        """Return the image that some normalized pixels were made from."""
        return ((pixels - self.offset) / self.gain)[:, np.argsort(self.order)]


class CameraInput(nn.Module):
    """Puts an image in the form that a model takes. Rules name that model's modules with ``model.`` before them."""

    gain: Tensor
    offset: Tensor

    def __init__(self, model: nn.Module, channels_last: bool, normalization: Normalization | None) -> None:
        super().__init__()
        self.model, self.channels_last = model, channels_last
        self.order = normalization.order if normalization else None
        if normalization:
            self.register_buffer("gain", normalization.gain)
            self.register_buffer("offset", normalization.offset)

    def forward(self, image: Tensor) -> Any:
        x = image.permute(0, 3, 1, 2) if self.channels_last else image
        if self.order is not None:
            x = x.to(self.gain.dtype)
            if self.order != sorted(self.order):
                x = torch.cat([x[:, channel : channel + 1] for channel in self.order], 1)
            x = x * self.gain + self.offset
        return self.model(x)


def asked_form(options: Options) -> tuple[bool, bool]:
    """Return whether the file is to take channels last, and whether bytes."""
    return (
        _is_second("--layout", options.layout, "nchw", "nhwc"),
        _is_second("--input-type", options.input_type, "float32", "uint8"),
    )


def _is_second(option: str, value: str | None, usual: str, other: str) -> bool:
    if value is not None and value.lower() not in (usual, other):
        raise QuantizationError(f"{option}: {value!r} is neither {usual} nor {other}")
    return value is not None and value.lower() == other


def take_form(loaded: LoadedModel, channels_last: bool, as_bytes: bool) -> None:
    """Wrap the model, and have its batches come in that form."""
    encode, option = loaded.encode, "--input-type uint8" if as_bytes else "--layout nhwc"
    if loaded.task.reads != "images" and (as_bytes or loaded.task.reads != "arrays"):
        raise QuantizationError(
            f"{option} is for images, or arrays of their bytes, and this model is given {loaded.task.reads}"
        )

    def pixels(images: list[Any]) -> Tensor:
        with explained("the model's preprocessing failed"):
            x, *others = as_inputs(encode(images), "what the preprocessing returns").tensors()
        if others or x.dim() != 4 or not x.is_floating_point() or x.shape[1] > 4 >= x.shape[3]:
            found = " and ".join(f"{str(y.dtype).removeprefix('torch.')} {list(y.shape)}" for y in (x, *others))
            raise QuantizationError(
                f"{option} is for a model that takes one tensor of floats, [batch, channels, height, width], and this "
                f"one takes {found}; without the option, so does its file"
            )
        return x

    normalization = _probed(pixels, loaded.image_mode) if as_bytes else None

    def in_form(images: list[Any]) -> Tensor:
        x = pixels(images)
        x = normalization.levels(x).round().clamp(0, _WHITE).to(torch.uint8) if normalization else x
        return (x.permute(0, 2, 3, 1) if channels_last else x).clone(memory_format=torch.contiguous_format)

    loaded.model, loaded.encode = CameraInput(loaded.model, channels_last, normalization), in_form
    loaded.fits_optimum = False


def _probed(pixels: Callable[[list[Any]], Tensor], mode: str) -> Normalization:
    """Find what a preprocessing does to the values of pixels, from its results for pictures of plain colours."""
    channels = len(mode)

    def halves(*colours: Any) -> Tensor:
        """Return what becomes of a patch of each half, away from the edges and from any padding."""
        rows = np.repeat(np.array(colours, np.uint8)[:, None, :channels], _SIDE // 2, 0)
        x = pixels([Image.fromarray(np.repeat(rows, _SIDE, 1).squeeze())]).float()
        height, width = x.shape[2:]
        return x[:, :, [height // 4, height - 1 - height // 4], width // 4 : width - width // 4]

    offset, *bright = (halves(c, c)[..., :1, :1] for c in _WHITE * np.eye(channels + 1, channels, -1))
    gain, order = torch.cat(bright).sub(offset).div(_WHITE), torch.cat(bright).sub(offset).abs().argmax(0)
    found = Normalization(order.flatten().tolist(), gain.gather(0, order[None]), offset)

    def is_right_on(colours: Any) -> bool:
        wanted = torch.tensor(colours).T[:channels, :, None]
        return bool((found.levels(halves(*colours)) - wanted).abs().max() <= _TOLERANCE)

    if sorted(found.order) != [*range(channels)] or not all(map(is_right_on, _TRIALS)):
        raise QuantizationError(
            "--input-type uint8 moves the normalization into the file, and this model's preprocessing does more than "
            "to resize, and to scale and shift each channel by fixed numbers; leave the option out, or move the rest "
            "into the model"
        )
    return found
