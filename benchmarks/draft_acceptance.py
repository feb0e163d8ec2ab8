"""A draft for SmolLM2-135M-Instruct, trained on its own answers, and its acceptance length on MT-Bench.

    python benchmarks/draft_acceptance.py MT_BENCH.jsonl FOLDER [--model PATH] [--prompts 16000] [--precisions bf16]

The model writes the questions too: sampled after the opening of a user's turn, it goes on as a user would. So the only
outside data is MT-Bench's, which is not trained on. Stages that FOLDER already has are kept.
"""

import argparse
import json
from pathlib import Path

from speed import environment
from transformers import AutoTokenizer

import archspan


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def generated(settings, rows, out):
    if not (out / "generations.jsonl").exists():
        out.with_suffix(".jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        archspan.generate(None, settings | {"data.path": out.with_suffix(".jsonl"), "out": out})
    print(out.name, (out / "generate.json").read_text(), flush=True)
    return read(out / "generations.jsonl")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=16000)
    parser.add_argument("--precisions", nargs="*", default=["bf16"])
    given = parser.parse_args()
    folder, model = given.folder, {"model.path": given.model, "ranks": 1}
    folder.mkdir(parents=True, exist_ok=True)

    tokenizer, writing = AutoTokenizer.from_pretrained(given.model), model | {"generate.batch": 1024}
    opening = tokenizer.apply_chat_template([{"role": "user", "content": "\0"}], tokenize=False).partition("\0")[0]
    sampling = writing | {"generate.temperature": 0.9, "generate.max_tokens": 64}
    asked = generated(sampling, [{"text": opening}] * given.prompts, folder / "questions")
    unseen = {row["text"].strip() for row in asked} - {"", *(row["turns"][0] for row in read(given.questions))}
    generated(writing | {"generate.max_tokens": 192}, [{"prompt": own} for own in sorted(unseen)], folder / "answers")

    for precision in given.precisions:
        draft = folder / f"draft-{precision}"
        course = {"train.epochs": 3, "train.global_batch": 4, "optimizer.lr": 3e-3, "draft.unroll": 3}
        course |= {"train.precision": precision, "train.fp8_head": precision == "fp8", "draft.vocab_size": 16000}
        where = {"teacher.path": given.model, "data.path": folder / "answers/generations.jsonl", "out": draft}
        archspan.train("eagle3-online", course | where | {"ranks": 1})
        out = folder / f"bench-{precision}"
        archspan.generate(None, model | {"generate.draft": draft, "data.path": given.questions, "out": out})
        print(precision, environment(), json.loads((out / "generate.json").read_text()), flush=True)


if __name__ == "__main__":
    main()
