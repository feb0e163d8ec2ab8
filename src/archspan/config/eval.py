"""The `[eval]` table."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from archspan.config.section import Section


class EvalSettings(Section):
    task: Literal["mmlu", "perplexity"] = "mmlu"
    """The questions or the text come from `data.path`. For MMLU its default is `hf://datasets/cais/mmlu`."""
    shots: NonNegativeInt = 5
    """Solved examples before each question."""
    limit: PositiveInt | None = None
    """Questions of each subject, or samples of text. Default: all."""
    subjects: tuple[str, ...] | None = Field(default=None, min_length=1)
    """Of MMLU, such as `college_physics`. Default: all."""
    reference: str | None = None
    """A model to compare with, such as the one that was quantized. It is laid out by `layout.teacher`."""
    min_score: Annotated[float, Field(ge=0, le=1)] | None = None
    """A gate on the accuracy."""
    max_perplexity: PositiveFloat | None = None
    """A gate."""
    min_recovery: Annotated[float, Field(gt=0, le=2)] | None = None
    """A gate on the accuracy over the reference's, or on the reference's perplexity over this one."""
    max_kl: NonNegativeFloat | None = None
    """A gate on the mean KL divergence from the reference, in nats."""

    @model_validator(mode="after")
    def _fit_the_task(self) -> Self:
        for key in ("max_perplexity",) if self.task == "mmlu" else ("min_score", "subjects", "shots"):
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"eval.{key} does not apply to eval.task = {self.task!r}; unset it")
        for key in ("min_recovery", "max_kl") if self.reference is None else ():
            if getattr(self, key) is not None:
                raise ValueError(f"eval.{key} needs a model in eval.reference")
        return self
