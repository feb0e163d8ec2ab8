"""Conversations as samples: several whole ones in each, with the loss on the assistant's tokens."""

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from archspan.config.data import DataSettings
from archspan.data.album import Album
from archspan.data.cache import cache_folder, fingerprint, remembered
from archspan.data.indexed import Indexed
from archspan.data.sample import IGNORED, Image, Sample
from archspan.errors import InputError

WINDOW = 256
"""The conversations that packing chooses among."""

log = logging.getLogger(__name__)


def pack(lengths: Sequence[int], capacity: int) -> Iterator[list[int]]:
    """Groups of indices whose lengths sum to at most `capacity`.

    A group is the oldest item that waits and the subset of the window that fills the rest best. Unlike sorting by
    length, that wastes next to nothing and keeps long and short items mixed.
    """
    upcoming = iter(range(len(lengths)))
    window: list[int] = []
    while window := window + list(itertools.islice(upcoming, WINDOW - len(window))):
        group = [window.pop(0)]
        room = capacity - lengths[group[0]]
        # Bit r of rooms[n] is set if some subset of the first n items leaves exactly r free.
        rooms = [1 << room]
        for item in window:
            if rooms[-1] & 1:
                break
            rooms.append(rooms[-1] | rooms[-1] >> lengths[item])
        free = (rooms[-1] & -rooms[-1]).bit_length() - 1
        for n in reversed(range(len(rooms) - 1)):
            if not rooms[n] >> free & 1:
                free += lengths[window[n]]
                group.append(window.pop(n))
        yield sorted(group)


@dataclass(frozen=True)
class ChatSource:
    indexed: Indexed  # a sequence for each conversation, as `ChatEncoder` writes them
    contents: str  # a hash of the whole pair, and of the album
    conversations: range
    data: DataSettings
    where: Callable[[int], str]  # the file and line of a conversation
    album: Album | None = None

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.contents, self.conversations.start, self.conversations.stop)

    def __len__(self) -> int:
        return len(self._packing[1]) - 1

    def __getitem__(self, index: int) -> Sample:
        members, bounds = self._packing
        index = range(len(self))[index]
        parts: list[np.ndarray] = []
        images: list[Image] = []
        for member in members[bounds[index] : bounds[index + 1]].tolist():
            part, own = self._stored(member, sum(map(len, parts)))
            parts.append(part)
            images += own
        stored = np.concatenate(parts).astype(np.int64)
        targets = np.roll(np.where(stored < 0, IGNORED, stored), -1)
        lengths = tuple(len(part) for part in parts)
        targets[np.cumsum(lengths) - 1] = IGNORED
        tokens = np.where(stored < 0, ~stored, stored)
        spans = (len(tokens),) if self.data.isolate_documents is False else lengths
        return Sample(tokens, targets, spans, tuple(images))

    def split(self, fraction: float) -> tuple["ChatSource", "ChatSource"]:
        """Holds out the last conversations, and at least one."""
        held = max(1, round(len(self.conversations) * fraction))
        kept, held_out = self.conversations[:-held], self.conversations[-held:]
        return replace(self, conversations=kept), replace(self, conversations=held_out)

    @property
    def _lengths(self) -> np.ndarray:
        return self.album.lengths if self.album else self.indexed.lengths

    def _stored(self, conversation: int, place: int = 0) -> tuple[np.ndarray, list[Image]]:
        """What fits a sample of a conversation, and the images in that when it starts at `place`."""
        start, seq_len = self.indexed.start(conversation), self.data.seq_len
        stored = self.indexed.tokens[start : start + min(int(self.indexed.lengths[conversation]), seq_len)]
        return self.album.expand(conversation, stored, seq_len, place) if self.album else (stored, [])

    @cached_property
    def _packing(self) -> tuple[np.ndarray, np.ndarray]:
        """The conversations in the order of their samples, and where each sample starts among them."""
        kept = self._kept()

        def compute() -> bytes:
            lengths = self._lengths[kept]
            for long in np.flatnonzero(lengths > self.data.seq_len):
                lengths[long] = len(self._stored(int(kept[long]))[0])
            groups = list(pack(lengths.tolist(), self.data.seq_len))
            members = kept[list(itertools.chain.from_iterable(groups))]
            return np.concatenate([members, np.cumsum([0, *map(len, groups)])]).astype("<i8").tobytes()

        name = fingerprint(self.fingerprint, self.data.seq_len, self.data.overlong, WINDOW)
        packing = np.frombuffer(remembered(cache_folder(self.data) / f"{name}.packing", compute), "<i8")
        return packing[: len(kept)], packing[len(kept) :]

    def _kept(self) -> np.ndarray:
        lengths, seq_len = self._lengths, self.data.seq_len
        if self.data.overlong == "error" and len(long := np.flatnonzero(lengths > seq_len)):
            raise InputError(
                f"{self.where(int(long[0]))}: this conversation has {lengths[long[0]]:,} tokens, and data.seq_len is "
                f"{seq_len:,} ({len(long):,} of {len(lengths):,} are too long). Set data.seq_len={lengths.max()}, "
                "or data.overlong=truncate or drop."
            )
        every = np.arange(self.conversations.start, self.conversations.stop)
        if not len(long := every[lengths[every] > seq_len]):
            return every
        share = f"{len(long):,} of {len(every):,} conversations"
        if self.data.overlong == "drop":
            log.warning("Dropped %s, which have more than %d tokens.", share, seq_len)
            return np.setdiff1d(every, long)
        idle = [conversation for conversation in long.tolist() if not (self._stored(conversation)[0][1:] >= 0).any()]
        note = f", and dropped the {len(idle):,} of them that had no answer left" if idle else ""
        log.warning("Truncated %s to %d tokens%s.", share, seq_len, note)
        return np.setdiff1d(every, np.array(idle, int))
