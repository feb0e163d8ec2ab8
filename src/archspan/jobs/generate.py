"""`archspan generate`: completes prompts one at a time, with a KV cache, in one process."""

import json
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from archspan.checkpoint.model import StoredModel, open_finished_model
from archspan.config.launcher import launched_rank
from archspan.config.schema import GenerateSettings, Settings
from archspan.data.images import Imaging
from archspan.data.prompts import read_prompts
from archspan.data.sample import IGNORED, Sample
from archspan.data.tokenizer import load_chat_template
from archspan.engine.decoding import Decoding
from archspan.engine.engine import DTYPES
from archspan.errors import InputError
from archspan.jobs.inputs import as_quantized, imaging_of, precision_of, tokenizer_of
from archspan.jobs.rendezvous import choose_device
from archspan.jobs.run_folder import writing_to
from archspan.jobs.sidecars import as_json
from archspan.parallel.world import World


def generate(settings: Settings) -> list[str]:
    if (rank := launched_rank()) and rank.number:
        return []
    if settings.generate.prompt is None and settings.data.path is None:
        raise InputError("There is nothing to complete. Set generate.prompt, or name a file of prompts in data.path.")
    prompts = read_prompts(settings.data) if settings.generate.prompt is None else [settings.generate.prompt]
    model = open_finished_model(settings.model, settings.seed)
    as_quantized(model, settings)
    vocabulary, tokenizer = model.decoder.sizes.vocabulary, tokenizer_of(model)
    if settings.data.chat_template:
        tokenizer.chat_template = load_chat_template(settings.data.chat_template)
    encoded = [_encode(prompt, tokenizer, imaging_of(model), settings.generate, vocabulary) for prompt in prompts]
    if settings.out:
        with writing_to(settings.out_folder):
            (settings.out_folder / "generations.jsonl").touch()

    world, options = World(choose_device(0)), settings.generate
    decoding = Decoding(model.decoder, model.weights(world.hosts), DTYPES[precision_of(settings)], world)
    random, ends = torch.Generator(world.device).manual_seed(settings.seed), _end_tokens(model, tokenizer)
    rows, count, start = [], 0, time.perf_counter()
    for prompt, sample in zip(prompts, encoded, strict=True):
        new = list(_until(ends, decoding.tokens(sample, options.max_tokens, options.temperature, random)))
        count += len(new)
        stopped = new[-1] in ends
        # Decoded with the prompt, since some tokenizers drop the space before a text's first word.
        before = [] if options.chat else sample.tokens.tolist()
        text = tokenizer.decode(before + new[: len(new) - stopped])[len(tokenizer.decode(before)) :]
        print(text if options.chat else prompt + text, flush=True)
        rows.append(_row(prompt, text, stopped))

    if settings.out:
        summary = {"prompts": len(rows), "tokens": count, "tokens_per_s": count / (time.perf_counter() - start)}
        lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        (settings.out_folder / "generations.jsonl").write_text(lines, encoding="utf-8")
        (settings.out_folder / "generate.json").write_bytes(as_json(summary))
    return [row["text"] for row in rows]


def _row(prompt: str, text: str, stopped: bool) -> dict[str, Any]:
    messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": text}]
    return {"prompt": prompt, "text": text, "finish_reason": "stop" if stopped else "length", "messages": messages}


def _encode(
    prompt: str,
    tokenizer: PreTrainedTokenizerBase,
    imaging: Imaging | None,
    settings: GenerateSettings,
    vocabulary: int,
) -> Sample:
    if imaging is not None:
        sample = imaging.prompt(tokenizer, prompt, settings.images, settings.chat)
    elif settings.images:
        raise InputError("generate.images is set, but the model has no image encoder. Unset it.")
    else:
        sample = _text_prompt(prompt, tokenizer, settings.chat)
    if not len(sample.tokens):
        raise InputError("generate.prompt is empty. Give the model something to complete.")
    if (largest := sample.tokens.max()) >= vocabulary:
        raise InputError(f"model.tokenizer gives token {largest}, but the model has {vocabulary}. Use its own.")
    return sample


def _text_prompt(prompt: str, tokenizer: PreTrainedTokenizerBase, chat: bool) -> Sample:
    if chat:
        if not tokenizer.chat_template:
            raise InputError("generate.chat = true, but the model's tokenizer has no chat template. Unset it.")
        turn = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    tokens = np.array(tokenizer.encode(prompt, add_special_tokens=not chat), np.int64)
    return Sample(tokens, np.full_like(tokens, IGNORED), (len(tokens),))


def _end_tokens(model: StoredModel, tokenizer: PreTrainedTokenizerBase) -> set[int]:
    path = model.folder and model.folder / "generation_config.json"
    stated: Any = (
        json.loads(path.read_bytes()) if path and path.is_file() else model.fields.get("text_config", model.fields)
    ).get("eos_token_id")
    return {*(stated if isinstance(stated, list) else [stated]), tokenizer.eos_token_id} - {None}


def _until(ends: set[int], tokens: Iterator[int]) -> Iterator[int]:
    for token in tokens:
        yield token
        if token in ends:
            return
