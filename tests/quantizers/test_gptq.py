import pytest
import torch

from qatkit.formats.types import NUMBER_TYPES
from qatkit.quantizers.gptq import Damping, FixedGrid, factorize, gptq

UNDAMPED = Damping(0, 0)


def hessians(count, size):
    rows = torch.randn(count, 4 * size, size) + torch.randn(count, 4 * size, 1)
    return rows.mT @ rows


def one_at_a_time(weight, hessian, step, lowest, highest):
    """GPTQ as its paper has it, with the inverse Hessian, in float64."""
    order = hessian.diagonal().argsort(descending=True)
    factor = torch.linalg.cholesky(hessian.double()[order][:, order].inverse(), upper=True)
    weight, codes = weight.double()[:, order], torch.empty_like(weight)
    for i, column in enumerate(order):
        codes[:, column] = (weight[:, i] / step[:, column]).round().clamp(lowest[:, column], highest[:, column])
        weight -= torch.outer((weight[:, i] - codes[:, column] * step[:, column]) / factor[i, i], factor[i])
    return codes


@pytest.mark.parametrize(("groups", "width"), [(1, 1), (3, 9), (2, 300)])
def test_a_fixed_grid_gets_the_codes_of_the_textbook_loop(groups, width):
    weight, hessian = torch.randn(groups, 6, width), hessians(groups, width)
    step = (0.2 + torch.rand_like(weight)) * torch.randn_like(weight).sign()
    grid = FixedGrid(step, -torch.randint_like(weight, 6), torch.randint_like(weight, 6))
    expected = torch.cat(list(map(one_at_a_time, weight, hessian, *grid)))
    flat = FixedGrid(*(part.flatten(0, 1) for part in grid))
    codes, _ = gptq(weight.flatten(0, 1), NUMBER_TYPES["int"], flat, factorize(hessian, UNDAMPED))
    assert (codes == expected).all(1).float().mean() > 0.8  # A near tie may flip, and the rest of its row with it.


def test_the_factorization_solves_and_prices_with_the_hessian():
    hessian, x = hessians(2, 20), torch.randn(2, 20, 3)
    factor = factorize(hessian.clone(), UNDAMPED)
    torch.testing.assert_close(hessian @ factor.solve(factor.whiten(x)), x, atol=1e-4, rtol=0)
    torch.testing.assert_close(factor.cost(x.mT) * factor.unit[:, 0], (hessian @ x * x).sum(1), atol=0, rtol=1e-4)


def test_a_singular_hessian_is_damped_until_it_has_a_factor():
    row = torch.randn(1, 1, 64)
    assert factorize(row.mT @ row, UNDAMPED).spread.isfinite().all()
