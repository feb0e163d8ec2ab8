"""Each Triton kernel's memory traffic at Qwen3-8B's sizes, beside a plain copy's.

    python benchmarks/kernel_speed.py [--tune] [--small] [NAME ...]

`--tune` tries other tiles than the kernels' own. `--small` takes Qwen3-0.6B's sizes.
"""

import argparse
import itertools

import torch
from triton.testing import do_bench

from archspan.kernels import (
    activation_triton,
    adamw_triton,
    fp8_triton,
    loss_triton,
    matmul_triton,
    noise_triton,
    norm_triton,
    rope_triton,
)
from archspan.kernels.adamw import AdamStep
from archspan.kernels.noise import Noise


def options(**choices):
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def cases(rows, hidden, inner, heads):
    """Yields a name, the bytes moved, the call, the tile that it uses and the tiles to try."""

    def normal(*shape):
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    x, y, z, gain = normal(rows, hidden), normal(rows, hidden), normal(rows, hidden), normal(hidden)
    by_row = options(elements=(4096, 8192), per_thread=(16, 32, 64))
    yield "norm", 7 * x.numel(), lambda: norm_triton.rms_norm(x, y, gain, 1e-6, True), norm_triton.FORWARD, by_row
    yield (
        "norm-back",
        9 * x.numel(),
        lambda: norm_triton.rms_norm_backward(x, y, z, gain, 1e-6, True),
        norm_triton.BACKWARD,
        by_row,
    )
    loops = options(programs=(132, 264, 528), stages=(1, 2, 3, 4))
    yield (
        "norm-loop",
        9 * x.numel(),
        lambda: norm_triton.rms_norm_backward(x, y, z, gain, 1e-6, True),
        norm_triton.LOOP,
        loops,
    )
    yield "cast", 3 * x.numel(), lambda: fp8_triton.cast_rows(x), fp8_triton.CAST, by_row

    gate_up, grad = normal(rows, 2 * inner), normal(rows, inner)
    yield "copy", 4 * gate_up.numel(), gate_up.clone, {}, []
    yield (
        "swiglu",
        5 * grad.numel(),
        lambda: activation_triton.activate(gate_up, None, True, True),
        activation_triton.FORWARD,
        by_row,
    )
    yield (
        "swiglu-back",
        8 * grad.numel(),
        lambda: activation_triton.activate_backward(grad, gate_up, None, True, True),
        activation_triton.BACKWARD,
        by_row,
    )

    qkv, cos, norms = normal(rows, (heads + 16) * 128), normal(rows, 64).float(), (normal(128), normal(128))
    grads, by_head = tuple(normal(rows, count, 128) for count in (heads, 8, 8)), options(per_thread=(4, 8, 16, 32))
    qk = rows * (heads + 8) * 128
    yield "rope", 4 * qk, lambda: rope_triton.rope(qkv, *norms, cos, cos, heads, 1e-6), rope_triton.FORWARD, by_head
    yield (
        "rope-back",
        2 * qk + 3 * qkv.numel(),
        lambda: rope_triton.rope_backward(qkv, grads, *norms, cos, cos, 1e-6, True),
        rope_triton.BACKWARD,
        by_head,
    )

    a, b, weight, one = (
        fp8_triton.cast_rows(gate_up),
        fp8_triton.cast_rows(x),
        normal(2 * inner, hidden),
        torch.ones((), device="cuda"),
    )
    squares = options(ROWS=(64, 128, 256), COLUMNS=(64, 128), num_warps=(4, 8))
    yield "transposes", 2 * (a.numel() + b.numel()), lambda: fp8_triton.transpose_pair(a, b), fp8_triton.TILE, squares
    yield (
        "weight",
        4 * weight.numel(),
        lambda: fp8_triton.cast_weight(weight, one, True, True),
        fp8_triton.TILE,
        squares,
    )

    thin, tall = normal(2 * inner, 32), normal(rows, 32)
    slabs = options(ROWS=(64, 128), DEPTH=(64, 128, 256), num_stages=(3,))
    yield "thin", a.numel(), lambda: matmul_triton.thin_matmul(a.bits, thin), matmul_triton.THIN, slabs
    yield "thin-transposed", a.numel(), lambda: matmul_triton.thin_matmul(a.bits.t(), tall), matmul_triton.THIN, slabs
    yield "scale", 2 * weight.numel(), lambda: fp8_triton.weight_scale(weight), {}, []
    yield "squares", 2 * weight.numel(), lambda: adamw_triton.sum_of_squares(weight.view(-1)), {}, []

    state, step = [normal(2 * inner, hidden).abs() for _ in range(4)], AdamStep(one, 0.99, 1e-3, 2.0, 0.9, 0.95, 1e-8)
    noise = Noise(torch.zeros(1, 2, dtype=torch.int32, device="cuda"), 1)
    strips = options(ROWS=(2, 4, 8), COLUMNS=(256, 1024), num_warps=(4, 8))
    yield (
        "adamw",
        14 * weight.numel(),
        lambda: adamw_triton.adamw(*state, None, step, noise),
        noise_triton.TILE,
        strips,
    )

    logits, each, targets = normal(4096, 151936), normal(4096).float(), torch.arange(4096, device="cuda")
    blocks = options(BLOCK=(2048, 4096, 8192), num_warps=(4, 8))
    yield (
        "normalizer",
        2 * logits.numel(),
        lambda: loss_triton.log_normalizer(logits, 151936),
        loss_triton.NORMALIZER,
        blocks,
    )
    yield (
        "logits-back",
        3 * logits.numel(),
        lambda: loss_triton.logit_gradient(logits, 151936, each, targets, each, each, True),
        loss_triton.GRADIENT,
        blocks,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--small", action="store_true")
    arguments = parser.parse_args()
    sizes = (32768, 1024, 3072, 16) if arguments.small else (8192, 4096, 12288, 32)
    for name, moved, call, tile, tiles in cases(*sizes):
        if name in (arguments.names or [name]):
            own, rates = dict(tile), []
            for candidate in [own, *(tiles if arguments.tune else [])]:
                tile.update(candidate)
                rates.append((moved / do_bench(call, warmup=3, rep=12, return_mode="median") / 1e9, candidate))
            tile.update(own)
            best = sorted(rates[1:], key=lambda rate: -rate[0])[:3]
            print(
                f"{name:12} {rates[0][0]:.2f} TB/s", *(f"| {rate:.2f} {list(tried.values())}" for rate, tried in best)
            )


if __name__ == "__main__":
    main()
