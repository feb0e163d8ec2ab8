"""Completes prompts in a fixed number of slots, each taking the next prompt when its own has ended.

A step reads and writes only tensors on the device, so on a GPU it is one CUDA graph. Its random numbers are drawn
beforehand, for each prompt and position, so no batch, rank or draft changes the text.

Shape letters: B slots, L positions that a slot has room for, k drafted tokens.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from archspan.data.sample import Sample
from archspan.engine.resident import Resident
from archspan.nn.cached import Cache, CachedContext, FillingContext
from archspan.parallel.buffer import round_up
from archspan.parallel.uploads import sent

STEPS_AT_ONCE = {"cuda": 8, "cpu": 1}  # between two looks at the slots, if there are as many of those
FILL_ROWS = 16384


class Rules(NamedTuple):
    max_tokens: int
    temperature: float
    ends: Sequence[int]
    seed: int
    drafted: int = 0  # tokens in a step


class Completion(NamedTuple):
    index: int  # type: ignore[assignment]
    tokens: list[int]  # so far
    passes: int  # of the model
    ended: bool


class Decoding:
    def __init__(self, model: Resident, slots: int, longest: int, rules: Rules) -> None:
        """`longest` is that of the prompts."""
        device, room = model.device, round_up(longest + rules.max_tokens + 2 * rules.drafted + 1, 16)
        self._model, self._rules, self._device = model, rules, device
        self._cache, self._ends = Cache(slots, room), torch.tensor([*rules.ends, -1], device=device)
        self._tokens = torch.zeros(slots, room, dtype=torch.int64, device=device)
        self._chances = torch.zeros(slots, room, device=device)
        # A slot's last token has not been through the model. It is idle once its length has reached its limit.
        self._lengths, self._limits, self._passes = torch.ones(3, slots, dtype=torch.int64, device=device)
        self._drafts = torch.zeros(slots, model.width, dtype=model.dtype, device=device)  # its last hidden state
        self._seen = torch.zeros_like(self._drafts)  # the encoder's row, where the last token is a part of an image
        self._in_image = torch.zeros(slots, dtype=torch.bool, device=device)
        with torch.no_grad():
            self._advance = _captured(self._step) if device.type == "cuda" else self._step

    @torch.no_grad()
    def completions(self, prompts: Iterable[tuple[int, Sample]], unfinished: bool = False) -> Iterator[Completion]:
        """As they end, or with `unfinished` also on the way."""
        waiting, running = iter(prompts), dict[int, tuple[int, int]]()
        while True:
            free = [slot for slot in range(self._cache.slots) if slot not in running]
            new = dict(zip(free, islice(waiting, len(free)), strict=False))
            running |= {slot: (index, len(sample.tokens)) for slot, (index, sample) in new.items()}
            if not running:
                return
            for together in _within(new, FILL_ROWS):
                self._fill(together)
            for _ in range(min(STEPS_AT_ONCE[self._device.type], self._cache.slots)):
                self._advance()
            lengths, limits, passes = torch.stack([self._lengths, self._limits, self._passes]).tolist()
            tokens = self._tokens.cpu().numpy()
            for slot, (index, start) in list(running.items()):
                if (ended := lengths[slot] >= limits[slot]) or unfinished:
                    yield Completion(index, tokens[slot, start : lengths[slot]].tolist(), passes[slot], ended)
                if ended:
                    del running[slot]

    @torch.no_grad()
    def rehearse(self, prompt: Sample) -> None:
        """Compiles what reading a prompt takes, so that it is not timed."""
        if self._device.type == "cuda":
            self._fill({0: (0, prompt)})
            self._limits.copy_(self._lengths)
            torch.cuda.synchronize()

    def _fill(self, prompts: dict[int, tuple[int, Sample]]) -> None:
        model, rules = self._model, self._rules
        fed = {slot: model.image_rows(sample) for slot, (_, sample) in prompts.items()}
        slots = sent(np.array([*prompts]), self._device)
        lengths, shape = np.array([len(own.tokens) for _, own in prompts.values()]), (len(prompts), self._cache.room)
        given, chances = np.zeros(shape, np.int64), np.zeros(shape, np.float32)
        for row, ((index, sample), length) in enumerate(zip(prompts.values(), lengths, strict=True)):
            given[row, :length] = sample.tokens
            drawn = np.random.default_rng([rules.seed, index]).random(rules.max_tokens, np.float32)
            chances[row, length : length + rules.max_tokens] = drawn
        self._tokens[slots], self._chances[slots] = sent(given, self._device), sent(chances, self._device)
        self._lengths[slots], self._limits[slots] = sent(np.stack([lengths, lengths + rules.max_tokens]), self._device)
        self._passes.index_fill_(0, slots, 0)
        self._drafts.index_fill_(0, slots, 0)
        for slot, own in fed.items():
            if own:
                self._seen[slot], self._in_image[slot] = own[0][-1], own[1][-1]

        tokens = {slot: sample.tokens for slot, (_, sample) in prompts.items() if len(sample.tokens) > 1}
        if not tokens:
            return
        context = FillingContext(self._cache, [own[:-1] for own in tokens.values()], [*tokens], self._device)
        images = [own for slot in tokens if (own := fed[slot])]
        rows = model.run(context, *(torch.cat([part[:-1] for part in own]) for own in zip(*images, strict=True)))
        if rules.drafted:
            context = FillingContext(self._cache, [own[1:] for own in tokens.values()], [*tokens], self._device)
            last = np.cumsum([len(own) - 1 for own in tokens.values()]) - 1
            self._drafts[[*tokens]] = model.draft.step(model.draft.joined(rows, context), context)[last]

    def _step(self) -> None:
        model, k, starts = self._model, self._rules.drafted, self._lengths - 1
        offered = torch.cat([self._tokens.gather(1, starts[:, None]), *self._drafted(starts)], 1)
        context = CachedContext(self._cache, offered, starts)
        images = pad(self._seen[:, None], (0, 0, 0, k)).flatten(0, 1), pad(self._in_image[:, None], (0, k)).flatten()
        rows = model.run(context, *images)
        places = self._lengths[:, None] + torch.arange(k + 1, device=self._device)
        chosen = self._chosen(model.head.logits(rows["hidden"], context), self._chances.gather(1, places))

        # The model's own choices are kept for as long as the draft foresaw them, and up to an end token.
        ends = (chosen[:, :, None] == self._ends).any(2)
        last = ((chosen[:, :-1] == offered[:, 1:]) & ~ends[:, :-1]).long().cumprod(1).sum(1)
        count = (last + 1).minimum(self._limits - self._lengths)
        context.keep(last)
        self._tokens.scatter_(1, places, chosen)
        self._lengths += count
        self._limits.copy_(self._lengths.where(ends.gather(1, last[:, None])[:, 0], self._limits))
        self._passes += count > 0
        self._in_image.zero_()
        if k:
            context = CachedContext(self._cache, chosen, starts)
            hidden = model.draft.step(model.draft.joined(rows, context), context).unflatten(0, chosen.shape)
            self._drafts.copy_(hidden.take_along_dim(last[:, None, None], 1)[:, 0])

    def _drafted(self, starts: Tensor) -> Iterator[Tensor]:
        """Each [B, 1]."""
        hidden, context = self._drafts, CachedContext(self._cache, starts[:, None], starts)
        for index in range(self._rules.drafted):
            yield (token := self._model.draft_head.likeliest(hidden, context)[:, None])
            if index + 1 < self._rules.drafted:
                context = CachedContext(self._cache, token, starts + index)
                hidden = self._model.draft.step(hidden, context)

    def _chosen(self, logits: Tensor, chances: Tensor) -> Tensor:
        if not self._rules.temperature:
            return logits.argmax(1).view_as(chances)
        below = (logits.float() / max(self._rules.temperature, 1e-6)).softmax(1).cumsum(1)
        chosen = torch.searchsorted(below, chances.view(-1, 1) * below[:, -1:], right=True)
        return chosen.clamp_(max=logits.shape[1] - 1).view_as(chances)


def _within(prompts: dict[int, tuple[int, Sample]], rows: int) -> Iterator[dict[int, tuple[int, Sample]]]:
    passes = (np.cumsum([len(sample.tokens) for _, sample in prompts.values()], dtype=np.int64) - 1) // rows
    return (
        {slot: prompts[slot] for slot, own in zip(prompts, passes, strict=True) if own == n} for n in np.unique(passes)
    )


def _captured(step: Callable[[], None]) -> Callable[[], None]:
    """With all slots idle. The first run compiles the kernels and makes the cache."""
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step()
    return graph.replay
