"""Real text that every machine has: the sources of the installed Python packages, tokenized.

    python benchmarks/corpus.py FOLDER [--tokens N] [--tokenizer NAME]

Writes FOLDER/train and FOLDER/validation as .bin/.idx pairs. Whole packages are held out.
"""

import argparse
import json
import random
import sysconfig
from pathlib import Path

import archspan

HELD_OUT = {"rich", "jinja2", "yaml", "typer", "filelock", "fsspec"}
LARGEST_FILE = 200_000  # bytes; larger ones are tables


def build(folder, tokens, tokenizer):
    root = Path(sysconfig.get_path("purelib"))
    files = sorted(path for path in root.rglob("*.py") if 0 < path.stat().st_size <= LARGEST_FILE)
    random.Random(0).shuffle(files)
    folder.mkdir(parents=True, exist_ok=True)
    for name, held_out in (("train", False), ("validation", True)):
        text, room = folder / f"{name}.jsonl", 5 * tokens
        with text.open("w") as out:
            for path in files:
                if room > 0 and (path.relative_to(root).parts[0] in HELD_OUT) == held_out:
                    room -= out.write(json.dumps({"text": path.read_text(errors="replace")}) + "\n")
        settings = {"data.path": text, "data.max_tokens": tokens, "model.tokenizer": tokenizer, "out": folder / name}
        archspan.tokenize(None, settings)
        text.unlink()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokens", type=int, default=4_000_000)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    build(**vars(parser.parse_args()))
