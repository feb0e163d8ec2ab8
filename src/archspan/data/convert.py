"""A corpus to an indexed pair. `archspan tokenize` and the cache of `archspan train` are both this.

While the tokenizers library encodes on all cores, this thread reads the batches ahead and writes the ones behind.
"""

import itertools
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial
from os import cpu_count
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Encoding

from archspan.config.data import DataSettings
from archspan.data.cache import cache_folder, fingerprint
from archspan.data.documents import Columns, Conversation, Text, read_documents
from archspan.data.encoders import PIECE, ChatEncoder, Piece, TextEncoder
from archspan.data.files import Corpus, Location
from archspan.data.indexed import IndexedWriter
from archspan.data.progress import progress
from archspan.errors import InputError

VERSION = 3
"""Part of every cache key. It goes up when the same input would give other tokens."""
BATCH = 8 * PIECE * min(cpu_count() or 1, 32)
"""Characters."""
SAVE_SECONDS = 2.0

Encoder = TextEncoder | ChatEncoder


class Place(NamedTuple):
    """How far the reading has got."""

    file: int = 0
    rows_before: int = 0  # in earlier files
    row: int = 0  # of this file
    pieces: int = 0  # that are done of this row


def documents(corpus: Corpus, data: DataSettings, images: bool) -> Iterator[Text | Conversation]:
    columns = Columns(data.fields)
    for row in itertools.islice(corpus.rows(), data.limit):
        yield from read_documents(row, columns, images)


def first_document(corpus: Corpus, data: DataSettings, location: Location, images: bool) -> Text | Conversation:
    """It decides whether the corpus is text or chat."""
    if (document := next(documents(corpus, data, images), None)) is None:
        raise _empty(location)
    return document


class Conversion:
    def __init__(self, corpus: Corpus, encoder: Encoder, data: DataSettings, location: Location, images: bool) -> None:
        self.corpus, self.encoder, self.data, self.location = corpus, encoder, data, location
        self.images = images  # whether the model can read them
        choices = data.model_dump(include={"fields", "limit", "max_tokens"}, exclude_defaults=True)
        self.key = fingerprint(VERSION, corpus.fingerprint(cache_folder(data)), encoder.fingerprint, choices)

    def write(self, prefix: Path) -> None:
        """Carries on where an earlier call with the same input was cut off. The caller holds a lock on `prefix`."""
        sizes = [0, *itertools.accumulate(file.size for file in self.corpus.files)]
        cap, saved = self.data.max_tokens, time.monotonic()
        done = 0

        def on_read(file: int, count: int) -> None:
            nonlocal done
            done = sizes[file] + count

        with (
            IndexedWriter(prefix, self.encoder.dtype, self.key) as writer,
            progress(f"Tokenizing {Path(self.location.path).name}") as report,
        ):
            batches = _batches(self._pieces(Place(*writer.progress or ()), on_read))
            with closing(self._encoded(batches)) as encoded:
                for pieces, encodings, place in encoded:
                    if not all(map(partial(self._append, writer), pieces, encodings)):
                        break
                    if time.monotonic() - saved >= SAVE_SECONDS:
                        writer.save(place)
                        saved = time.monotonic()
                    share = max(done / max(sizes[-1], 1), writer.tokens / cap if cap else 0)
                    report(share, writer.tokens)
            if not writer.documents:
                raise _empty(self.location)
            writer.finish()

    def _pieces(self, start: Place, on_read: Callable[[int, int], None]) -> Iterator[tuple[Piece, tuple[int, ...]]]:
        """Each piece from `start` on, with the `Place` after it."""
        columns, limit, before = Columns(self.data.fields), self.data.limit, start.rows_before
        for index, file in enumerate(self.corpus.files[start.file :], start.file):
            number = -1
            for number, row in enumerate(file.rows(partial(on_read, index))):
                if (index, number) >= (start.file, start.row):
                    skip = start.pieces if (index, number) == (start.file, start.row) else 0
                    for count, piece in enumerate(self._row_pieces(read_documents(row, columns, self.images)), 1):
                        if count > skip:
                            yield piece, (index, before, number, count)
                if before + number + 1 == limit:
                    return
            before += number + 1

    def _row_pieces(self, found: list[Any]) -> Iterator[Piece]:
        for document in found:
            if not isinstance(document, self.encoder.kind):
                raise InputError(
                    f"{document.where}: {self.location.path} mixes plain text and conversations. "
                    "Choose files with a glob, or blend the two kinds as sources of their own."
                )
            yield from self.encoder.pieces(document)  # type: ignore[arg-type]

    def _encoded(
        self, batches: Iterator[tuple[list[Piece], Place]]
    ) -> Generator[tuple[list[Piece], list[Encoding], Place], None, None]:
        # With two batches under way, no core waits for the longest piece of the first.
        pending: deque[tuple[list[Piece], Future[list[Encoding]], Place]] = deque()
        with ThreadPoolExecutor(2) as pool:
            for pieces, place in batches:
                pending.append((pieces, pool.submit(self.encoder.encode, pieces), place))
                if len(pending) > 2:
                    pieces, future, place = pending.popleft()
                    yield pieces, future.result(), place
            for pieces, future, place in pending:
                yield pieces, future.result(), place

    def _append(self, writer: IndexedWriter, piece: Piece, encoding: Encoding) -> bool:
        """Whether there is room for more under `data.max_tokens`. Text is cut to fit, and a conversation never is."""
        ids, cap = self.encoder.ids(piece, encoding), self.data.max_tokens
        full = cap is not None and writer.tokens + len(ids) >= cap
        if cap is not None and full:
            if isinstance(self.encoder, TextEncoder):
                ids[cap - writer.tokens - 1 :] = [self.encoder.end]
            elif writer.tokens + len(ids) > cap:
                return False
        writer.write(ids)
        if piece.last or full:
            writer.end_document()
        return not full


def _batches(pieces: Iterable[tuple[Piece, tuple[int, ...]]]) -> Iterator[tuple[list[Piece], Place]]:
    batch, size = [], 0
    for piece, place in pieces:
        batch.append(piece)
        size += len(piece.text) + 64  # an encoding takes memory however short its text
        if size >= BATCH:
            yield batch, Place(*place)
            batch, size = [], 0
    if batch:
        yield batch, Place(*place)


def _empty(location: Location) -> InputError:
    return InputError(f"{location.key}: {location.path} is empty. Name data that has text or conversations in it.")
