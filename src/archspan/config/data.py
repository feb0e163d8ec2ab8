"""The `[data]` table."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from archspan.config.section import Section


class DataSettings(Section):
    path: str | dict[str, PositiveFloat] | None = None
    """A file, folder, glob, .bin/.idx prefix, `hf://datasets/...` or `mock`; or a table of those with weights."""
    seq_len: PositiveInt = 2048
    """Tokens in a sample."""
    validation: Annotated[float, Field(gt=0, lt=1)] | str | None = None
    """Held-out data, or the fraction of the documents to hold out."""
    limit: PositiveInt | None = None
    """Rows to use from each source."""
    overlong: Literal["error", "truncate", "drop"] = "error"
    """What becomes of a conversation longer than `seq_len`."""
    isolate_documents: bool | None = None
    """No attention across packed documents. Default: true for chat, false for plain text."""
    cache: str | None = None
    """The folder for tokenized text."""
