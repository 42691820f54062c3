"""Whether a frozen model's numbers are finite. A file would agree with a model that has diverged, NaN for NaN."""

from torch import Tensor

from qatkit.deploy.freeze import state
from qatkit.deploy.freeze.frozen import FrozenModel
from qatkit.recording.calls import WEIGHTED

_LIMITS = frozenset({"clamp", "clamp_max", "minimum", "min", "where"})


def not_finite(frozen: FrozenModel) -> str | None:
    """Name a stored tensor that is not finite. A mask may hold -inf, and a limit +inf."""
    for name, parameter in frozen.model.named_parameters():
        is_mask = "mask" in name and not parameter.requires_grad
        if not (parameter.isfinite() | (is_mask & parameter.isneginf())).all():
            return name
    for name, tensor in (state.buffers(frozen.model) | state.attributes(frozen.model)).items():
        if (kinds := frozen.readers.get(id(tensor))) and isinstance(tensor, Tensor) and tensor.is_floating_point():
            may_mask = not any(kind in {*WEIGHTED, "mul", "div"} or kind.endswith("norm") for kind in kinds)
            allowed = (may_mask & tensor.isneginf()) | (bool(kinds & _LIMITS) & tensor.isposinf())
            if not (tensor.isfinite() | allowed).all():
                return name
    grids = ((use.name, use.grid.scale) for use in frozen.activations.values() if use.constant)
    scales = (*grids, *((layer.weight.name, layer.weight.scale) for layer in frozen.layers.values()))
    return next((f"the scale of {name}" for name, scale in scales if not scale.isfinite().all()), None)
