"""Prompts to answers with a model on this rank: tokens in, a batch that fits, and text out."""

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np
from transformers import PreTrainedTokenizerBase

from archspan.checkpoint.model import StoredModel
from archspan.config.schema import Settings
from archspan.data.images import Imaging
from archspan.data.prompts import Prompt
from archspan.data.sample import IGNORED, Sample
from archspan.data.tokenizer import load_chat_template
from archspan.engine.decoding import Completion, Decoding, Rules
from archspan.engine.engine import DTYPES
from archspan.engine.memory import default_slots
from archspan.engine.resident import Resident
from archspan.errors import InputError
from archspan.jobs.generations import Answer
from archspan.jobs.opening import imaging_of, open_to_run, precision_of, tokenizer_of
from archspan.jobs.teacher import open_draft, teacher_weights
from archspan.models.eagle3 import Draft
from archspan.parallel.world import World

log = logging.getLogger(__name__)


class Completing:
    def __init__(self, prompts: Sequence[Prompt], settings: Settings) -> None:
        """Checks all that it is given, and reads no weights."""
        self.model, options = open_to_run(settings), settings.generate
        self.draft = open_draft(options.draft, self.model) if options.draft else None
        self._settings, self._tokenizer, imaging = settings, tokenizer_of(self.model), imaging_of(self.model)
        if settings.data.chat_template:
            self._tokenizer.chat_template = load_chat_template(settings.data.chat_template)
        has_template, words = bool(self._tokenizer.chat_template), self.model.decoder.sizes.vocabulary
        self.chats = [own.is_turn and has_template if options.chat is None else options.chat for own in prompts]
        self._samples = [
            _encode(prompt, self._tokenizer, imaging, chat, words)
            for prompt, chat in zip(prompts, self.chats, strict=True)
        ]
        positions = self.model.decoder.config.max_position_embeddings
        if beyond := sum(len(sample.tokens) + options.max_tokens > positions for sample in self._samples):
            log.warning(
                "%d prompt(s) may pass the model's %d positions, beyond which it was not trained.", beyond, positions
            )
        ends = sorted(_end_tokens(self.model, self._tokenizer))
        self._rules = Rules(options.max_tokens, options.temperature, ends, settings.seed)

    def load(self, world: World) -> None:
        weights, drafts = self.model.weights(world.hosts), teacher_weights(self.draft, "generate.draft", world.hosts)
        draft = (cast(Draft, self.draft.decoder), drafts) if self.draft and drafts else None
        self._resident = Resident(
            self.model.decoder, weights, DTYPES[precision_of(self._settings)], world.device, draft
        )

    def decoding(self, indices: Sequence[int], drafted: bool) -> Decoding:
        """For those prompts."""
        options, longest = self._settings.generate, max(len(self._samples[index].tokens) for index in indices)
        rules, model = self._rules._replace(drafted=options.draft_tokens * drafted), self._resident
        slots = options.batch or default_slots(
            self.model.decoder, longest + options.max_tokens, rules.drafted, model.dtype, model.device
        )
        decoding = Decoding(model, min(slots, len(indices)), longest, rules)
        decoding.rehearse(self._samples[indices[0]])
        return decoding

    def answers(
        self, decoding: Decoding, indices: Iterable[int], unfinished: bool
    ) -> Iterator[tuple[int, Answer, bool]]:
        """Each with its prompt's index, and whether it has ended."""
        for own in decoding.completions(((index, self._samples[index]) for index in indices), unfinished):
            yield own.index, self._answer(own), own.ended

    def _answer(self, completion: Completion) -> Answer:
        new, stopped = completion.tokens, completion.tokens[-1] in self._rules.ends
        # Decoded with the prompt, since some tokenizers drop the space before a text's first word.
        before = [] if self.chats[completion.index] else self._samples[completion.index].tokens.tolist()
        text = self._tokenizer.decode(before + new[: len(new) - stopped])[len(self._tokenizer.decode(before)) :]
        return Answer(text, stopped, len(new), completion.passes)


def _encode(
    prompt: Prompt,
    tokenizer: PreTrainedTokenizerBase,
    imaging: Imaging | None,
    chat: bool,
    vocabulary: int,
) -> Sample:
    if imaging is not None:
        sample = imaging.prompt(tokenizer, prompt, chat)
    elif prompt.images:
        raise InputError(
            f"A prompt has the image {prompt.images[0]}, but the model has no image encoder. Take it out of "
            "generate.images or data.path."
        )
    else:
        sample = _text_prompt(prompt, tokenizer, chat)
    if not len(sample.tokens):
        raise InputError("generate.prompt is empty. Give the model something to complete.")
    if (largest := sample.tokens.max()) >= vocabulary:
        raise InputError(f"model.tokenizer gives token {largest}, but the model has {vocabulary}. Use its own.")
    return sample


def _text_prompt(prompt: Prompt, tokenizer: PreTrainedTokenizerBase, chat: bool) -> Sample:
    text = prompt.text
    if chat:
        if not tokenizer.chat_template:
            raise InputError("generate.chat = true, but the model's tokenizer has no chat template. Unset it.")
        text = tokenizer.apply_chat_template(prompt.messages, prompt.tools, add_generation_prompt=True, tokenize=False)
    tokens = np.array(tokenizer.encode(text, add_special_tokens=not chat), np.int64)
    return Sample(tokens, np.full_like(tokens, IGNORED), (len(tokens),))


def _end_tokens(model: StoredModel, tokenizer: PreTrainedTokenizerBase) -> set[int]:
    path = model.folder and model.folder / "generation_config.json"
    stated: Any = (
        json.loads(path.read_bytes()) if path and path.is_file() else model.fields.get("text_config", model.fields)
    ).get("eos_token_id")
    return {*(stated if isinstance(stated, list) else [stated]), tokenizer.eos_token_id} - {None}
