"""`archspan tokenize`: text to Megatron's .bin and .idx files."""

import time
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout
from transformers import PreTrainedTokenizerBase

from archspan.checkpoint.model import open_model
from archspan.config.schema import Settings
from archspan.data.cache import cache_folder
from archspan.data.encoders import TextEncoder
from archspan.data.files import Corpus
from archspan.data.indexed import Indexed
from archspan.data.locations import only_location
from archspan.data.scan import Stretch, check_ids
from archspan.data.sources import Opener
from archspan.data.tokenizer import load_tokenizer
from archspan.errors import InputError
from archspan.jobs.opening import tokenizer_of
from archspan.jobs.progress import messages


@messages(shown=True)
def tokenize(settings: Settings) -> Path:
    """Returns the prefix of the pair."""
    if not settings.out or settings.out.rpartition("/")[2] in ("", ".", ".."):
        problem = "out is a folder" if settings.out else "out is not set"
        raise InputError(f"{problem}. Name the files to write: out=data/web gives data/web.bin and data/web.idx.")
    prefix = Path(settings.out).expanduser()
    if prefix.suffix in (".bin", ".idx"):
        prefix = prefix.with_suffix("")
    location = only_location(settings.data, "tokenize")
    opener = Opener(settings.data, partial(_tokenizer, settings), vocab_size=1)
    if not isinstance(corpus := opener.find(location), Corpus):
        raise InputError(f"data.path: {location.path} is tokens already. Name text, or give this to `train` as it is.")
    conversion = opener.conversion(corpus, location)
    if not isinstance(conversion.encoder, TextEncoder):
        raise InputError(
            f"data.path: {location.path} holds conversations, and a .bin cannot say which tokens are learned. "
            "Give it to `train` as it is, or name columns to read as plain text with data.fields.text."
        )

    started = time.monotonic()
    lock = Path(f"{prefix}.lock")
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock, blocking=False):
            conversion.write(prefix)
            lock.unlink()
    except Timeout:
        raise InputError(f"out: another job is writing {prefix}.bin. Wait for it, or name another prefix.") from None
    except OSError as error:
        raise InputError(f"out: cannot write {prefix}.bin ({error}). Name a place that has room.") from None
    written = Indexed(prefix)
    whole = Stretch(written, range(len(written.tokens)), str(written.path))
    check_ids([whole], conversion.encoder.vocab_size, cache_folder(settings.data))  # so that no training run has to
    seconds = time.monotonic() - started
    print(f"{prefix}.bin and .idx: {len(written.tokens):,} tokens in {written.documents:,} documents, {seconds:.1f} s")
    return prefix


def _tokenizer(settings: Settings) -> PreTrainedTokenizerBase:
    if settings.model.tokenizer:  # the model itself need not be found, then
        return load_tokenizer(settings.model.tokenizer)
    return tokenizer_of(open_model(settings.model, settings.seed))
