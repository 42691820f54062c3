"""The quantizers that Paddle's passes place: a threshold rule, and the user's own functions around it."""

import copy
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from qatkit import kernels
from qatkit.errors import QuantizationError
from qatkit.formats.format import Format, Role
from qatkit.kernels import Grid
from qatkit.nn.absmax import AbsMaxQuantizer
from qatkit.ops.paddle.arithmetic import spread, top_code
from qatkit.plan import Site
from qatkit.quantizers.quantizer import KeepsPrecision, Quantizer
from qatkit.recording.calls import ROLES, Call

# How a graph prints each kind of quantizer. Passes also tell the kinds apart by these.
LEGACY = "fake_dequantize(fake_quantize({}))"
FUSED = "fake_quantize_dequantize({})"
QDQ = "dequantize_linear(quantize_linear({}))"
OBSERVER = "observe({})"

_RANGES = {"moving_average_abs_max": "moving_abs_max", "range_abs_max": "window_abs_max"}


class Dequantizer(KeepsPrecision):
    """Takes the place of a weight's quantizer once the weight is frozen.

    Attributes:
        weight_path: the weight that the codes have replaced, so that they arrive as the input. Otherwise None, and
            they are in ``codes``.
    """

    scale: Tensor

    def __init__(self, threshold: Tensor, bits: int, axis: int | None, codes: Tensor, weight_path: str | None) -> None:
        super().__init__()
        self.bits, self.axis, self.weight_path = bits, axis, weight_path
        self.register_buffer("scale", threshold)
        self.codes = None if weight_path else nn.Parameter(codes, requires_grad=False)

    def codes_of(self, weight: Tensor) -> Tensor:
        codes = weight if self.codes is None else self.codes
        return codes if codes.is_floating_point() else codes.float()

    def forward(self, weight: Tensor) -> Tensor:
        codes, top = self.codes_of(weight), top_code(self.bits)
        step = spread(self.scale, codes, self.axis) / top
        return kernels.fake_quantize(codes, Grid(torch.ones_like(step), None, -top - 1, top, step=step))


class ThresholdQuantizer(Quantizer):
    """``rule(preprocess(x))``, where the rule updates its threshold on every training call.

    Attributes:
        rule: an abs-max quantizer or observer; the user's own function in its place; or a ``Dequantizer``.
        preprocess: the user's function to run first, if any.
        spelling: how the graph prints it.
    """

    _opaque = True

    def __init__(
        self,
        name: str,
        role: Role,
        rule: AbsMaxQuantizer,
        spelling: str,
        *,
        is_test: bool | None = None,
        preprocess: Any = None,
        replacement: Any = None,
    ) -> None:
        granularity: Any = "tensor" if rule.axis is None else "channel"
        format = Format(bits=rule.bits, granularity=granularity, symmetric=True, range="abs_max")
        super().__init__(name=name, format=format, role=role)
        self.rule: Any = rule if replacement is None else _instance(replacement)
        self.preprocess = None if preprocess is None else _instance(preprocess)
        self.spelling = spelling if replacement is None else "custom({})"
        self._is_test, self._multiplies_codes = is_test, False
        self._describe_rule()

    def _describe_rule(self) -> None:
        """Make ``format``, ``qmin`` and ``qmax`` say what the rule does."""
        if isinstance(rule := self.rule, AbsMaxQuantizer):
            self.format = dataclasses.replace(self.format, bits=rule.bits, range=_RANGES.get(rule.rule, "abs_max"))
            self.qmin, self.qmax = -top_code(rule.bits) - 1 + rule.round_type, top_code(rule.bits)

    @property
    def threshold(self) -> Tensor:
        """The value that the greatest code stands for, which Paddle calls the scale."""
        if not self._has_threshold:
            raise QuantizationError(f"{self.name} runs your own function, which has no threshold that qatkit knows")
        return self.rule.scale.detach().clone()

    @property
    def _has_threshold(self) -> bool:
        return isinstance(self.rule, AbsMaxQuantizer | Dequantizer)

    @property
    def _observes(self) -> bool:
        return isinstance(self.rule, AbsMaxQuantizer) and self.rule.observe_only

    @property
    def _calibrates(self) -> bool:
        return self._role == "activation" and isinstance(self.rule, AbsMaxQuantizer) and not self.rule.dynamic

    def train(self, mode: bool = True) -> Self:
        return super().train(mode if self._is_test is None else not self._is_test)

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(self.rule, Dequantizer):
            return self.rule(x)
        x = self._preprocessed(x)
        if self.frozen and isinstance(self.rule, AbsMaxQuantizer) and self.enabled:
            return x if self._observes else kernels.fake_quantize(x, self.rule.grid(x))
        return self.rule(x) if self.enabled else x

    def _preprocessed(self, x: Tensor) -> Tensor:
        return x if self.preprocess is None else self.preprocess(x)

    def _current(self) -> tuple[Tensor, Tensor | None]:
        step = self.threshold / self.qmax
        return step.reshape(()) if self.format.granularity == "tensor" else step, None

    def _around(self, text: str) -> str:
        return self.spelling.format(text if self.preprocess is None else f"preprocess({text})")

    @torch.no_grad()
    def _start(self, low: Tensor, high: Tensor, *, updates: int = 1) -> None:
        peak = torch.maximum(-low, high)
        self.rule.scale.copy_(peak)
        if self.rule.rule == "range_abs_max":
            self.rule.ring.zero_()[0] = peak
            self.rule.counter.zero_()
        else:
            self.rule.accum.copy_(peak * self.rule.state)

    def _run_on_codes(self, site: Site, call: Call, source: "ThresholdQuantizer") -> Tensor:
        """Multiply the input's codes by the weight's, then scale the sums and add the bias."""
        roles = ROLES[site.kind]
        x, weight, bias = call.get(roles.input), self.rule.codes_of(call.get(roles.weight)), call.get(roles.bias)
        # The input is on its grid already. Its threshold is stored, or is the magnitude of its greatest code.
        step = source.rule.threshold(x).reshape(()) / source.qmax
        call.set(roles.input, torch.where(step > 0, torch.round(x / step), 0).to(x.dtype))
        call.set(roles.weight, weight.to(x.dtype))
        if roles.bias is not None and bias is not None:
            call.set(roles.bias, torch.zeros_like(bias))
        sums = call.run()
        shape = (-1, *[1] * (weight.dim() - 2))
        scale = (step * self.rule.scale / self.qmax).to(sums.dtype)
        if scale.numel() > 1:  # The groups of a transposed convolution share their scales.
            scale = scale.repeat(sums.shape[1 - weight.dim()] // len(scale))
        y = sums * scale.reshape(shape)
        if bias is None:
            return y
        return y + (bias.reshape(shape) if site.kind.startswith("conv") else bias * call.kwargs.get("beta", 1))


def check_function(owner: str, name: str, function: Any) -> None:
    if function is not None and not callable(function):
        raise QuantizationError(f"{owner}: {name} must be a function, a module or a module's class, not {function!r}")


def _instance(function: Callable[..., Any]) -> Any:
    """Return one tensor's own copy of a user's function: a module is copied, and a class or a factory is called."""
    if isinstance(function, nn.Module):
        return copy.deepcopy(function)
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError):
        return function
    return function()
