"""GPTQ to NVFP4 on one GPU, beside llmcompressor: 4 layers of Qwen3-8B, with random weights and tokens.

    python benchmarks/quantize_speed.py FOLDER [--samples 128] [--python .venv-peers/bin/python]

FOLDER gets the model. Our time includes reading its weights, while the peer's starts with them on the GPU. Writing the
final folder counts for neither.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from speed import HERE, environment, random_target

LAYERS, LENGTH = 4, 2048


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--samples", type=int, default=128)
    parser.add_argument("--python", default=sys.executable, help="one that has llmcompressor")
    given = parser.parse_args()
    model = random_target(given.folder, LAYERS)
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs, tokens = (Path(folder, name) for name in ("ours", "theirs", "tokens.npy"))
        words = f"ranks=1 data.path=mock data.seq_len={LENGTH} quantize.samples={given.samples}".split()
        subprocess.run(
            [sys.executable, "-m", "archspan", "quantize", f"model.path={model}", f"out={ours}", *words], check=True
        )
        seconds = json.loads((ours / "export.json").read_text())["quantize"]["seconds"]
        print(environment(), f"\nours: {seconds:.1f} s", flush=True)
        np.save(tokens, np.random.default_rng(0).integers(150_000, size=(given.samples, LENGTH)))
        peer = [given.python, HERE / "quantize_peer.py", "llmcompressor", "nvfp4", model, tokens, theirs]
        subprocess.run([*peer, "--device", "cuda"], check=True)
        peers = json.loads((theirs / "result.json").read_text())["seconds"]
    print(f"peer: {peers:.1f} s; {peers / seconds:.2f}x, target 2x")


if __name__ == "__main__":
    main()
