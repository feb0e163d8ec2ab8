"""`archspan generate`: completes prompts one at a time, with a KV cache, in one process."""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from archspan.checkpoint.model import StoredModel, open_model
from archspan.config.launcher import launched_rank
from archspan.config.schema import GenerateSettings, Settings
from archspan.data.prompts import read_prompts
from archspan.engine.decoding import Decoding
from archspan.engine.engine import DTYPES
from archspan.errors import InputError
from archspan.jobs.inputs import tokenizer_of
from archspan.jobs.rendezvous import choose_device
from archspan.parallel.world import World


def generate(settings: Settings) -> list[str]:
    if (rank := launched_rank()) and rank.number:
        return []
    if settings.generate.prompt is None and settings.data.path is None:
        raise InputError("There is nothing to complete. Set generate.prompt, or name a file of prompts in data.path.")
    prompts = read_prompts(settings.data) if settings.generate.prompt is None else [settings.generate.prompt]
    model = open_model(settings.model, settings.seed)
    tokenizer = tokenizer_of(model)
    encoded = [_encode(prompt, tokenizer, settings.generate, model.decoder.sizes.vocabulary) for prompt in prompts]
    out = _writable(settings.out) if settings.out else None

    world = World(choose_device(0))
    dtype = DTYPES[settings.train.precision or ("bf16" if world.device.type == "cuda" else "fp32")]
    decoding = Decoding(model.decoder, model.weights(world.hosts), dtype, world)
    random, ends = torch.Generator(world.device).manual_seed(settings.seed), _end_tokens(model, tokenizer)
    rows, count, start = [], 0, time.perf_counter()
    for prompt, tokens in zip(prompts, encoded, strict=True):
        new = list(
            _until(ends, decoding.tokens(tokens, settings.generate.max_tokens, settings.generate.temperature, random))
        )
        count += len(new)
        stopped = new[-1] in ends
        # Decoded with the prompt, since some tokenizers drop the space before a text's first word.
        before = "" if settings.generate.chat else tokenizer.decode(tokens)
        whole = tokenizer.decode(([] if settings.generate.chat else tokens) + new[: len(new) - stopped])
        text = whole[len(before) :]
        print(text if settings.generate.chat else prompt + text, flush=True)
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": text}]
        rows.append(
            {"prompt": prompt, "text": text, "finish_reason": "stop" if stopped else "length", "messages": messages}
        )

    if out:
        lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        (out / "generations.jsonl").write_text(lines, encoding="utf-8")
        summary = {"prompts": len(rows), "tokens": count, "tokens_per_s": count / (time.perf_counter() - start)}
        (out / "generate.json").write_text(json.dumps(summary, indent=2) + "\n")
    return [str(row["text"]) for row in rows]


def _encode(prompt: str, tokenizer: PreTrainedTokenizerBase, settings: GenerateSettings, vocabulary: int) -> list[int]:
    if settings.chat:
        if not tokenizer.chat_template:
            raise InputError("generate.chat = true, but the model's tokenizer has no chat template. Unset it.")
        turn = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    tokens = tokenizer.encode(prompt, add_special_tokens=not settings.chat)
    if not tokens:
        raise InputError("generate.prompt is empty. Give the model something to complete.")
    if max(tokens) >= vocabulary:
        raise InputError(f"model.tokenizer gives token {max(tokens)}, but the model has {vocabulary}. Use its own.")
    return tokens


def _end_tokens(model: StoredModel, tokenizer: PreTrainedTokenizerBase) -> set[int]:
    path = model.folder and model.folder / "generation_config.json"
    stated: Any = (json.loads(path.read_bytes()) if path and path.is_file() else model.fields).get("eos_token_id")
    return {*(stated if isinstance(stated, list) else [stated]), tokenizer.eos_token_id} - {None}


def _until(ends: set[int], tokens: Iterator[int]) -> Iterator[int]:
    for token in tokens:
        yield token
        if token in ends:
            return


def _writable(name: str) -> Path:
    out = Path(name).expanduser()
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"out: cannot write to {out} ({error.strerror}). Choose another folder.") from None
    return out
