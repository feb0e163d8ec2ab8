"""A path to its samples. A path is files, unless it is `name` or `name:argument` for a name in `SOURCES`."""

import itertools
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from archspan.config.data import DataSettings
from archspan.data.album import Album
from archspan.data.cache import cache_folder, fingerprint, hash_files, remembered
from archspan.data.chat import ChatSource
from archspan.data.combine import Joined
from archspan.data.convert import Conversion, Encoder, documents, first_document
from archspan.data.documents import Text
from archspan.data.encoders import ChatEncoder, TextEncoder
from archspan.data.files import HUB, Corpus, Location, RowFile, find_files
from archspan.data.images import Imaging
from archspan.data.indexed import Indexed, pair
from archspan.data.rows import Row
from archspan.data.sample import Sample, Source
from archspan.data.scan import Stretch
from archspan.data.template import ChatTemplate
from archspan.data.text import TextSource
from archspan.data.tokenizer import load_chat_template
from archspan.errors import InputError
from archspan.registry import Registry

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

ENDLESS = sys.maxsize
"""The length of a source that never repeats."""

Found = Corpus | list[Path] | Source
"""Rows to tokenize, the prefixes of indexed pairs, or ready samples."""


@dataclass(frozen=True)
class Rows:
    """Text or conversations from elsewhere than files. They are tokenized, cached and packed like a file's."""

    fingerprint: str  # of the contents
    read: Callable[[], Iterable[Any]]  # the same rows at each call: strings, or dicts like a JSONL file's


@dataclass(frozen=True)
class Request:
    """What a registered source is asked for."""

    argument: str  # what follows `name:` in the path
    data: DataSettings
    vocab_size: int
    tokenizer: Callable[[], "PreTrainedTokenizerBase"]


SOURCES: Registry[Callable[[Request], Source | Rows]] = Registry("data source")


@dataclass(frozen=True)
class Mock:
    """Random tokens, for measuring speed."""

    seq_len: int
    vocab_size: int
    numbers: range = range(ENDLESS)
    fingerprint: str = "mock"

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> Sample:
        window = np.random.default_rng(self.numbers[index]).integers(self.vocab_size, size=self.seq_len + 1)
        return Sample(window[:-1], window[1:].copy(), (self.seq_len,))

    def split(self, fraction: float) -> tuple["Mock", "Mock"]:
        """A fraction of no end would have none."""
        return self, replace(self, numbers=range(ENDLESS, ENDLESS + 16))


@SOURCES.register("mock")
def _mock(request: Request) -> Mock:
    return Mock(request.data.seq_len, request.vocab_size)


@SOURCES.register("pydoc")
def _pydoc(request: Request) -> Rows:
    """Real text that every Python ships."""
    from pydoc_data.topics import topics

    return Rows(fingerprint(topics), lambda: (topics[name] for name in sorted(topics)))


def source_name(path: str) -> str | None:
    """The registered source that a path asks for, if it isn't files."""
    name = path.partition(":")[0]
    return name if name in SOURCES.parts or (re.match(r"\w+://", path) and not path.startswith(HUB)) else None


class Opener:
    """Opens the paths of one job, which share a tokenizer."""

    def __init__(
        self,
        data: DataSettings,
        tokenizer: Callable[[], "PreTrainedTokenizerBase"],
        vocab_size: int,
        imaging: Imaging | None = None,
        whole: bool = False,
    ) -> None:
        """With `whole`, text that is left after the last full sample is a sample too, as it is in held-out data."""
        self.data, self._load_tokenizer, self.vocab_size = data, tokenizer, vocab_size
        self.imaging, self._whole = imaging, whole
        self._chat_encoder: ChatEncoder | None = None
        self.unchecked: list[Stretch] = []  # what is opened and may have ids beyond the vocabulary

    def find(self, location: Location) -> Found:
        if (name := source_name(location.path)) is None:
            return find_files(location)
        request = Request(location.path.partition(":")[2], self.data, self.vocab_size, lambda: self.tokenizer)
        found = SOURCES.find(name, location.key)(request)
        if not isinstance(found, Rows):
            return found

        def rows(_: object) -> Iterator[Row]:
            return (Row(f"{location.path}, row {n}", value) for n, value in enumerate(found.read(), 1))

        return Corpus([RowFile(location.path, 0, rows)], lambda _: fingerprint(name, found.fingerprint))

    def open(self, found: Found, location: Location) -> Source:
        if isinstance(found, Corpus):
            return self._tokenized(found, location)
        if isinstance(found, list):
            return self._indexed(found, location)
        return found

    def conversion(self, corpus: Corpus, location: Location) -> Conversion:
        first = first_document(corpus, self.data, location, images := self.imaging is not None)
        encoder: Encoder = self._text_encoder if isinstance(first, Text) else self._chat(first.where)
        return Conversion(corpus, encoder, self.data, location, images)

    @cached_property
    def tokenizer(self) -> "PreTrainedTokenizerBase":
        return self._load_tokenizer()

    @cached_property
    def _text_encoder(self) -> TextEncoder:
        return TextEncoder(self.tokenizer, self.data.split_special_tokens)

    def _chat(self, where: str) -> ChatEncoder:
        if self._chat_encoder is None:
            name = self.data.chat_template
            source = load_chat_template(name) if name else self.tokenizer.chat_template
            image_token = self.imaging.token(self.tokenizer) if self.imaging else None
            self._chat_encoder = ChatEncoder(ChatTemplate(self.tokenizer, source, where, image_token))
        return self._chat_encoder

    def _tokenized(self, corpus: Corpus, location: Location) -> Source:
        conversion, cache = self.conversion(corpus, location), cache_folder(self.data)
        prefix = cache / conversion.key

        def hashed() -> bytes:
            return hash_files(pair(prefix), cache).encode()

        def written() -> bytes:
            conversion.write(prefix)
            return hashed()

        # A hash of the tokens themselves lets a run resume after its files are compressed or a library is updated.
        contents = remembered(cache / f"{conversion.key}.contents", written, lambda own: own == hashed()).decode()
        indexed = Indexed(prefix)
        if conversion.encoder.vocab_size > self.vocab_size:
            self.unchecked.append(Stretch(indexed, range(len(indexed.tokens)), location.path, complements=True))
        if isinstance(conversion.encoder, TextEncoder):
            return self._text(indexed, contents, len(indexed.tokens), location)

        def where(conversation: int) -> str:
            return next(itertools.islice(documents(corpus, self.data, conversion.images), conversation, None)).where

        album = Album(conversion, indexed, self.imaging, self.tokenizer, where) if self.imaging else None
        if album is None or not album.paths:
            return ChatSource(indexed, contents, range(indexed.documents), self.data, where)
        # The conversion counted one token for each image.
        count = int(np.searchsorted(np.cumsum(album.lengths), self.data.max_tokens or ENDLESS, "right"))
        return ChatSource(indexed, fingerprint(contents, album.fingerprint), range(count), self.data, where, album)

    def _indexed(self, prefixes: list[Path], location: Location) -> Source:
        rows, tokens = self.data.limit or ENDLESS, self.data.max_tokens or ENDLESS
        parts = []
        for indexed in map(Indexed, prefixes):
            if not len(indexed.tokens):
                raise InputError(f"{location.key}: {indexed.path} is empty. Remove it, or write it anew.")
            end = min(indexed.start(min(rows, indexed.documents)), tokens)
            self.unchecked.append(Stretch(indexed, range(end), str(indexed.path)))
            parts.append(replace(self._text(indexed, indexed.fingerprint(), end, location), watched=True))
            rows, tokens = rows - indexed.documents, tokens - end
            if rows <= 0 or tokens <= 0:
                break
        return parts[0] if len(parts) == 1 else Joined(parts)

    def _text(self, indexed: Indexed, contents: str, end: int, location: Location) -> TextSource:
        isolate, held_out = bool(self.data.isolate_documents), location.key == "data.validation"
        return TextSource(indexed, contents, 0, end, self.data.seq_len, isolate, keep_short=held_out or self._whole)
