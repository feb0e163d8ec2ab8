"""Opens a job's second model, and sees that the two fit: a teacher, a reference, or a draft and its target."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from archspan.checkpoint.manifest import Origin
from archspan.checkpoint.model import StoredModel, open_finished_model
from archspan.checkpoint.tensors import Tensors
from archspan.config.schema import ModelSettings, Settings
from archspan.data.tokenizer import load_tokenizer
from archspan.errors import InputError
from archspan.models.config import overridden
from archspan.models.eagle3 import Draft, draft_fields
from archspan.parallel.group import Group


def open_teacher(named: ModelSettings, key: str, student: StoredModel) -> StoredModel:
    """`key` is the setting that names it."""
    with _speaking_of(key):
        teacher = require_no_draft(open_finished_model(named, 0))
        theirs, ours = teacher.decoder, student.decoder
    if theirs.sizes.vocabulary < ours.sizes.vocabulary:
        sizes = f"{theirs.sizes.vocabulary:,} tokens, and the model has {ours.sizes.vocabulary:,}"
        raise InputError(f"{key} has a vocabulary of {sizes}. Choose one that knows all the model's tokens.")
    if theirs.vision or ours.vision:
        seen = [
            own and (own.config.image_token_id, own.own.image_size, own.tokens_per_tile)
            for own in (theirs.vision, ours.vision)
        ]
        if seen[0] != seen[1]:
            raise InputError(f"{key} does not take images as the model does. Choose one with the same processor.")
    tokens = [_tokens(own) for own in (teacher, student)]
    for number in sorted(tokens[0].keys() & tokens[1].keys()):
        if tokens[0][number] != tokens[1][number]:
            differing = f"token {number} is {tokens[0][number]!r} there, and {tokens[1][number]!r} in the model"
            raise InputError(f"{key} has another tokenizer: {differing}. Choose one of the same family.")
    return teacher


def open_reference(path: str | None, model: StoredModel) -> StoredModel | None:
    return open_teacher(ModelSettings(path=path), "eval.reference", model) if path else None


def new_draft(settings: Settings, target_named: ModelSettings) -> StoredModel:
    """With random weights, for the target in `[teacher]`."""
    with _speaking_of("teacher.path"):
        target = open_finished_model(target_named, 0)
    if target.decoder.vision:
        raise InputError("teacher.path is a vision-language model, and drafts are trained for language models only.")
    fields = overridden(draft_fields(target.decoder, settings.draft), settings.model.config)
    origin = Origin(path=None, seed=settings.seed, fingerprint="random")
    return StoredModel(fields, origin, None, settings.model.tokenizer or target.tokenizer)


def open_draft(path: str, target: StoredModel) -> StoredModel:
    with _speaking_of("generate.draft"):
        draft = open_finished_model(ModelSettings(path=path), 0)
    check_draft(draft, target, "generate.draft")
    return draft


def check_draft(model: StoredModel, target: StoredModel, key: str) -> None:
    if not isinstance(draft := model.decoder, Draft):
        raise InputError(
            f"{key} is not an EAGLE3 draft. Name one here; a target to train one for goes in teacher.path."
        )
    sizes = target.decoder.sizes
    if not draft.target_width == draft.sizes.hidden == sizes.hidden or draft.sizes.vocabulary != sizes.vocabulary:
        theirs = f"{draft.sizes.hidden} wide with {draft.sizes.vocabulary:,} tokens"
        raise InputError(f"{key} is a draft for a model {theirs}, not {sizes.hidden} and {sizes.vocabulary:,}.")
    draft.taps(target.decoder)


def require_no_draft(model: StoredModel) -> StoredModel:
    if isinstance(model.decoder, Draft):
        raise InputError(
            'model.path is a draft, which needs its target. Name it in generate.draft, or train it with "eagle3".'
        )
    return model


def teacher_weights(teacher: StoredModel | None, key: str, hosts: Group | None = None) -> Tensors | None:
    with _speaking_of(key):
        return teacher.weights(hosts) if teacher else None


def _tokens(model: StoredModel) -> dict[int, str]:
    """By number, without the added ones, which a chat model may have renamed. Empty for a model without a tokenizer."""
    with suppress(InputError):
        if model.tokenizer is not None:
            tokenizer = load_tokenizer(model.tokenizer)
            added = tokenizer.get_added_vocab()
            return {number: token for token, number in tokenizer.get_vocab().items() if token not in added}
    return {}


@contextmanager
def _speaking_of(key: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        message = str(error).replace(", or set model.init=random", "")
        raise InputError(re.sub(r"model\.path(?!=)", key, message).replace("model.config.", f"{key}: ")) from None
