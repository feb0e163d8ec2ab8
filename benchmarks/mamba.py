"""The Mamba-2 kernels at Nemotron-3-Nano's sizes: their time, beside a copy's of their inputs and outputs alone.

    python benchmarks/mamba.py [--rows 16384] [--document 8192] [--tune] [--launches] [NAME ...]

Every result is compared with the definition's, and so is that of every launch that `--tune` tries. `--launches` times
each launch within a kernel. The name `peer` stands for mamba_ssm's scan, which is timed if it can be imported.
"""

import argparse
import importlib.util
import itertools
from types import SimpleNamespace

import torch
from triton.runtime.errors import OutOfResources
from triton.testing import do_bench

from archspan.kernels import conv_triton, gated_norm_triton, scan_triton
from archspan.kernels.conv import causal_conv, causal_conv_backward
from archspan.kernels.gated_norm import gated_norm, gated_norm_backward
from archspan.kernels.scan import ScanShape, scan, scan_backward

HEADS, TAPS, SHAPE = 64, 4, ScanShape(head_dim=64, groups=8, state_size=128)
INNER, SHARED = HEADS * SHAPE.head_dim, SHAPE.groups * SHAPE.state_size
MIXED = INNER + 2 * SHARED


def options(**choices):
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


# For each kernel, its module, and the launch parameters to try for each of that module's dicts.
TRIALS = {
    "conv": (conv_triton, {"FORWARD": options(SPAN=(16, 32, 64), STAGES=(3, 5))}),
    "conv-back": (conv_triton, {"BACKWARD": options(SPAN=(64, 128), COLUMNS=(128, 256), UNROLL=(1, 2))}),
    "norm": (gated_norm_triton, {"FORWARD": options(per_thread=(16, 64))}),
    "norm-back": (
        gated_norm_triton,
        {"BACKWARD": options(per_thread=(8, 32)), "LOOP": options(warps=(1056, 2112), stages=(3, 4))},
    ),
    "scan": (
        scan_triton,
        {"CARRY": options(PART=(32, 64), STAGES=(3, 6), num_warps=(4, 8)), "MIX": options(STAGES=(4, 5))},
    ),
    "scan-back": (
        scan_triton,
        {"MIX_BACK": options(STAGES=(4,)), "SCORES_BACK": options(STAGES=(2, 4)), "KEYS_BACK": options(STAGES=(2,))},
    ),
}


def inputs(rows, document):
    def normal(*shape):
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    gate, x, dt = normal(rows, INNER + MIXED + HEADS).split([INNER, MIXED, HEADS], 1)
    positions, xbc = torch.arange(rows, device="cuda") % document, torch.nn.functional.silu(normal(rows, MIXED))
    dt_bias = torch.empty(HEADS, device="cuda").uniform_(-7, -2)  # steps of 0.001 to 0.1, as at initialisation
    a_log = torch.arange(1, HEADS + 1, device="cuda").log()
    return SimpleNamespace(
        grad=normal(rows, INNER),
        grad_xbc=normal(rows, MIXED),
        conv=(x, normal(MIXED, TAPS), normal(MIXED), positions),
        scan=(xbc, dt, dt_bias, a_log, normal(HEADS).float(), positions, SHAPE),
        norm=(normal(rows, INNER), gate, normal(INNER), SHAPE.groups, 1e-5),
    )


def cases(given):
    """Yields a name, the bytes of a row's inputs and outputs, the call and the definition's call."""

    def both(kernel, *arguments):
        return lambda: kernel(*arguments), lambda: kernel.__wrapped__(*arguments)

    yield "conv", 4 * MIXED, *both(causal_conv, *given.conv)
    yield "conv-back", 6 * MIXED, *both(causal_conv_backward, given.grad_xbc, *given.conv)
    yield "norm", 6 * INNER, *both(gated_norm, *given.norm, False)
    yield "norm-back", 10 * INNER, *both(gated_norm_backward, given.grad, *given.norm)
    yield "scan", 2 * (MIXED + HEADS + INNER), *both(scan, *given.scan, None)
    kept = scan(*given.scan, None)[2]
    yield (
        "scan-back",
        2 * (2 * MIXED + 2 * HEADS + INNER),
        lambda: scan_backward(given.grad, *given.scan, kept),
        lambda: scan_backward.__wrapped__(given.grad, *given.scan, ()),
    )


def microseconds(call):
    return 1e3 * do_bench(call, warmup=3, rep=20, return_mode="median")


def errors(actual, expected):
    """The relative distance of each tensor in a result. Columns of x, B and C count apart."""

    def tensors(result):
        for x in result if isinstance(result, tuple) else (result,):
            if isinstance(x, torch.Tensor):
                yield from x.float().split([INNER, SHARED, SHARED], -1) if x.shape[-1] == MIXED else (x.float(),)

    pairs = zip(tensors(actual), tensors(expected), strict=True)
    return " ".join(f"{(a - b).norm() / b.norm():.0e}" for a, b in pairs)


def tune(name, call, expected):
    module, trials = TRIALS[name]
    for title, candidates in trials.items():
        launch = getattr(module, title)
        own = dict(launch)
        for candidate in candidates:
            launch.update(candidate)
            try:
                print(f"    {microseconds(call):6.0f} us  {title} {candidate}  errors {errors(call(), expected)}")
            except OutOfResources:
                print(f"    no room for {title} {candidate}")
        launch.update(own)


def show_launches(call, times=5):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(times):
            call()
        torch.cuda.synchronize()
    for event in profile.key_averages():
        if event.device_time_total:
            print(f"    {event.device_time_total / times:6.0f} us  {event.key[:60]}")


def time_peer(given):
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    xbc, dt, dt_bias, a_log, skip, positions, _ = given.scan
    counts = HEADS, SHAPE.groups, SHAPE.groups
    parts = [part.unflatten(1, (n, -1)) for part, n in zip(xbc.split([INNER, SHARED, SHARED], 1), counts, strict=True)]
    leaves = [x.detach().requires_grad_() for x in (*parts, dt, dt_bias, a_log, skip)]
    x, b, c, dt, dt_bias, a_log, skip = leaves
    rate, documents = -a_log.exp(), (positions == 0).cumsum(0).sub(1).int()[None]

    def forward():
        y = mamba_chunk_scan_combined(
            x[None], dt[None], rate, b[None], c[None], 128, skip, dt_bias=dt_bias, seq_idx=documents, dt_softplus=True
        )
        return y.view_as(given.grad)

    def backward():
        return torch.autograd.grad(y, leaves, given.grad, retain_graph=True)

    y = forward()
    print(f"peer      {microseconds(forward):6.0f} us  errors {errors(y, scan.__wrapped__(*given.scan, None)[0])}")
    grads, expected = backward(), scan_backward.__wrapped__(given.grad, *given.scan, ())
    joined = torch.cat([grad.flatten(1) for grad in grads[:3]], 1), *grads[3:]
    print(f"peer-back {microseconds(backward):6.0f} us  errors {errors(joined, expected)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--rows", type=int, default=16384)
    parser.add_argument("--document", type=int, default=8192, help="rows of a document")
    parser.add_argument("--tune", action="store_true")
    parser.add_argument("--launches", action="store_true")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    given, names = inputs(arguments.rows, arguments.document), arguments.names or [*TRIALS, "peer"]
    per_byte = microseconds(given.grad_xbc.clone) / (4 * MIXED)
    for name, moved, call, definition in cases(given):
        if name in names:
            expected, took = definition(), microseconds(call)
            print(f"{name:9} {took:6.0f} us  floor {moved * per_byte:4.0f} us  errors {errors(call(), expected)}")
            if arguments.launches:
                show_launches(call)
            if arguments.tune:
                tune(name, call, expected)
    if "peer" in names and importlib.util.find_spec("mamba_ssm"):
        time_peer(given)


if __name__ == "__main__":
    main()
