"""What training a draft needs beyond any other run: its words, and its target's states on disk."""

import logging
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
import torch

from archspan.checkpoint.tensors import Given, Overlaid, Tensors
from archspan.config.course import Course
from archspan.config.load import updated
from archspan.data.combine import spread_over
from archspan.data.sample import IGNORED, Sample
from archspan.disk import as_json, write_atomically
from archspan.engine.batch import in_steps
from archspan.engine.drafting import DRAFTS_WORDS, Target
from archspan.engine.engine import DTYPES, Engine
from archspan.engine.memory import FORWARD_ROWS
from archspan.engine.placing import mesh_of
from archspan.engine.states import NAMES, StateWriter, file_of
from archspan.errors import InputError
from archspan.jobs.inputs import Inputs
from archspan.jobs.opening import precision_of
from archspan.jobs.progress import counting
from archspan.models import Decoder
from archspan.models.eagle3 import Draft
from archspan.parallel.boxes import Box
from archspan.parallel.mesh import Mesh
from archspan.parallel.world import World

log = logging.getLogger(__name__)

COUNTED_TOKENS = 20_000_000  # of the data, for choosing the words
RECORD = "states.json"


def with_drafts_words(inputs: Inputs, base: Tensors | None, teacher: Tensors) -> tuple[Tensors | None, Tensors]:
    """A new draft's head starts as the target's rows for its words. The target gets those rows to teach with."""
    draft, target = cast(Draft, inputs.model.decoder), cast(Decoder, inputs.teaching)

    def read(source: Tensors, name: str) -> torch.Tensor:
        return source.read(Box.all_of(name, source.shapes[name])).view(source.shapes[name])

    stored = inputs.checkpoint.tensors("weights") if inputs.checkpoint else base if inputs.model.origin.path else None
    own = torch.arange(draft.words)
    words = own
    if draft.is_reduced:
        words = _commonest(inputs, draft.words) if stored is None else own + read(stored, "d2t").long()
    table = target.embedding_name if target.config.tie_word_embeddings else target.head_name
    head = read(teacher, f"{table}.weight")[words]
    if stored is None and base is not None:
        norm = read(teacher, f"{target.final_norm_name}.weight") * target.multipliers().logits
        base = Overlaid(Given({"d2t": words - own, "lm_head.weight": head, "norm.weight": norm}), base)
    return base, Overlaid(Given({f"{DRAFTS_WORDS}.weight": head}), teacher)


def check_states(inputs: Inputs, course: Course) -> None:
    """Claims the folder for this target, and says what is still to be written."""
    folder, draft = Path(str(course.settings.teacher.states)), cast(Draft, inputs.model.decoder)
    target, dtype = cast(Decoder, inputs.teaching), DTYPES[precision_of(course.settings)]
    fingerprint = inputs.teacher.origin.fingerprint if inputs.teacher else None
    record = {"format_version": 2, "teacher": fingerprint, "layers": draft.taps(target), "dtype": str(dtype)}
    if (claimed := (folder / RECORD).is_file()) and (folder / RECORD).read_bytes() != as_json(record):
        raise InputError(
            f"teacher.states: {folder} is of another target, other layers, precision or format, or its {RECORD} is "
            "damaged. Name a new folder."
        )
    tokens = sum(len(sample().tokens) for sample in _unwritten(inputs, course))
    needed = tokens * len(NAMES) * target.sizes.hidden * dtype.itemsize
    free = shutil.disk_usage(next(own for own in (folder, *folder.parents) if own.exists())).free
    amounts = f"{tokens:,} tokens take {needed / 2**30:.3g} GiB in {folder}, which has {free / 2**30:,.0f} free"
    if needed > free:
        raise InputError(f"teacher.states: the states of {amounts}. Name another disk, or unset it to train online.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if tokens or not claimed:
            write_atomically(folder / RECORD, as_json(record))
    except OSError as error:
        raise InputError(f"teacher.states: cannot write to {folder} ({error.strerror}). Name another folder.") from None
    if tokens:
        log.info("The target's states for %s.", amounts)


def write_states(inputs: Inputs, course: Course, teacher: Tensors, world: World) -> None:
    """Those that the run will read, and that are not there yet."""
    samples = _unwritten(inputs, course)
    world.hosts.share(None)  # every rank has looked before any writes
    if not samples or (placement := inputs.placement.of_teacher) is None:
        return
    settings, target = course.settings, cast(Decoder, inputs.teaching)
    micro_batch = max(1, FORWARD_ROWS[world.device.type] // settings.data.seq_len)
    mesh = mesh_of(placement, inputs.placement.language_ranks if settings.layout.teacher.ranks else 0)
    towers = [
        Target(target, mesh, cast(Draft, inputs.model.decoder).taps(target)),
        StateWriter(target, Mesh(dp=mesh.dp, first=mesh.first), Path(str(settings.teacher.states))),
    ]
    engine, report = Engine(towers, updated(settings, {"train.micro_batch": micro_batch}), world), counting("samples")
    engine.load(None, None, teacher)
    size = 4 * micro_batch * mesh.dp * mesh.pp
    steps = in_steps(range(len(samples)), size)
    for step, batch in zip(steps, engine.loader.batches(lambda number: samples[number](), steps), strict=True):
        engine.runner.run(batch, False, "writing states")
        report(step[-1] + 1, len(samples))
    engine.loader.close()
    world.hosts.share(None)


def _unwritten(inputs: Inputs, course: Course) -> list[Callable[[], Sample]]:
    folder = Path(str(course.settings.teacher.states))
    files = {file_of(sample(), folder): sample for sample in _to_come(inputs, course)}
    return [sample for path, sample in files.items() if not path.is_file()]


def _to_come(inputs: Inputs, course: Course) -> Iterator[Callable[[], Sample]]:
    state, start, validation = inputs.data_state, inputs.progress, inputs.data.validation
    stream = inputs.data.stream(state.first_sample, state.first_positions)
    for numbers in course.batches(start.step, start.samples):
        yield from (partial(stream.__getitem__, number) for number in numbers)
    if validation:
        numbers_held_out = spread_over(len(validation), course.settings.train.validation_samples)
        yield from (partial(validation.__getitem__, number) for number in numbers_held_out)


def _commonest(inputs: Inputs, words: int) -> torch.Tensor:
    """Of the tokens that are learned, in the order of the target's vocabulary."""
    counts, stream = np.zeros(inputs.model.decoder.sizes.vocabulary, np.int64), inputs.data.stream()
    most = -(-COUNTED_TOKENS // inputs.data.seq_len)
    for number in range(min(most, inputs.data.epoch or most)):
        np.add.at(counts, (targets := stream[number].targets)[targets != IGNORED], 1)
    chosen = np.sort(np.argsort(-counts, kind="stable")[:words])
    log.info(
        "The draft's %d words are %.1f%% of the data's tokens.",
        words,
        100 * counts[chosen].sum() / max(1, counts.sum()),
    )
    return torch.from_numpy(chosen)
