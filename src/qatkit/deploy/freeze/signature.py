"""The file's inputs and outputs: their names, their order and which axes are dynamic."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qatkit.recording.frames import positional_names
from qatkit.recording.inputs import Inputs
from qatkit.support.errors import QuantizationError
from qatkit.support.torch_internals import tree_leaves

Axes = dict[int, Any]


def named_tensors_in(value: Any, name: str | None, fallback: str) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors in ``value``. Those in a mapping take their key as their name."""
    if isinstance(value, Tensor):
        yield name or fallback, value
        return
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping | type):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    elif isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from named_tensors_in(item, str(key), fallback)
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from named_tensors_in(item, f"{name or fallback}_{index}", fallback)


def distinct(names: list[str], taken: list[str]) -> list[str]:
    result: list[str] = []
    for name in names:
        while name in result or name in taken:
            name += "_"
        result.append(name)
    return result


def arguments(model: nn.Module, example: Inputs) -> dict[str, Any]:
    names = positional_names(model.forward)
    return {names[i] if i < len(names) else f"input_{i}": arg for i, arg in enumerate(example.args)} | example.kwargs


def named_inputs(model: nn.Module, example: Inputs) -> Iterator[tuple[str, Tensor]]:
    found = [name for key, value in arguments(model, example).items() for name, _ in named_tensors_in(value, key, key)]
    if len(found) != len(example.tensors()):
        raise QuantizationError("example_inputs hold tensors inside objects; pass them in tuples, lists or dicts")
    return zip(distinct(found, []), example.tensors(), strict=True)


def named_outputs(result: Any, inputs: list[str]) -> Iterator[tuple[str, Tensor]]:
    found = list(named_tensors_in(result, None, "output"))
    return zip(distinct([name for name, _ in found], inputs), (tensor for _, tensor in found), strict=True)


def default_axes(tensor: Tensor) -> Axes:
    """Offer the axes that can be a batch or a sequence. Tracing fixes those that the model's weights decide."""
    is_image = tensor.dim() > 3 and (tensor.is_floating_point() or tensor.dtype == torch.uint8)
    count = 1 if is_image else tensor.dim()
    return dict.fromkeys(range(count), torch.export.Dim.AUTO)


def is_optional(dim: Any) -> bool:
    """Whether it is a ``Dim.AUTO``, which is content with a constant where the model takes no other size."""
    return getattr(dim, "type", None) == torch.export.Dim.AUTO.type


def dynamic_axes(model: nn.Module, example: Inputs, dynamic_shapes: Any) -> list[Axes]:
    """Return the dynamic axes of each input tensor, from a specification in torch.export's form if there is one."""
    if dynamic_shapes is None:
        return [default_axes(tensor) for tensor in example.tensors()]
    named = arguments(model, example)
    if isinstance(dynamic_shapes, tuple | list) and len(dynamic_shapes) <= len(named):
        dynamic_shapes = dict(zip(named, dynamic_shapes, strict=False))
    if not isinstance(dynamic_shapes, Mapping) or not set(dynamic_shapes) <= set(named):
        raise QuantizationError(
            f"dynamic_shapes must be a tuple, or a dict with keys from {list(named)}, not {dynamic_shapes!r}"
        )

    def walk(value: Any, spec: Any) -> Iterator[Axes]:
        if isinstance(value, Tensor):
            pairs = spec.items() if isinstance(spec, Mapping) else enumerate(spec or ())
            dims = {axis + value.dim() * (axis < 0): dim for axis, dim in pairs if dim is not None}
            for axis, dim in dims.items():
                if not 0 <= axis < value.dim() or (isinstance(dim, int) and dim != value.shape[axis]):
                    raise QuantizationError(
                        f"dynamic_shapes has {dim!r} for axis {axis} of a tensor of shape {list(value.shape)}"
                    )
            yield {
                axis: torch.export.Dim(dim) if isinstance(dim, str) else dim
                for axis, dim in dims.items()
                if dim not in (torch.export.Dim.STATIC, value.shape[axis])
            }
        elif spec is None:
            yield from ({} for leaf in tree_leaves(value) if isinstance(leaf, Tensor))
        elif isinstance(value, Mapping):
            for key, item in value.items():
                yield from walk(item, spec.get(key))
        else:
            for item, part in zip(value, spec, strict=True):
                yield from walk(item, part)

    try:
        return [axes for name, value in named.items() for axes in walk(value, dynamic_shapes.get(name))]
    except QuantizationError:
        raise
    except (TypeError, ValueError, AttributeError, AssertionError) as error:
        raise QuantizationError(f"dynamic_shapes does not have the structure of example_inputs ({error})") from error


def without_unit_axes(tensors: list[Tensor], axes: list[Axes]) -> Iterator[list[Tensor]]:
    """Yield copies of ``tensors`` with dynamic axes of length 1 doubled, since tracing takes a 1 for a constant.

    Not every 1 is a batch or a sequence, so the copies grow fewer and fewer axes.
    """
    tried = [[tensor.shape for tensor in tensors]]
    for allowed in (range(max((x.dim() for x in tensors), default=0)), (0, 1, 2), (0, 1), (0,), (1,)):
        grown = [
            x.repeat([2 if n == 1 and axis in own and axis in allowed else 1 for axis, n in enumerate(x.shape)])
            for x, own in zip(tensors, axes, strict=True)
        ]
        if [tensor.shape for tensor in grown] not in tried:
            tried.append([tensor.shape for tensor in grown])
            yield grown
