"""Documents to token ids, in pieces that the tokenizers library can spread over all cores."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from tokenizers import Encoding, Tokenizer

from archspan.data.cache import fingerprint
from archspan.data.documents import Conversation, Text
from archspan.data.indexed import token_dtype
from archspan.data.template import ChatTemplate
from archspan.data.tokenizer import begin_tokens
from archspan.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

PIECE = 1 << 15
"""Characters. A longer text is encoded in pieces, which keeps all cores busy and the memory flat."""
CONTEXT = 128
"""Characters on each side of a cut that may bear on the tokens there."""
CACHED_WORDS = 1 << 16
"""The library keeps the tokens of the first 10,000 words that it meets and never evicts one, which misses many."""


class Piece(NamedTuple):
    text: str
    first: bool = True  # of its document
    last: bool = True
    overlap: int = 0  # leading tokens that only repeat the end of the piece before
    spans: tuple[tuple[int, int], ...] = ()  # of a conversation: the characters that are learned


class _Encoder:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", split_special_tokens: bool) -> None:
        if tokenizer.eos_token_id is None:
            raise InputError("model.tokenizer: it has no end token to close a document with. Set its `eos_token`.")
        self.end: int = tokenizer.eos_token_id
        self.vocab_size: int = max(len(tokenizer), max(tokenizer.added_tokens_decoder, default=0) + 1)
        self._rules, self._split_special_tokens = tokenizer.backend_tokenizer.to_str(), split_special_tokens

    @cached_property
    def backend(self) -> Tokenizer:
        """A copy that doesn't truncate, pad, add tokens or trim offsets. Only a cache miss pays for it."""
        backend = Tokenizer.from_str(self._rules)
        backend.no_truncation()
        backend.no_padding()
        backend.post_processor = None  # even an empty one copies each encoding
        backend.encode_special_tokens = self._split_special_tokens
        if hasattr(backend.model, "_resize_cache"):  # BPE and Unigram
            backend.model._resize_cache(CACHED_WORDS)
        return backend


class TextEncoder(_Encoder):
    """A document is the tokenizer's own begin token, if it adds one, then the text, then the end token."""

    kind = Text

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", split_special_tokens: bool) -> None:
        super().__init__(tokenizer, split_special_tokens)
        self.dtype = token_dtype(self.vocab_size)
        self.begin = begin_tokens(tokenizer)
        self.fingerprint = fingerprint(self._rules, self.begin, self.end, split_special_tokens)

    def pieces(self, document: Text) -> Iterator[Piece]:
        text, first, overlap = "", True, 0
        for block in document.blocks:
            text += block
            start = 0
            while len(text) - start > PIECE + CONTEXT:
                cut, context = self._cut(text, start + PIECE)
                yield Piece(text[start:cut], first, False, overlap)
                start, first, overlap = cut - CONTEXT, False, context
            text = text[start:]
        if not first or text.strip():
            yield Piece(text, first, True, overlap)

    def encode(self, pieces: list[Piece]) -> list[Encoding]:
        return self.backend.encode_batch_fast([piece.text for piece in pieces], add_special_tokens=False)

    def ids(self, piece: Piece, encoding: Encoding) -> list[int]:
        ids = encoding.ids
        ids[: piece.overlap] = self.begin if piece.first else ()
        if piece.last:
            ids.append(self.end)
        return ids

    def _cut(self, text: str, near: int) -> tuple[int, int]:
        """A place where the tokens before don't depend on the text after, and the number of tokens in its context.

        The next piece starts with that context and drops its tokens, so the ids are those of the uncut text even
        where a tokenizer treats the start of a text specially.
        """
        for cut in range(near, near - PIECE // 2, -1):
            context = self.backend.encode(text[cut - CONTEXT : cut], add_special_tokens=False).ids
            longer = self.backend.encode(text[cut - CONTEXT : cut + CONTEXT], add_special_tokens=False).ids
            if longer[: len(context)] == context:
                break
        return cut, len(context)


class ChatEncoder(_Encoder):
    """A token that is not learned is stored as its complement, which is negative: one file holds ids and mask."""

    kind = Conversation

    def __init__(self, template: ChatTemplate) -> None:
        super().__init__(template.tokenizer, split_special_tokens=False)
        self.template = template
        self.dtype = np.dtype("<i4")
        self.fingerprint = fingerprint(self._rules, template.source, template.tokenizer.special_tokens_map)
        # A processor, unlike a tokenizer, adds the begin token to a conversation whose template wrote none.
        self.begin = begin_tokens(template.tokenizer) if template.image_token else []
        if template.image_token:
            self.fingerprint = fingerprint(self.fingerprint, template.image_token, self.begin)

    def pieces(self, document: Conversation) -> Iterator[Piece]:
        text, spans = self.template.render(document)
        yield Piece(text, spans=tuple(spans))

    def encode(self, pieces: list[Piece]) -> list[Encoding]:
        return self.backend.encode_batch([piece.text for piece in pieces], add_special_tokens=False)

    def ids(self, piece: Piece, encoding: Encoding) -> list[int]:
        ids = np.fromiter(encoding.ids, int)
        starts, ends = np.fromiter(chain.from_iterable(encoding.offsets), int).reshape(-1, 2).T
        learned = np.zeros(len(ids), bool)
        for start, end in piece.spans:
            learned |= (ends > start) & (starts < end)
        begin = [] if ids[: len(self.begin)].tolist() == self.begin else self.begin
        return [~token for token in begin] + np.where(learned, ids, ~ids).tolist()
