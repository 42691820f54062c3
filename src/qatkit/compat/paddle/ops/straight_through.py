"""The backward of the observer and of the fake-quantizing ops, as an op of its own."""

from torch import Tensor

from qatkit.compat.checks import check_tensor


def straight_through_estimator_grad(out_grad: Tensor) -> Tensor:
    """Return the input's gradient: a copy of the output's, saturated elements included."""
    check_tensor("straight_through_estimator_grad", "out_grad", out_grad)
    return out_grad.clone()
