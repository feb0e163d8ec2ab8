"""The `[generate]` and `[draft]` tables."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from archspan.config.section import Section


class GenerateSettings(Section):
    prompt: str | None = None
    """The text to complete. Default: the prompts in `data.path`."""
    chat: bool | None = None
    """Put each prompt as a user's turn, under the chat template. Default: true for rows of questions or turns."""
    max_tokens: PositiveInt = 128
    """New tokens for each prompt."""
    images: tuple[str, ...] = ()
    """Files that come before each prompt that has none of its own, for a vision-language model."""
    temperature: NonNegativeFloat = 0.0
    """0 is greedy."""
    batch: PositiveInt | None = None
    """Prompts in progress at a time, on each rank or on a server. Default: 32, and on a GPU up to 256, if they fit."""
    draft: str | None = None
    """An EAGLE3 draft, as a run, a folder or a hub id. It changes the speed, and not the text."""
    draft_tokens: Annotated[int, Field(ge=1, le=16)] = 3
    """The length of the chain that it proposes."""
    min_acceptance: Annotated[float, Field(ge=1)] | None = None
    """A gate on the mean number of tokens that a pass of the model gives, its own included."""
    server: Annotated[str, Field(pattern=r"^https?://[^\s@]+$")] | None = None
    """The address of an OpenAI-compatible server to ask instead, such as `http://localhost:8000`."""
    server_command: str | None = None
    """Starts that server first, without a shell, and ends it afterwards."""
    server_minutes: PositiveFloat = 20.0
    """The longest wait for it to become healthy, and for an answer."""

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        for key, needed in (("min_acceptance", "draft"), ("server_command", "server")):
            if getattr(self, key) and not getattr(self, needed):
                raise ValueError(f"generate.{key} needs generate.{needed}")
        for key in ("draft", "images") if self.server else ():
            if getattr(self, key):
                raise ValueError(f"generate.{key} does not reach generate.server; unset one of them")
        return self


class DraftSettings(Section):
    unroll: Annotated[int, Field(ge=1, le=16)] = 5
    """The tokens that each row drafts in training."""
    vocab_size: PositiveInt | None = None
    """The words that a new draft can say: the data's commonest. Default: 32,000."""
    layers: tuple[int, int, int] | None = None
    """The target's layers whose inputs a new draft reads. Default: 2, the middle one and the third from last."""
