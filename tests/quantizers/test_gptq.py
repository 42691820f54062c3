import sys

import pytest
import torch

from qatkit.formats.types import NUMBER_TYPES
from qatkit.kernels.cpu import rounding
from qatkit.quantizers.gptq import Damping, FixedGrid, factorize, gptq
from qatkit.quantizers.scale_search import concatenated, round_blocks

UNDAMPED = Damping(0, 0)
DRIVER = sys.modules[gptq.__module__]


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


@pytest.mark.parametrize("size", [1, 7, 70])
def test_a_factorization_in_strips_gives_the_hessian_back(size, monkeypatch):
    monkeypatch.setattr(DRIVER, "_STRIP", 1)
    hessian = hessians(2, size)
    order, spread, costs, unit = factorize(hessian.clone(), UNDAMPED)
    in_order = hessian.take_along_dim(order[:, :, None], 1).take_along_dim(order[:, None], 2)
    torch.testing.assert_close(spread * costs[:, None] @ spread.mT, in_order / unit)
    assert spread.is_contiguous() and torch.equal(spread.tril(), torch.eye(size).expand_as(spread))


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(DRIVER, "_TILE_HEIGHT", 2)
    monkeypatch.setattr(DRIVER, "_TILE_WIDTH", 16)


@pytest.mark.parametrize("groups", [1, 2])
def test_waves_of_tiles_give_the_codes_of_a_loop_over_single_weights(groups, small_tiles):
    weight, grid = torch.randn(20, 37), FixedGrid(*torch.tensor([0.5, -4, 3]))
    inputs, outputs = factorize(hessians(groups, 37), UNDAMPED), factorize(hessians(4, 5), UNDAMPED)
    expected = torch.empty_like(weight)
    for item in range(4):
        group, errors = item * groups // 4, torch.zeros(5, 37)
        for i, row in enumerate(5 * item + outputs.order[item]):
            for j, column in enumerate(inputs.order[group]):
                target = weight[row, column] + outputs.spread[item, :, i] @ errors @ inputs.spread[group, :, j]
                expected[row, column] = (target / 0.5).round().clamp(-4, 3)
                errors[i, j] = weight[row, column] - 0.5 * expected[row, column]
    same = gptq(weight, NUMBER_TYPES["int"], grid, inputs, outputs)[0] == expected
    assert same.view(4, -1).all(1).sum() >= 3  # A near tie may flip, and the rest of its item with it.


@pytest.mark.parametrize("size", [1, 6, 32, 288])
def test_feedback_serves_blocks_of_any_size_and_changes_no_argument(size):
    number = NUMBER_TYPES["q4_0"]
    number = number._replace(blocks=number.blocks._replace(size=size), limits=lambda *_: (-2, 1))
    weight = torch.randn(8, 576)
    inputs, outputs = factorize(hessians(1, 576), UNDAMPED, size), factorize(hessians(2, 4), UNDAMPED)
    before = [tensor.clone() for tensor in (weight, *inputs, *outputs)]
    plain, fed, _ = (round_blocks(weight, number, *sides).values() for sides in ([], [inputs], [inputs, outputs]))
    assert inputs.cost((fed - weight)[None]).sum() < inputs.cost((plain - weight)[None]).sum()
    assert all(map(torch.equal, before, (weight, *inputs, *outputs)))


@pytest.mark.parametrize("chunk", [1, 1 << 20])
@pytest.mark.parametrize("type", ["q4_k", "whole rows"])
def test_stacked_matrices_are_rounded_as_each_would_be_alone(type, chunk, monkeypatch):
    number = NUMBER_TYPES.get(type, NUMBER_TYPES["q4_0"])
    number = number._replace(blocks=number.blocks._replace(whole_rows=type == "whole rows"))
    weight, inputs, outputs = torch.randn(2, 6, 256), hessians(2, 256), hessians(4, 3)
    inputs, outputs = factorize(inputs, UNDAMPED, 32), factorize(outputs, UNDAMPED)
    monkeypatch.setattr(sys.modules[round_blocks.__module__], "_CHUNK", chunk)
    each = [[factor._make(part.chunk(2)[index] for part in factor) for factor in (inputs, outputs)] for index in (0, 1)]
    alone = concatenated([round_blocks(matrix, number, *sides) for matrix, sides in zip(weight, each, strict=True)])
    assert torch.equal(round_blocks(weight.flatten(0, 1), number, inputs, outputs).values(), alone.values())


@pytest.mark.parametrize("sides", [0, 1, 2])
@pytest.mark.parametrize("type", ["q4_k", "int"])
def test_tiles_that_are_copied_as_from_another_device_give_the_same(type, sides, small_tiles, monkeypatch):
    weight, number = torch.randn(6, 256), NUMBER_TYPES[type]
    factors = [factorize(hessians(1, 256), UNDAMPED, 32), factorize(hessians(2, 3), UNDAMPED)][:sides] + [None] * 2
    grid = FixedGrid(0.2 + torch.rand_like(weight), *torch.tensor([-4, 3]))

    def rounded():
        rest = (*factors[:2], weight.abs() < 0.2)
        return gptq(weight, number, grid, *rest)[0] if type == "int" else round_blocks(weight, number, *rest).values()

    def by_copies(work, wave):
        for place in wave.places():
            rounding._round_copy(work.tile(*place))

    expected = rounded()
    monkeypatch.setattr(DRIVER, "rounding_loop", lambda x: by_copies)
    assert torch.equal(rounded(), expected)
