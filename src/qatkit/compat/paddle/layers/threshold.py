"""The quantizer that Paddle's passes place: an abs-max rule gives its grid, after the user's own function if any."""

import dataclasses
from typing import Any, Self

import torch
from torch import Tensor, nn

from qatkit import kernels
from qatkit.compat.paddle.layers.absmax import AbsMaxQuantizer
from qatkit.compat.paddle.ops.arithmetic import broadcast_threshold, threshold_grid, top_code
from qatkit.formats.format import Format, Role
from qatkit.formats.groups import Groups
from qatkit.kernels import Grid
from qatkit.quantizers.quantizer import KeepsPrecision, Quantizer
from qatkit.support.errors import QuantizationError
from qatkit.support.pickling import State, Versioned

# How a graph prints each kind of quantizer. Passes also tell the kinds apart by these.
LEGACY = "fake_dequantize(fake_quantize({}))"
FUSED = "fake_quantize_dequantize({})"
QDQ = "dequantize_linear(quantize_linear({}))"
OBSERVER = "observe({})"

_RANGES = {"moving_average_abs_max": "moving_abs_max", "range_abs_max": "window_abs_max"}


class StoredInEval(AbsMaxQuantizer):
    """Thresholds per channel that follow the tensor in training only."""

    def threshold(self, x: Tensor) -> Tensor:
        return super().threshold(x) if self.training else self.scale.clone()


class Dequantizer(Versioned, KeepsPrecision):
    """Takes the place of a weight's abs-max rule once the weight is frozen.

    Attributes:
        weight_path: the weight that the codes have replaced, so that they arrive as the input. Otherwise None, and
            they are in ``codes``.
    """

    kind = "dequantizer"
    scale: Tensor

    def __init__(self, threshold: Tensor, bits: int, axis: int | None, codes: Any, weight_path: str | None) -> None:
        super().__init__()
        self.bits, self.axis, self.weight_path = bits, axis, weight_path
        self.register_buffer("scale", threshold)
        self.codes = None if weight_path else nn.Parameter(codes, requires_grad=False)

    def forward(self, weight: Tensor) -> Tensor:
        codes, top = weight if self.codes is None else self.codes, top_code(self.bits)
        codes = codes if codes.is_floating_point() else codes.float()
        grid = threshold_grid(broadcast_threshold(self.scale, codes, self.axis), top, round_type=0)
        return kernels.fake_quantize(codes, grid._replace(gain=None, inside="code"))

    def state(self) -> State:
        arguments = self.scale, self.bits, self.axis, self.codes, self.weight_path
        return {"arguments": arguments, "forward": vars(self).get("forward")}

    def restore(self, state: State) -> None:
        Dequantizer.__init__(self, *state["arguments"])
        if state["forward"] is not None:
            vars(self)["forward"] = state["forward"]


class ThresholdQuantizer(Quantizer):
    """A quantizer whose range moves on each training call, before that call is quantized.

    Attributes:
        rule: an abs-max quantizer or observer; the user's own function in its place; or a ``Dequantizer``.
        preprocess: the user's function to run first, if any.
        spelling: how the graph prints it.
        is_test: True keeps the threshold still; False moves it on each call; None follows the module's mode.
    """

    kind = "threshold quantizer"
    takes_folds = False  # Paddle's passes freeze a weight by itself.

    def __init__(
        self, name: str, role: Role, rule: AbsMaxQuantizer, spelling: str, is_test: bool | None = None
    ) -> None:
        granularity: Any = "tensor" if rule.axis is None else "channel"
        super().__init__(name=name, format=Format(granularity=granularity, symmetric=True, range="abs_max"), role=role)
        self.rule: Any = rule
        self.preprocess: Any = None
        self.spelling, self.is_test = spelling, is_test
        self.follow_rule()

    def follow_rule(self) -> None:
        """Take over the rule's settings, after a pass has changed them."""
        if isinstance(rule := self.rule, AbsMaxQuantizer):
            self.format = dataclasses.replace(self.format, bits=rule.bits, range=_RANGES.get(rule.rule, "abs_max"))
            self.qmin, self.qmax = -top_code(rule.bits) - 1 + rule.round_type, top_code(rule.bits)
            self.groups = Groups(rule.axis)
            names = ("rule", "bits", "round_type", "channels", "rate", "observe_only")
            self.settings = {name: getattr(rule, name) for name in names} | {"axis": rule.axis or 0}
            self.settings["window"] = len(getattr(rule, "ring", "1"))
            self.dynamic = type(rule) is AbsMaxQuantizer and rule.dynamic

    @property
    def has_threshold(self) -> bool:
        return isinstance(self.rule, AbsMaxQuantizer | Dequantizer)

    @property
    def threshold(self) -> Tensor:
        """The value that the greatest code stands for, which Paddle calls the scale."""
        if not self.has_threshold:
            raise QuantizationError(f"{self.name} runs your own function, which has no threshold that qatkit knows")
        return self.rule.scale.detach().clone()

    @property
    def observes(self) -> bool:
        return isinstance(self.rule, AbsMaxQuantizer) and self.rule.observe_only

    @property
    def rounds(self) -> bool:
        return self.enabled and self.has_threshold and not self.observes

    @property
    def calibrates(self) -> bool:
        return self.role == "activation" and isinstance(self.rule, AbsMaxQuantizer) and not self.rule.dynamic

    @property
    def transform(self) -> Any:
        is_plain = self.preprocess is None and isinstance(self.rule, AbsMaxQuantizer) and not self.observes
        return None if is_plain else self._transform

    def _transform(self, x: Tensor, quantizing: bool) -> Tensor:
        x = x if self.preprocess is None else self.preprocess(x)
        # An observer, and a function of the user's, do all their work here.
        works = quantizing and self.enabled and not self.rounds and not (self.observes and self.frozen)
        return self.rule(x) if works or isinstance(self.rule, Dequantizer) else x

    def forward(self, x: Tensor) -> Tensor:
        x = self._transform(x, quantizing=True)
        return self.quantize(x, self.next_grid(x, self.training)) if self.rounds else x

    def grid(self, x: Tensor, extremes: tuple[Tensor, Tensor] | None = None) -> Grid:
        return self._grid(self.rule.scale if isinstance(self.rule, Dequantizer) else self.rule.threshold(x), x)

    def next_grid(self, x: Tensor, training: bool) -> Grid:
        still = self.frozen or isinstance(self.rule, Dequantizer)
        return self.grid(x) if still else self._grid(self.rule.update(x), x)

    def _grid(self, threshold: Tensor, x: Tensor) -> Grid:
        threshold = broadcast_threshold(threshold, x, self.groups.axis)
        threshold = threshold if self.groups.axis is None else threshold.flatten()
        return threshold_grid(threshold, self.qmax, round_type=int(self.qmin == -self.qmax))

    def _current(self) -> tuple[Tensor, Tensor | None]:
        step = threshold_grid(self.threshold, self.qmax, round_type=0).step
        assert step is not None
        return step.reshape(()) if self.groups.axis is None else step, None

    @torch.no_grad()
    def set_range(self, low: Tensor, high: Tensor, *, updates: int = 1) -> None:
        peak = torch.maximum(-low, high)
        self.rule.scale.copy_(peak)
        if self.rule.rule == "range_abs_max":
            self.rule.ring.zero_()[0] = peak
            self.rule.counter.zero_()
        else:
            self.rule.accum.copy_(peak * self.rule.state)

    def train(self, mode: bool = True) -> Self:
        return super().train(mode if self.is_test is None else not self.is_test)

    def around(self, text: str) -> str:
        return self.spelling.format(text if self.preprocess is None else f"preprocess({text})")

    def spec(self) -> dict[str, Any]:
        """``"code"`` says that it holds a function of the user's or a frozen weight, which no plan can rebuild."""
        return {
            "threshold": self.settings,
            "role": self.role,
            "spelling": self.spelling,
            "is_test": self.is_test,
            "stored_in_eval": isinstance(self.rule, StoredInEval),
            "code": self.preprocess is not None or not isinstance(self.rule, AbsMaxQuantizer),
        }

    @staticmethod
    def from_spec(name: str, spec: dict[str, Any]) -> Quantizer:
        return ThresholdQuantizer(name, *_arguments(spec))

    def fits(self, spec: dict[str, Any]) -> bool:
        return "format" not in spec

    def state(self) -> State:
        own = None if isinstance(self.rule, AbsMaxQuantizer) else self.rule
        return super().state() | {"rule": own, "preprocess": self.preprocess, "on_codes": self.multiplies_codes}

    def restore(self, state: State) -> None:
        ThresholdQuantizer.__init__(self, state["name"], *_arguments(state["spec"]))
        if state["rule"] is not None:
            self.replace_rule(state["rule"])
        self.preprocess, self.multiplies_codes = state["preprocess"], state["on_codes"]
        self._take(state)

    def replace_rule(self, rule: Any) -> None:
        del self.rule  # A module's child can't be overwritten by a plain function.
        self.rule, self.dynamic = rule, False
        self.follow_rule()


def _arguments(spec: dict[str, Any]) -> tuple[Any, ...]:
    rule = (StoredInEval if spec["stored_in_eval"] else AbsMaxQuantizer)(**spec["threshold"])
    return spec["role"], rule, spec["spelling"], spec["is_test"]
