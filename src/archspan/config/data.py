"""The `[data]` table."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from archspan.config.section import Section


class FieldSettings(Section):
    """The columns of a row, where they don't have their usual names."""

    text: str | Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """The column of plain text, or several to join by line breaks."""
    messages: str | None = None
    """The column of a conversation's turns."""
    prompt: str | None = None
    """The column of the user's turn."""
    input: str | None = None
    """The column of text that follows the prompt in the user's turn."""
    completion: str | None = None
    """The column of the assistant's answer."""
    system: str | None = None
    """The column of the system prompt."""
    tools: str | None = None
    """The column of the tools that the assistant may call."""


class DataSettings(Section):
    path: str | Annotated[dict[str, PositiveFloat], Field(min_length=1)] | None = None
    """A file, folder, glob, .bin/.idx prefix, `hf://datasets/...` or `mock`; or a table of those with weights."""
    seq_len: PositiveInt = 2048
    """Tokens in a sample."""
    validation: Annotated[float, Field(gt=0, lt=1)] | str | None = None
    """Held-out data, or the fraction of the documents to hold out."""
    limit: PositiveInt | None = None
    """Rows to use from each source."""
    max_tokens: PositiveInt | None = None
    """Tokens to use from each source. Reading and downloading stop there."""
    fields: FieldSettings = FieldSettings()
    image_root: str | None = None
    """The folder that the paths of images start from. Default: the folder of the data file that names them."""
    subset: str | None = None
    """Of a data set on the hub. Default: the one that its card names as the default."""
    split: str | None = None
    """Of a data set on the hub, where the default is `train`, or of a folder whose files are named by split."""
    validation_split: str | None = None
    """Likewise for `validation`. Default on the hub: `validation`."""
    chat_template: str | None = None
    """A Jinja file, or a model whose chat template to use. Default: the tokenizer's."""
    overlong: Literal["error", "truncate", "drop"] = "error"
    """What becomes of a conversation longer than `seq_len`."""
    isolate_documents: bool | None = None
    """No attention across packed documents. Default: true for chat, false for plain text."""
    split_special_tokens: bool = False
    """Where plain text spells a special token, encode it as ordinary text instead of as that token."""
    cache: str | None = None
    """The folder for tokenized text. Default: `$ARCHSPAN_CACHE`, or `archspan` in the user's cache folder."""
