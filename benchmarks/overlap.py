"""Whether collectives are issued ahead of the computation that hides them, from a profiler's trace of rank 0.

    torchrun --nproc-per-node N benchmarks/overlap.py TRACE.json [CONFIG] [key=value ...]

For the third step, it says how many of NCCL's kernels were in flight beside a compute kernel, and lists the host's
actions in order, each with the NCCL operations that it issued.
"""

import os
import re
import sys
from collections import defaultdict

import torch

import archspan
from archspan.config.load import parse_overrides
from archspan.engine.runner import Runner


def profile_third_step(words):
    profile, run = torch.profiler.profile(), Runner.run

    def profiled(runner, batch, training, label=""):
        if label != "step 3" or int(os.environ["RANK"]):
            return run(runner, batch, training, label)
        with profile:
            loss = run(runner, batch, training, label)
            torch.cuda.synchronize()
        return loss

    Runner.run = profiled
    archspan.train(words[0], parse_overrides(words[1:]) | {"train.steps": 3, "checkpoint.save": False})
    return profile


def main():
    profile = profile_third_step(sys.argv[2:])
    if int(os.environ["RANK"]):
        return
    profile.export_chrome_trace(sys.argv[1])
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    on_gpu = [e for e in events if e.device_type == torch.autograd.DeviceType.CUDA and not e.is_user_annotation]
    compute = [event.time_range for event in on_gpu if not re.match("nccl|Mem", event.name)]
    beside = defaultdict(list)
    for event in (event for event in on_gpu if event.name.startswith("ncclDevKernel")):
        span = event.time_range
        beside[event.name.split("(")[0]].append(any(o.start < span.end and span.start < o.end for o in compute))
    for name, flags in beside.items():
        print(f"{name}: {sum(flags)} of {len(flags)} ran beside computation")

    print("The host's order, with what each action gave NCCL:")
    on_host = [event for event in events if event.device_type == torch.autograd.DeviceType.CPU]
    for action in (event for event in on_host if "micro-batch" in event.name):
        span = action.time_range
        issued = {e.name for e in on_host if e.name.startswith("nccl:") and span.start <= e.time_range.start < span.end}
        if issued or action.name.startswith(("forward", "backward", "settle")):
            print(f"  {action.name}  {' '.join(sorted(issued))}")


if __name__ == "__main__":
    main()
