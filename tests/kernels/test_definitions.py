"""Properties of the number formats and the random bits."""

import pytest
import torch

from archspan.kernels.adamw import AdamStep, adamw
from archspan.kernels.fp8 import cast_rows, transpose_pair
from archspan.kernels.matmul import scaled_matmul
from archspan.kernels.noise import Noise, step_key
from archspan.kernels.rounding import FP4, rounded, rounded_backward
from archspan.parallel.boxes import Box, noise_keys
from tests.small import distance

CPU = torch.device("cpu")


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def test_a_cast_hardly_depends_on_how_columns_are_split():
    x = normal(64, 512)
    halves = torch.cat([cast_rows(half).widened() for half in x.chunk(2, 1)], 1)
    assert distance(halves, cast_rows(x).widened()) < 1e-6
    assert 0.02 < distance(halves, x) < 0.03  # three bits of mantissa


def test_the_gradient_of_rounding_by_block_is_that_of_errors_which_follow_the_largest_value():
    x, grad, scales = normal(9, 64).requires_grad_(), normal(18, 32).view(9, 64), torch.full((1, 1), 0.01)
    largest = x.view(9, 4, 16).abs().amax(2, keepdim=True)
    shares = ((rounded(x.detach(), scales, FP4, True) - x).view(9, 4, 16) / largest).detach()
    (expected,) = torch.autograd.grad(x + (shares * largest).view(9, 64), x, grad)
    assert distance(rounded_backward(grad, x.detach(), scales, FP4), expected) < 1e-6 < distance(grad, expected)
    assert rounded_backward(grad, torch.zeros(9, 64), scales, FP4).equal(grad)


def test_one_huge_row_leaves_the_others_in_the_weight_gradient():
    grad, x = normal(256, 32), normal(256, 48)
    x[0, 0] = 1e6  # as an attention sink's activation does
    grad, x = cast_rows(grad), cast_rows(x)
    *operands, scale = transpose_pair(grad, x)
    product = scaled_matmul(*operands, scale, torch.ones(()), out=torch.empty(32, 48))
    assert distance(product[:, 1:], (grad.widened().t() @ x.widened())[:, 1:]) < 5e-3


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_a_cast_keeps_a_value_non_finite(bad):
    x = normal(4, 32)
    x[1, 5] = bad
    assert cast_rows(x).widened().isfinite().all(1).tolist() == [True, False, True, True]


def test_updates_far_below_bf16s_spacing_add_up():
    master, mean, square = (torch.full((64, 256), value, dtype=torch.bfloat16) for value in (1.0, 1.0, 1.0))
    step = AdamStep(clip=torch.ones(()), keep=1.0, size=1e-4, correction=1.0, beta1=0.9, beta2=0.95, eps=0.0)
    for update in range(100):
        adamw(
            master,
            torch.ones_like(master),
            mean,
            square,
            None,
            step,
            Noise(torch.zeros(1, 2, dtype=torch.int32), step_key(update)),
        )
    assert master.float().mean().item() == pytest.approx(1 - 100 * 1e-4, abs=2e-4)


def test_random_values_are_normal_and_belong_to_their_place():
    def drawn(box, seed=1, step=0):
        return Noise(noise_keys([box], seed, CPU), step).normal(*box.shape)

    box = Box.all_of("weight", (600, 500))
    values = drawn(box)
    assert values[599, 497:].tolist() == pytest.approx(
        [-0.378052, 0.38585, -0.240795], abs=1e-5
    )  # a LoRA run over random weights draws them again
    moments = [values.pow(power).mean().item() for power in (1, 2, 3, 4)]
    assert moments == pytest.approx([0, 1, 0, 3], abs=0.04)
    assert torch.linalg.matrix_norm(values, 2) < 1.03 * (600**0.5 + 500**0.5)  # no structure across rows or columns

    part = box.row_part(1, 3).column_part(1, 2)
    assert drawn(part).equal(values[200:400, 250:])
    for other in (drawn(box, seed=2), drawn(box, step=step_key(1)), drawn(Box.all_of("other", box.whole))):
        assert (other * values).mean().abs() < 0.01
