"""Which of a model's layers are quantized: `[quantize]` to a `Quantization`, and that to parts of the layers."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from torch import nn

from archspan.config.quantize import Flavor, QuantizeSettings
from archspan.errors import InputError
from archspan.nn.attention import Attention
from archspan.nn.block import Block, Parts
from archspan.nn.layer import Layer
from archspan.nn.linear import Linear
from archspan.nn.moe import MoE
from archspan.nn.rounding import CacheRounding
from archspan.parallel.boxes import Box
from archspan.quant.description import Quantization
from archspan.quant.formats import Scheme

if TYPE_CHECKING:
    from archspan.models.decoder import Decoder


def matrices_of(decoder: "Decoder", linear: Linear) -> dict[str, Box]:
    """The modules that a server sees in this rank's matrices."""
    matrices = dict.fromkeys(box.matrix for box in linear.weight.boxes)
    return {module: box for matrix in matrices for module, box in decoder.served(matrix).items()}


def add_rounding(decoder: "Decoder", blocks: Iterable[Block], quantization: Quantization) -> None:
    for part in [*_parts(blocks)]:
        if isinstance(part, Attention) and quantization.scheme.kv_cache:
            name = part.first.weight.boxes[0].name.removesuffix(".q_proj.weight")
            part.cache = CacheRounding(name, math.sqrt(decoder.multipliers().scores))
        if isinstance(part, Linear):
            covered = {module: quantization.covers(module) for module in matrices_of(decoder, part)}
            if all(covered.values()):
                part.quantize(quantization.scheme)
            elif any(covered.values()):
                left, taken = min(covered, key=covered.__getitem__), max(covered, key=covered.__getitem__)
                raise InputError(f"model.config.quantization_config ignores {left} but not {taken}, which are fused.")


def quantization_for(decoder: "Decoder", settings: QuantizeSettings) -> Quantization:
    """A model that is quantized already can change only its flavor."""
    if (own := decoder.quantization) is None:
        return _chosen(decoder, settings)
    scheme = own.scheme
    stated = {"format": scheme.format, "activations": bool(scheme.inputs), "group_size": scheme.group, "skip": ()}
    for key, value in (stated | {"kv_cache": scheme.kv_cache}).items():
        if getattr(settings, key) not in (value, QuantizeSettings.model_fields[key].default):
            raise InputError(
                f"quantize.{key} = {getattr(settings, key)!r}, but model.path is in {scheme.format} already. "
                "Unset it, or start from the unquantized model."
            )
    if settings.flavor in (None, own.flavor):
        return own
    others = _other_modules(decoder, decoder.quantized_matrices)
    return replace(own, flavor=settings.flavor).ignoring(others, _encoder_roots(decoder))


def readers_of(decoder: "Decoder", quantization: Quantization) -> list[str]:
    """The other programs that load such a folder rightly. vLLM is judged by its source."""
    scheme, modelopt = quantization.scheme, quantization.flavor == "modelopt"
    experts = any(".experts." in module for module in decoder.quantized_matrices)
    served = not (modelopt and scheme.format == "int4")
    if experts and scheme.format == "fp8":
        served = (scheme.group, scheme.inputs) in [("matrix", "static"), *([] if modelopt else [("row", "dynamic")])]
    return ["vLLM"] * served + ["transformers"] * (not modelopt and not experts)


def _chosen(decoder: "Decoder", settings: QuantizeSettings) -> Quantization:
    """A pattern that matches one of the matrices that servers fuse leaves all of them."""
    unused, taken = set(settings.skip), dict[str, Box]()
    for fused in _fused(decoder):
        names = {*fused, *(box.name for box in fused.values())}
        matching = {own for own in settings.skip for name in names if _matches(name, own)}
        unused -= matching
        taken |= {} if matching else fused
    others = _other_modules(decoder, taken)
    every = [box.name for weight in decoder.every_weight() for box in weight.boxes]
    for pattern in sorted(own for own in unused if not any(_matches(name, own) for name in [*others, *every])):
        raise InputError(f"quantize.skip: no layer matches {pattern!r}. Their names are like {[*taken, *others][0]}.")
    if not taken:
        raise InputError("quantize.skip leaves no layer to quantize. Take a pattern out of it.")

    flavor = settings.flavor or "compressed-tensors"
    scheme = _scheme(settings, flavor, [len(box.columns) for box in taken.values()])
    for module, box in taken.items():
        if len(box.columns) % scheme.columns or (scheme.format, flavor, len(box.rows) % 2) == ("int4", "modelopt", 1):
            raise InputError(
                f"quantize.format: {scheme.format} takes columns in groups of {scheme.columns}, which {module} of "
                f"{box.shape} does not fit. Add it to quantize.skip, or change the format or quantize.group_size."
            )
    return Quantization(scheme, flavor).ignoring(others, _encoder_roots(decoder))


def _scheme(settings: QuantizeSettings, flavor: Flavor, widths: list[int]) -> Scheme:
    inputs, cache = settings.activations is not False, bool(settings.kv_cache)
    if settings.format == "int4":
        return Scheme("int4", settings.group_size or max(32, math.gcd(128, *widths)), None, cache)
    if settings.format != "fp8":
        return Scheme("nvfp4", 16, "static" if inputs else None, cache)
    if flavor == "modelopt":  # the only FP8 that all its readers take for experts
        return Scheme("fp8", "matrix", "static" if inputs else None, cache)
    return Scheme("fp8", "row", "dynamic" if inputs else None, cache)


def _fused(decoder: "Decoder") -> Iterator[dict[str, Box]]:
    """The matrices of each `Linear`, but all those of a layer's experts together."""
    for part in (parts := [*_parts(decoder.blocks(Parts()))]):
        if isinstance(part, MoE):
            yield matrices_of(decoder, part.experts.first) | matrices_of(decoder, part.experts.last)
    yield from (matrices_of(decoder, part) for part in parts if isinstance(part, Linear) and part.role != "expert")


def _other_modules(decoder: "Decoder", taken: dict[str, Box]) -> list[str]:
    """Every module of the language model with a matrix that a loader might take for a quantized one."""
    layers = (block for block in decoder.blocks(Parts()) if isinstance(block, Layer))
    boxes = (box for layer in layers for weight in layer.weights() if not weight.adjusted for box in weight.boxes)
    projections = {box.name for box in taken.values()}
    names = dict.fromkeys(box for box in boxes if len(box.whole) > 1 and box.name not in projections)
    served = (module for box in names for module in decoder.served(box.matrix))
    return [*dict.fromkeys([decoder.stored_name(decoder.head_name), *served])]


def _encoder_roots(decoder: "Decoder") -> list[str]:
    blocks = decoder.vision.blocks(Parts()) if decoder.vision else []
    names = (weight.boxes[0].name.removeprefix("model.") for block in blocks for weight in block.weights())
    return sorted({name.partition(".")[0] for name in names})


def _matches(module: str, pattern: str) -> bool:
    """Any run of whole parts of the name."""
    return fnmatchcase(f".{module}.", f"*.{pattern}.*")


def _parts(blocks: Iterable[Block]) -> Iterator[nn.Module]:
    return (part for block in blocks for part in block.modules())
