"""How much longer a step takes when a save has just begun, on whichever device `archspan train` takes.

    python benchmarks/save_stall.py CONFIG [key=value ...]

`checkpoint.every` must leave each save time to reach the disk, or the next one waits for it. The first save also makes
its buffers, so it is shown apart.
"""

import json
import sys
import tempfile
from pathlib import Path
from statistics import median

import archspan
from archspan.config.load import parse_overrides

SAVES = 4


def main(config, *words):
    settings = {"ranks": 1, "data.path": "mock", "data.validation": None, "checkpoint.every": 10, "checkpoint.keep": 1}
    settings |= parse_overrides(words)
    every = settings["checkpoint.every"]
    with tempfile.TemporaryDirectory() as out:
        archspan.train(config, settings | {"train.steps": SAVES * every + 1, "out": out})
        seconds = [json.loads(line)["step_time"] for line in Path(out, "metrics.jsonl").read_text().splitlines()]
        size = sum(path.stat().st_size for path in Path(out).glob("checkpoints/*/*"))
    usual = median(seconds[1:every])
    first, *later = (f"{own - usual:.2f} s" for own in seconds[every::every])
    print(f"A step takes {usual:.2f} s. Saving {size / 2**30:.1f} GiB adds {first}, and then {', '.join(later)}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
