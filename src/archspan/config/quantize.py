"""The `[quantize]` and `[eval]` tables."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from archspan.config.section import Section

Format = Literal["nvfp4", "fp8", "int4"]
Flavor = Literal["compressed-tensors", "modelopt"]


class QuantizeSettings(Section):
    format: Format | None = None
    """Of the layers' matrices. Default: a quantized model's own, and else `nvfp4`."""
    activations: bool | None = None
    """Whether their inputs are in that format too. Default: true, except for `int4`."""
    method: Literal["gptq", "rtn"] = "gptq"
    """GPTQ with a search for scales, or rounding to the nearest value."""
    samples: PositiveInt = 128
    """Sequences of `data.path` to calibrate on."""
    group_size: Literal[32, 64, 128] | None = None
    """Columns that share a scale in `int4`. Default: the largest that divides every matrix's width."""
    kv_cache: bool | None = None
    """Keys and values are in FP8. Default: false."""
    skip: tuple[str, ...] = ()
    """Patterns of layers to leave alone, such as `*.layers.0.*` or `down_proj`."""
    flavor: Flavor | None = None
    """Of the files. Default: a quantized model's own, and else `compressed-tensors`."""

    @model_validator(mode="after")
    def _fit_the_format(self) -> Self:
        if self.format == "int4" and self.activations:
            raise ValueError("int4 is for weights only; unset quantize.activations, or choose nvfp4 or fp8")
        if self.format != "int4" and self.group_size:
            raise ValueError("only int4 has a choice of groups; unset quantize.group_size")
        return self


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
