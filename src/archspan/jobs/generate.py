"""`archspan generate`: completes prompts with a model on each rank, or by asking a server."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text

from archspan.config.launcher import launched_rank
from archspan.config.schema import Settings
from archspan.data.cache import fingerprint
from archspan.data.marks import image_file
from archspan.data.prompts import Prompt, read_prompts
from archspan.errors import GateMissed, InputError
from archspan.jobs.completing import Completing
from archspan.jobs.generations import Answer, Generations, reserved
from archspan.jobs.launch import launch
from archspan.jobs.opening import precision_of
from archspan.jobs.progress import counting, messages
from archspan.jobs.server import Server
from archspan.jobs.shortages import explaining_the_disk
from archspan.jobs.watch import patiently
from archspan.parallel.world import World

log = logging.getLogger(__name__)

SERVER_BATCH = 32
Summary = dict[str, Any]


class _Timed(NamedTuple):
    tokens: int
    seconds: float


def generate(settings: Settings) -> list[str]:
    options = settings.generate
    if options.prompt is None and settings.data.path is None:
        raise InputError("There is nothing to complete. Set generate.prompt, or name a file of prompts in data.path.")
    if options.server:
        return [] if (rank := launched_rank()) and rank.number else _from_server(settings)
    texts, summary = launch(settings, _prepared, _generate_on_rank, ranks=None if options.prompt is None else 1)
    if options.min_acceptance and (length := summary["acceptance_length"]) < options.min_acceptance:
        missed = f"generate.min_acceptance = {options.min_acceptance} is missed, with {length:.2f}."
        raise GateMissed(f"{missed} Train the draft on more of the model's own answers.", summary)
    return texts


def _prompts(settings: Settings) -> list[Prompt]:
    options = settings.generate
    prompts = read_prompts(settings.data) if options.prompt is None else [Prompt(options.prompt)]
    return [own if own.images else own._replace(images=_absolute(options.images)) for own in prompts]


def _absolute(images: Sequence[str]) -> tuple[str, ...]:
    return tuple(str(Path(image_file(own, "generate.images")).expanduser().absolute()) for own in images)


def _generations(settings: Settings, prompts: Sequence[Prompt], source: object, rank: int = 0) -> Generations:
    options = settings.generate.model_dump(include={"chat", "max_tokens", "temperature", "draft_tokens"})
    key = fingerprint([list(own) for own in prompts], options, source, settings.seed, settings.data.chat_template)
    return Generations(settings.out_folder if settings.out else None, key, rank)


def _source(completing: Completing, settings: Settings) -> object:
    models = [
        own and [own.origin.fingerprint, own.fields, own.tokenizer] for own in (completing.model, completing.draft)
    ]
    return [models, precision_of(settings)]


@contextmanager
def _prepared(settings: Settings, ranks: int, per_node: int) -> Iterator[tuple[list[Prompt], Completing]]:
    completing = Completing(prompts := _prompts(settings), settings)
    completing.model.weights()  # one download, before the ranks need it
    with reserved(settings):
        yield prompts, completing


def _generate_on_rank(
    settings: Settings, world: World, console: Console, prepared: tuple[list[Prompt], Completing] | None
) -> tuple[list[str], Summary]:
    with patiently(world):
        prompts, completing = prepared or (prompts := _prompts(settings), Completing(prompts, settings))
        completing.load(world)
        kept = _generations(settings, prompts, _source(completing, settings), world.rank)
        world.hosts.share(None)
    own = [index for index in range(len(prompts)) if index not in kept.earlier][world.rank :: world.size]
    found, report, streams = dict[int, Answer](), counting("prompts"), len(prompts) == 1

    def complete(indices: list[int], drafted: bool, keep: bool = True) -> _Timed:
        decoding, tokens, shown = completing.decoding(indices, drafted), 0, ""
        start = time.perf_counter()
        for index, answer, ended in completing.answers(decoding, indices, unfinished=streams):
            world.doing, tokens = ("generating", index), tokens + answer.tokens * ended
            if streams and keep:
                text = _as_shown(prompts[index], answer, completing.chats[index])
                text = text if ended else text.rstrip("\N{REPLACEMENT CHARACTER}")  # a character may be half there
                print(text[len(shown) :], end="\n" * ended, flush=True)
                shown = text
            if ended and keep:
                kept.add(index, found.setdefault(index, answer))
                report(len(found), len(own))
        return _Timed(tokens, time.perf_counter() - start)

    # A benchmark's categories are timed one by one, and again without the draft.
    groups, drafts = defaultdict(list), completing.draft is not None
    for index in own:
        groups[prompts[index].category if drafts else None].append(index)
    times = {name: (complete(group, drafts), name and complete(group, False, False)) for name, group in groups.items()}

    with patiently(world):
        everyone = world.hosts.share((found, times))
    found = kept.earlier | {index: answer for part, _ in everyone for index, answer in part.items()}
    answers = [found[index] for index in range(len(prompts))]
    ranks = [[pair[0] for pair in part.values()] for _, part in everyone]
    seconds = max(sum(own.seconds for own in part) for part in ranks)
    summary = _summary(answers, _Timed(sum(own.tokens for part in ranks for own in part), seconds))
    summary |= _acceptance(prompts, answers, [part for _, part in everyone]) if drafts else {}
    if world.rank == 0:
        kept.finish(prompts, answers, summary)
        _show(prompts, answers, completing.chats, summary, settings, console, streamed=streams and not kept.earlier)
    return [answer.text for answer in answers], summary


def _from_server(settings: Settings) -> list[str]:
    options, prompts, server = settings.generate, _prompts(settings), Server(settings.generate)
    chats, report = [own.is_turn if options.chat is None else options.chat for own in prompts], counting("prompts")
    for image in (image for own in prompts for image in own.images):
        raise InputError(f"data.path: the image {image} does not reach generate.server. Unset that, or use text alone.")
    if settings.data.chat_template:
        raise InputError("data.chat_template does not reach generate.server, which has its own. Unset it.")
    with (
        messages(shown=True) as console,
        explaining_the_disk(settings.out),
        reserved(settings),
        server.running() as model,
    ):
        kept = _generations(settings, prompts, [options.server, options.server_command, model])
        start = time.perf_counter()
        found, threads = dict[int, Answer](), ThreadPoolExecutor(options.batch or SERVER_BATCH)
        asked = {
            threads.submit(server.answer, model, prompt, chats[index], (settings.seed + index) % 2**63): index
            for index, prompt in enumerate(prompts)
            if index not in kept.earlier
        }
        try:
            for done in as_completed(asked):
                kept.add(asked[done], found.setdefault(asked[done], done.result()))
                report(len(found), len(asked))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        timed = _Timed(sum(answer.tokens for answer in found.values()), time.perf_counter() - start)
        answers = [answer for _, answer in sorted((kept.earlier | found).items())]
        kept.finish(prompts, answers, summary := _summary(answers, timed))
        _show(prompts, answers, chats, summary, settings, console, streamed=False)
    return [answer.text for answer in answers]


def _summary(answers: Sequence[Answer], timed: _Timed) -> Summary:
    """The speed is that of this start, without what an earlier one had left."""
    speed = timed.tokens / timed.seconds if timed.tokens else None
    return {"prompts": len(answers), "tokens": sum(answer.tokens for answer in answers), "tokens_per_s": speed}


def _acceptance(prompts: Sequence[Prompt], answers: Sequence[Answer], times: list[dict[Any, Any]]) -> Summary:
    def figures(names: set[str | None]) -> Summary:
        own = [answer for prompt, answer in zip(prompts, answers, strict=True) if prompt.category in names]
        pairs = [pair for part in times for name, pair in part.items() if name in names and pair[1]]
        speeds = [
            sum(own.tokens for own in side) / sum(own.seconds for own in side) for side in zip(*pairs, strict=True)
        ]
        length = sum(answer.tokens for answer in own) / sum(answer.passes for answer in own)
        return {"acceptance_length": length, "speed_up": speeds[0] / speeds[1] if speeds else None}

    names = dict.fromkeys(prompt.category for prompt in prompts)
    return figures({*names}) | {"categories": {name: figures({name}) for name in names if name}}


def _as_shown(prompt: Prompt, answer: Answer, chat: bool) -> str:
    return answer.text if chat else prompt.text + answer.text


def _show(
    prompts: Sequence[Prompt], answers: Sequence[Answer], chats: Sequence[bool], summary: Summary, settings: Settings,
    console: Console, streamed: bool,
) -> None:  # fmt: skip
    if settings.out and len(prompts) > 1:
        log.info("Wrote %d answers to %s.", len(answers), settings.out_folder / "generations.jsonl")
        if cut := sum(not answer.stopped for answer in answers):
            log.info("%d of them are cut off at generate.max_tokens.", cut)
    elif not streamed:
        print(*map(_as_shown, prompts, answers, chats), sep="\n", flush=True)
    if "acceptance_length" in summary:
        table = Table("", "acceptance length", "speed-up", box=None)
        for name, own in [*summary["categories"].items(), ("all", summary)]:
            table.add_row(Text(name), f"{own['acceptance_length']:.2f}", own["speed_up"] and f"{own['speed_up']:.2f}")
        console.print(table)
