"""Calls of the Mamba-2 kernels, on shapes that no tile divides."""

import os

import torch

from archspan.kernels import conv, gated_norm, scan
from archspan.kernels.dispatch import twin
from archspan.kernels.scan import ScanShape


def normal(*shape, dtype=torch.float32, device="cpu", seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape) + seed)).to(device, dtype)


def columns(matrix):
    """The same values, as some columns of a wider matrix."""
    return torch.nn.functional.pad(matrix, (8, 16), value=torch.nan)[:, 8:-16]


def packed(lengths, device="cpu", first=0):
    """The positions of documents of these lengths. The first began `first` rows earlier."""
    positions = torch.cat([torch.arange(length) for length in lengths])
    positions[: lengths[0]] += first
    return positions.to(device)


def scan_arguments(lengths, heads, shape, dtype=torch.float32, device="cpu", first=0):
    """Up to the shape. Heads range from one that remembers hundreds of rows to one that forgets within a row."""
    rows, like = sum(lengths), {"dtype": dtype, "device": device}
    xbc = normal(rows, heads * shape.head_dim + 2 * shape.groups * shape.state_size, **like)
    dt_bias, a_log = torch.linspace(-6, -1, heads, **like), torch.linspace(0, 4, heads, **like)
    dt, skip = columns(normal(rows, heads, **like)), normal(heads, **like)
    return xbc, dt, dt_bias, a_log, skip, packed(lengths, device, first), shape


def mamba_calls(dtype, in_fp8, device):
    """Yields a name, a kernel and its arguments."""
    like = {"dtype": dtype, "device": device}
    compiling = device == "cpu" and os.environ["TRITON_INTERPRET"] == "0"

    convolutions = [((63, 1, 2, 3), 24, 4, True), ((1, 4), 300, 3, False)]
    for lengths, width, taps, biased in convolutions[: 1 if compiling else 0 if in_fp8 else None]:
        x, bias = columns(normal(sum(lengths), width, **like)), normal(width, **like) if biased else None
        arguments = x, normal(width, taps, **like), bias, packed(lengths, device, first=2)
        yield f"conv {width}", conv.causal_conv, arguments
        yield f"conv back {width}", conv.causal_conv_backward, (normal(*x.shape, **like, seed=1), *arguments)

    for rows, width, groups in [(5, 72, 3), (1, 1024, 1)][: 1 if compiling else None]:
        grad, y, gate = (normal(rows, width, **like, seed=seed) for seed in range(3))
        arguments = y, columns(gate), normal(width, **like), groups, 1e-5
        yield f"gated norm {width}", gated_norm.gated_norm, (*arguments, in_fp8)
        yield f"gated norm back {width}", gated_norm.gated_norm_backward, (grad, *arguments)

    if compiling:  # the scan's twin keeps other tensors than its definition, so test_mamba.py compares the two
        arguments = scan_arguments([200], 16, ScanShape(64, 2, 128), **like)
        yield "scan", scan.scan, (*arguments, None)
        y, _, kept = twin(scan.scan.__wrapped__)(*arguments, None)
        yield "scan back", scan.scan_backward, (y, *arguments, kept)
