"""Calls of every kernel, on shapes that no tile divides."""

import os

import torch

from archspan.kernels import (
    activation,
    adamw,
    attention,
    cached,
    fp8,
    grouped,
    loss,
    matmul,
    muon,
    norm,
    permute,
    rope,
    rounding,
    unrolled,
)
from archspan.kernels.noise import Noise
from tests.kernels.mamba_cases import mamba_calls


def calls(dtype, in_fp8, device):
    """Yields a name, a kernel and its arguments."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape, dtype=dtype, spread=False):
        values = torch.randn(*shape, generator=generator)
        if spread:  # rows of very different sizes
            values *= torch.exp2(torch.randint(-6, 6, (shape[0], 1), generator=generator))
        return values.to(device, dtype)

    yield from mamba_calls(dtype, in_fp8, device)

    for rows, width in ((37, 72), (5, 5000)):
        x, other, gain = normal(rows, width, spread=True), normal(rows, width), normal(width)
        yield f"norm {width}", norm.rms_norm, (x, None, gain, 1e-5, in_fp8)
        yield f"add and norm {width}", norm.rms_norm, (x, other, gain, 1e-5, in_fp8)
        yield f"norm back {width}", norm.rms_norm_backward, (other, None, x, gain, 1e-5, False)
        yield f"add and norm back {width}", norm.rms_norm_backward, (other, normal(rows, width), x, gain, 1e-5, in_fp8)
        gate_up = normal(rows, 2 * width)
        routed = normal(rows, dtype=torch.float32)
        for wide, weights in ((gate_up, None), (gate_up, routed), (other, routed)):
            how = weights, wide is gate_up, in_fp8
            yield f"activation {width}", activation.activate, (wide, *how)
            yield f"activation back {width}", activation.activate_backward, (x, wide, *how)
        places = torch.randint(-1, rows, (11, 3), generator=generator).to(device)
        for source in (x, fp8.stored(x.float(), dtype, in_fp8)):
            yield f"spread {width}", permute.spread, (source, places.flatten(), in_fp8)
        for addend in (None, normal(11, width)):
            yield f"collect {width}", permute.collect, (x, places, addend)

        normalizer, weights = torch.logsumexp(other.float(), 1), normal(rows, dtype=torch.float32)
        targets = torch.randint(-1, width - 9, (rows,), generator=generator).to(device)
        yield f"normalizer {width}", loss.log_normalizer, (other * 5, width - 9)
        yield (
            f"logits back {width}",
            loss.logit_gradient,
            (other, width - 9, normalizer, targets, weights, -weights, in_fp8),
        )
        teacher = loss.Teaching(x.clamp(-9, 9), torch.logsumexp(x.clamp(-9, 9).float(), 1), weights / 2)
        yield f"gap {width}", loss.expected_gap, (other, width - 9, *teacher[:2])
        arguments = other, width - 9, normalizer, targets, weights, -weights, in_fp8, teacher
        yield f"taught logits back {width}", loss.logit_gradient, arguments

    if not in_fp8:
        yield from rounding_calls(normal)
        yield from decoding_calls(normal)
        for grad in (None, normal(37, 200)):
            yield "quick GELU", activation.quick_gelu, (3 * normal(37, 200), grad)

    for heads, kv_heads, head_dim, gains in ((9, 3, 24, True), (4, 1, 128, True), (6, 2, 16, False)):
        qkv, angles = normal(7, (heads + 2 * kv_heads) * head_dim), normal(7, head_dim // 2, dtype=torch.float32)
        how = (*((normal(head_dim), normal(head_dim)) if gains else (None, None)), angles.cos(), angles.sin())
        grads = tuple(normal(7, count, head_dim) for count in (heads, kv_heads, kv_heads))
        yield f"rope {heads}", rope.rope, (qkv, *how, heads, 1e-6)
        yield f"rope back {heads}", rope.rope_backward, (qkv, grads, *how, 1e-6, in_fp8)

    yield "squares", adamw.sum_of_squares, (normal(40000),)
    step = adamw.AdamStep(
        clip=torch.tensor(0.5, device=device), keep=0.99, size=0.01, correction=3.0, beta1=0.9, beta2=0.95, eps=1e-8
    )
    noise = Noise(torch.tensor([[2**31 - 3, 17], [-5, 4]], dtype=torch.int32, device=device), -77)
    for shape, copy in (((14, 600), None), ((34, 1), torch.empty(34, 1, dtype=torch.bfloat16, device=device))):
        state = normal(*shape), normal(*shape), normal(*shape), normal(*shape).abs()
        yield f"adamw {shape}", adamw.adamw, (*state, copy, step, noise)
        for clip in (step.clip, step.clip * torch.nan):
            yield (
                f"muon update {shape}",
                muon.muon_update,
                (*state[:2], copy if clip > 0 else None, clip, 0.99, 0.1, noise),
            )
        yield f"muon direction {shape}", muon.muon_direction, (*state[:2], step.clip, 0.9, noise, dtype)
    wide = state[0], normal(*shape, dtype=torch.float32), *state[2:]
    yield "adamw with an fp32 gradient", adamw.adamw, (*wide, None, step, noise)
    skipped = step._replace(clip=step.clip * torch.nan)
    yield "adamw skipped", adamw.adamw, (*state, None, skipped, noise)

    yield from grouped_calls(normal, in_fp8, 80, 144)

    if in_fp8:
        a, b = normal(208, 144, spread=True), normal(208, 48, spread=True)
        yield "cast", fp8.cast_rows, (a,)
        yield "scale", fp8.weight_scale, (a,)
        scale = fp8.scale_for(a.abs().max())
        for upright, transposed in ((True, True), (True, False), (False, True)):
            yield f"weight {upright} {transposed}", fp8.cast_weight, (a, scale, upright, transposed)
        a, b = (fp8.stored(x.float(), dtype, fp8=True) for x in (a, b))
        half = torch.float16 if os.environ["TRITON_INTERPRET"] == "1" else dtype  # the interpreter has no bf16 product
        yield "thin", matmul.thin_matmul, (a.bits, normal(144, 12, dtype=half))
        yield "thin transposed", matmul.thin_matmul, (a.bits.t(), normal(208, 80, dtype=half))
        yield "transposes", fp8.transpose_pair, (a, b)
        yield "transposes in E5M2", fp8.transpose_pair, (fp8.Fp8(a.bits.float().to(fp8.E5M2), a.scale), b)


def rounding_calls(normal):
    x = normal(5, 2080, spread=True)
    x[0, :16] = 0
    for grid, shape, by_block in (
        (rounding.FP4, (1, 1), True),
        (rounding.FP4, (5, 1), True),
        (rounding.FP8, (5, 1), False),
        (rounding.INT4, (5, 65), False),
    ):
        scales = normal(*shape, dtype=torch.float32).abs() / 8 + 0.01
        yield f"rounded {grid}", rounding.rounded, (x, scales, grid, by_block)
    for grid, count in ((rounding.FP4, 16), (rounding.INT4, 5)):
        columns, steps, factor = (
            normal(2, *own, dtype=torch.float32) for own in ((count, 150), (count, 150), (count, count))
        )
        factor = factor.triu(1) / 8 + torch.eye(count, device=factor.device)
        yield f"sweep {grid}", rounding.sweep, (columns, steps.abs() / 4 + 0.25, factor, grid)


def decoding_calls(normal):
    """Short caches; a long one that programs share out, with and without a window; and more rows than a tile."""
    for starts, count, heads, kv_heads, size, room, window in (
        ([0, 70, 129], 1, 9, 3, 24, 144, 144),
        ([1090, 2], 4, 2, 1, 8, 1100, 1100),
        ([1090], 2, 2, 2, 128, 1100, 1030),
        ([40], 9, 8, 1, 16, 64, 5),
    ):
        q, cache = normal(len(starts), count, heads, size), normal(2, len(starts), kv_heads, room, size)
        arguments = q, *cache, torch.tensor(starts, device=q.device), window
        yield f"attention to a cache of {room}", cached.cached_attention, arguments
    for steps, heads, kv_heads, size in ((1, 9, 3, 24), (3, 4, 1, 128)):
        (grad, q, out, grad_q), later = normal(4, 37, heads, size), normal(steps, 2, 37, kv_heads, size)
        normalizers = normal(heads, 128, dtype=torch.float32) + 3
        yield f"later keys {steps}", unrolled.join_later, (q, out, normalizers, later)
        yield f"later keys back {steps}", unrolled.join_later_backward, (grad, q, out, normalizers, later, grad_q)


def grouped_calls(normal, in_fp8, columns, depth):
    """Three experts, of which the second has no rows, and a tile of rows that none has."""
    x, grad, weights = normal(512, depth, spread=True), normal(512, columns), normal(3 * columns, depth)
    segments = grouped.Segments(*(x.new_tensor(own, dtype=torch.int32) for own in ([0, 256, 256, 384], [0, 0, 2, 3])))
    x[384:], grad[384:], transposed, scale, name = 0, 0, weights.t(), None, "grouped"
    thin, low = normal(3, 12, depth), normal(512, 12)
    if in_fp8:
        x, grad, name = fp8.cast_rows.__wrapped__(x), fp8.cast_rows.__wrapped__(grad), "fast sum, grouped"
        scale = fp8.scale_for(weights.abs().max())
        weights, transposed = fp8.cast_weight.__wrapped__(weights, scale, True, True)
    yield name, grouped.grouped_matmul, (x, weights.view(3, -1, depth), scale, segments)
    yield name, grouped.grouped_matmul, (grad, transposed.unflatten(1, (3, -1)).transpose(0, 1), scale, segments)
    yield name, grouped.grouped_outer, (normal(3, columns, depth), grad, x, segments, False)
    yield name, grouped.grouped_outer, (normal(3, depth, columns, dtype=torch.float32), x, grad, segments, True)
    yield name, grouped.grouped_matmul, (x, thin, None, segments)
    yield name, grouped.grouped_outer, (normal(3, depth, 12), x, low, segments, False)


def hopper_calls(device):
    """Likewise for the kernels that only Hopper has, and that the interpreter cannot run."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape, dtype=torch.bfloat16, spread=False):
        return torch.randn(*shape, generator=generator).to(device, dtype)

    for size, heads, kv_heads, lengths, window in (
        (128, 4, 1, [700, 3, 129, 1000, 24], None),
        (128, 4, 1, [1500, 100], 300),
        (128, 4, 1, [16], None),
        (64, 48, 48, [640, 1, 1, 890], None),
    ):
        q, grad = normal(2, sum(lengths), heads, size)
        k, v = normal(sum(lengths), 2 * kv_heads, size).chunk(2, 1)
        seen = attention.Reach(*(torch.from_numpy(x).to(device) for x in attention.reach(lengths, window, kv_heads)))
        yield f"attention {lengths}", attention.attention, (q, k, v, seen)
        out, normalizers = (x.contiguous() for x in attention.attention.__wrapped__(q, k, v, seen))
        for coarse in (False, True):
            arguments = grad, q, k, v, out, normalizers, seen, coarse
            yield f"attention back {lengths} {coarse}", attention.attention_backward, arguments

    for columns, depth in ((80, 144), (1856, 2688)):
        yield from list(grouped_calls(normal, True, columns, depth))[:4]

    for rows, columns, depth in ((208, 144, 48), (4496, 4208, 400)):  # narrow tiles; wide ones, several to a program
        a, b = (fp8.stored(normal(count, depth).float(), torch.bfloat16, fp8=True) for count in (rows, columns))
        scale = b.scale.max()
        operands = a.bits, b.bits, a.scale, scale.expand(1, columns).contiguous()
        yield f"fast sum {rows}", matmul.fast_matmul, (*operands, None)
        for rank in (12, 96):
            low_rank = normal(rows, rank), normal(rank, columns).t()
            yield f"fast sum {rows} of rank {rank}", matmul.fast_matmul, (*operands, low_rank)
        for sink in (1, 1e6):  # as an attention sink's activation
            a, b = (normal(depth, count).float() * torch.exp2(normal(depth, 1)) for count in (rows, columns))
            a[7, 0] = sink
            a, b = (fp8.stored(x, torch.bfloat16, fp8=True) for x in (a, b))
            for pair, dtype, add in (
                ((a, b), torch.bfloat16, True),
                ((b, a), torch.float32, True),
                ((b, a), torch.bfloat16, False),
            ):
                total = normal(pair[0].shape[1], pair[1].shape[1], dtype=dtype)
                yield f"fast sum {rows} into {dtype} {add} {sink}", matmul.outer_matmul, (total, *pair, add)
