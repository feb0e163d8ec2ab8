"""Where a step's milliseconds go on the GPU.

    python benchmarks/budget.py [CONFIG] [key=value ...]

Runs `archspan train` for seven steps, and profiles the sixth and the update before it, once the clock has settled.
"""

import re
import sys
import tempfile
from collections import Counter
from itertools import pairwise

import torch

import archspan
from archspan.config.load import parse_overrides
from archspan.engine.optimizer import Optimizer

PARTS = {
    "attention": r"sdpa|flash|fmha|cudnn|_attention",
    "matmuls": r"nvjet|gemm|cutlass|cublas|_matmul|_grouped",
    "loss": r"_log_normalizer|_logit_gradient",
    "optimizer and norm": r"_adamw|_sum_of_squares",
    "casts and transposes": r"_transpose_|_cast_|_share_shifts|_weight_scale",
    "norms, RoPE and activations": r"^_(norm|rope|activation|gated)_",
    "permutations": r"^_(spread|collect)",
    "Mamba": r"^_(conv|steps|carry|mix|scores|keys)",
    "additions": r"CUDAFunctor_add",
    "other": r"",
}


def main():
    profile, step = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]), Optimizer.step

    watts = []

    def profiled(optimizer, lr, norm, update):
        {5: profile.start, 6: profile.stop}.get(update, int)()
        step(optimizer, lr, norm, update)
        watts.append(torch.cuda.power_draw() / 1000)

    Optimizer.step = profiled
    with tempfile.TemporaryDirectory() as out:
        fixed = {"out": out, "ranks": 1, "train.steps": 7, "checkpoint.save": False}
        archspan.train(sys.argv[1], parse_overrides(sys.argv[2:]) | fixed)
    kernels = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    times, calls, parts = Counter(), Counter(event.name for event in kernels), Counter()
    for event in kernels:
        times[event.name] += event.device_time / 1000
    for name, milliseconds in times.items():
        parts[next(part for part, pattern in PARTS.items() if re.search(pattern, name))] += milliseconds
    span = (max(event.time_range.end for event in kernels) - min(event.time_range.start for event in kernels)) / 1000
    for name, milliseconds in times.most_common(28):
        print(f"{milliseconds:8.1f} ms {calls[name]:5} x {name[:130]}")
    kernels.sort(key=lambda event: event.time_range.start)
    gaps = Counter()
    for before, after in pairwise(kernels):
        gaps[after.name] += max(0, after.time_range.start - before.time_range.end) / 1000
    for name, milliseconds in gaps.most_common(6):
        print(f"{milliseconds:8.1f} ms idle before {name[:130]}")
    for part, milliseconds in [*parts.most_common(), ("idle", span - parts.total()), ("step", span)]:
        print(f"{milliseconds:8.1f} ms  {part}")
    print(f"{watts[-1]:8.0f} W drawn")


if __name__ == "__main__":
    main()
