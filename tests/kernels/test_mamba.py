"""The Mamba-2 kernels: definitions against a plain recurrence and transformers, and twins against definitions."""

import pytest
import torch
from torch.nn.functional import softplus
from transformers.models.nemotron_h import modeling_nemotron_h as reference

from archspan.kernels.conv import causal_conv, causal_conv_backward
from archspan.kernels.dispatch import twin
from archspan.kernels.gated_norm import gated_norm, gated_norm_backward
from archspan.kernels.scan import ScanShape, scan, scan_backward
from tests.kernels.mamba_cases import columns, mamba_calls, normal, packed, scan_arguments
from tests.small import GPU, distance

DEVICE = "cuda" if GPU else "cpu"
SHAPE = ScanShape(head_dim=6, groups=2, state_size=5, dt_min=0.002, dt_max=0.4)
LENGTHS = [64, 1, 2, 140, 9]  # documents start on a chunk's first row and inside one, and one covers a whole chunk

# With inputs in 16 bits the twin rounds three times on the way to a result: an operand of each of two products in a
# row, and the result. Each rounding is off by up to half the type's epsilon.
HALF = torch.bfloat16 if GPU else torch.float16  # the interpreter has no bf16 product
TOLERANCES = {torch.float32: 1e-5, HALF: 1.5 * torch.finfo(HALF).eps}


def assert_close(actual, expected, tolerance=1e-5):
    distances = [distance(*pair) for pair in zip(actual, expected, strict=True)]
    assert all(each <= tolerance for each in distances), distances


def leaves(*tensors):
    return [x.double().requires_grad_() for x in tensors]


def parts(xbc, heads, shape):
    """x [T, N, P], B and C [T, G, S]."""
    x, b, c = xbc.split([heads * shape.head_dim, *[shape.groups * shape.state_size] * 2], 1)
    return x.unflatten(1, (heads, -1)), b.unflatten(1, (shape.groups, -1)), c.unflatten(1, (shape.groups, -1))


def row_by_row(xbc, dt, dt_bias, a_log, skip, positions, shape, state):
    heads, outputs = dt.shape[1], []
    group = torch.arange(heads) // (heads // shape.groups)
    steps = softplus(dt + dt_bias).clamp(shape.dt_min, shape.dt_max)
    for x, b, c, step, position in zip(*parts(xbc, heads, shape), steps, positions, strict=True):
        remembered = torch.exp(-a_log.exp() * step)[:, None, None] * state if position else 0
        state = remembered + torch.einsum("n,np,ns->nps", step, x, b[group])
        outputs.append(torch.einsum("nps,ns->np", state, c[group]) + skip[:, None] * x)
    return torch.stack(outputs).flatten(1), state


def test_the_scan_and_its_gradients_are_those_of_the_recurrence():
    arguments, state = scan_arguments(LENGTHS, 4, SHAPE, first=3), normal(4, 6, 5)
    y, last, kept = scan(*arguments, state)
    inputs, grad = leaves(*arguments[:5]), normal(*y.shape)
    expected = row_by_row(*inputs, *arguments[5:], state.double())
    assert_close((y, last), expected)
    assert_close(scan_backward(grad, *arguments, kept), torch.autograd.grad(expected[0], inputs, grad.double()))


def test_each_packed_document_is_scanned_as_transformers_scans_it_alone():
    xbc, dt, dt_bias, a_log, skip, *_ = arguments = scan_arguments(LENGTHS, 4, SHAPE)
    y, last, _ = scan(*arguments, normal(4, 6, 5))  # a state that the first row's position discards
    for actual, rows, steps in zip(y.split(LENGTHS), xbc.split(LENGTHS), dt.split(LENGTHS), strict=True):
        x, b, c = (part[None] for part in parts(rows, 4, SHAPE))
        expected, state = reference.mamba2_chunk_scan(
            x, steps[None], -a_log.exp(), b, c, 16, skip, dt_bias,
            dt_softplus=True, dt_limit=(SHAPE.dt_min, SHAPE.dt_max), return_final_states=True,
        )  # fmt: skip
        assert distance(actual, expected[0].flatten(1)) < 1e-5
    assert distance(last, state[0]) < 1e-5


def test_a_scan_that_hands_on_its_state_equals_one_pass():
    xbc, dt, *weights, positions, _ = arguments = scan_arguments([80, 20], 4, SHAPE)
    state, outputs = None, []
    for rows in torch.arange(100).split([70, 1, 9, 1, 19]):
        y, state, _ = scan(xbc[rows], dt[rows], *weights, positions[rows], SHAPE, state)
        outputs.append(y)
    assert_close((torch.cat(outputs), state), scan(*arguments, None)[:2])


@pytest.mark.parametrize("lengths", [[7, 1, 2, 12], [2]])
def test_each_packed_document_is_convolved_as_transformers_convolves_it_alone(lengths):
    x, weight, bias = normal(sum(lengths), 10), normal(10, 4), normal(10)
    grad, positions, inputs = normal(*x.shape, seed=1), packed(lengths), leaves(x, weight, bias)
    alone = [reference.causal_conv1d_fn(rows.t()[None], *inputs[1:], "silu") for rows in inputs[0].split(lengths)]
    expected = torch.cat(alone, 2)[0].t()
    assert distance(causal_conv(x, weight, bias, positions), expected) < 1e-5
    grads = causal_conv_backward(grad, x, weight, bias, positions)
    assert_close(grads, torch.autograd.grad(expected, inputs, grad.double()))


def test_the_gated_norm_and_its_gradients_are_transformers():
    grad, y, gate = (normal(9, 24, seed=seed) for seed in range(3))
    norm, inputs = reference.NemotronHRMSNormGated(24, group_size=8, eps=0.01), leaves(y, gate)
    weight = norm.weight.data = normal(24)
    expected = norm(*inputs)
    assert distance(gated_norm(y, gate, weight, 3, 0.01, False), expected) < 1e-5
    grads = gated_norm_backward(grad, y, gate, weight, 3, 0.01)
    assert_close(grads, torch.autograd.grad(expected, [*inputs, norm.weight], grad.double()))


def test_twins_read_columns_of_a_wider_matrix():
    """The test of all twins copies their arguments, which closes the gaps between rows."""
    pytest.importorskip("triton")
    for _, kernel, arguments in mamba_calls(torch.float32, False, DEVICE):
        actual, expected = (function(*arguments) for function in (twin(kernel.__wrapped__), kernel.__wrapped__))
        assert_close(*(result[:2] if isinstance(result, tuple) else [result] for result in (actual, expected)))


@pytest.mark.parametrize(
    ("dtype", "lengths", "heads", "shape", "first"),
    [
        pytest.param(torch.float32, [32, 1, 2, 70, 9], 4, SHAPE, 3, id="fp32"),
        pytest.param(torch.float32, [1], 3, ScanShape(20, 1, 70), 5, id="one row"),
        pytest.param(HALF, [128, 1, 2, 270, 9], 4, ScanShape(64, 2, 128), 0, id="half"),
        pytest.param(HALF, [140, 7], 3, ScanShape(24, 1, 12, 0.002, 0.4), 3, id="half and odd"),
        pytest.param(HALF, [40, 7], 2, ScanShape(80, 2, 128), 0, id="large state"),
    ],
)
def test_the_scans_twin_agrees_with_its_definition(dtype, lengths, heads, shape, first):
    pytest.importorskip("triton")
    arguments = scan_arguments(lengths, heads, shape, dtype, DEVICE, first)
    state = normal(heads, shape.head_dim, shape.state_size, device=DEVICE) if first else None
    grad = columns(normal(sum(lengths), heads * shape.head_dim, dtype=dtype, device=DEVICE))

    def outcome(forward, backward):
        y, last, kept = forward(*arguments, state)
        grad_xbc, *grads = backward(grad, *arguments, kept)
        return y, last, *parts(grad_xbc, heads, shape), *grads

    definitions = scan.__wrapped__, scan_backward.__wrapped__
    actual, expected = outcome(*map(twin, definitions)), outcome(*definitions)
    assert [x.dtype for x in actual] == [x.dtype for x in expected]
    assert_close(actual, expected, TOLERANCES[dtype])


def test_steps_of_very_different_sizes_leave_the_twins_gradients_accurate():
    pytest.importorskip("triton")
    xbc, dt, *rest = scan_arguments([70], 4, SHAPE._replace(dt_min=0.0, dt_max=torch.inf), device=DEVICE)
    arguments, grad = (xbc, dt * 8, *rest), normal(70, 24, device=DEVICE)
    kept = twin(scan.__wrapped__)(*arguments, None)[2]
    actual = twin(scan_backward.__wrapped__)(grad, *arguments, kept)
    assert_close(actual, scan_backward.__wrapped__(grad, *arguments, ()))
