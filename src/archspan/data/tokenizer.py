"""Tokenizers and chat templates, by the names that settings give them."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from archspan.errors import InputError
from archspan.hub import model_tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

BYTES_END = "<|endoftext|>"
BYTES_TEMPLATE = (
    "{% if tools %}tools: {{ tools | tojson }}{{ eos_token }}{% endif %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def load_tokenizer(name: str, *, key: str = "model.tokenizer") -> "PreTrainedTokenizerBase":
    """`name` is a folder, a hub id or `bytes`. Errors name the setting `key`."""
    return _byte_tokenizer() if name == "bytes" else model_tokenizer(name, key=key)


def begin_tokens(tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    """What the tokenizer puts in front of a text."""
    probe = tokenizer("a", return_special_tokens_mask=True)
    return probe["input_ids"][: [*probe["special_tokens_mask"], 0].index(0)]


def load_chat_template(name: str) -> str | dict[str, str]:
    """What `data.chat_template` names, as a tokenizer's `chat_template` holds it."""
    path = Path(name).expanduser()
    if os.path.isfile(path) or path.suffix.lower() == ".jinja":  # noqa: PTH113, Path raises on a long name
        try:
            return path.read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise InputError(f"data.chat_template: {name} is not a readable file in UTF-8: {error}") from None
    if template := load_tokenizer(name, key="data.chat_template").chat_template:
        return template
    raise InputError(f"data.chat_template: {name} has no chat template. Name a Jinja file or a chat model.")


def _byte_tokenizer() -> "PreTrainedTokenizerBase":
    """Byte-level BPE with no merges, since that is the form which every family's tokenizer class can load."""
    from transformers import PreTrainedTokenizerFast

    # Byte-level vocabularies spell a printable byte as itself, and the others as the characters from 256 on.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (character for character in alphabet if ord(character) > 255)
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    backend = Tokenizer(models.BPE(vocabulary | {BYTES_END: 256}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=BYTES_END, pad_token=BYTES_END, chat_template=BYTES_TEMPLATE
    )
