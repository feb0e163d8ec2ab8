"""The `[quantize]` table."""

from typing import Literal, Self

from pydantic import PositiveInt, model_validator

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
