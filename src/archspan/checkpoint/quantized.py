"""Quantized models as `Tensors`.

Unpacked, a matrix `X.weight` has its rounded values, beside `X.weight:scales`, `:overall` and `:inputs`, and attention
has `:k` and `:v`. That is what layers load and checkpoints hold. Packed, they are the tensors of a flavor's files.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from typing import cast

import torch
from torch import Tensor

from archspan.checkpoint.tensors import CPU, Given, Tensors
from archspan.errors import InputError
from archspan.models import Decoder
from archspan.nn.rounding import Part, scale_box
from archspan.parallel.boxes import Box
from archspan.quant.description import Quantization
from archspan.quant.formats import Quantized
from archspan.quant.packing import Layout, Packing


def is_packed(tensors: Tensors) -> bool:
    return any(name.endswith(".weight_scale") for name in tensors.shapes)


def packing_of(decoder: Decoder, dtype: torch.dtype | None = None) -> Packing:
    """transformers holds the scales of compressed-tensors in the model's dtype, so they are rounded to that."""
    quantization = cast(Quantization, decoder.quantization)
    own = (dtype or decoder.config.dtype) if quantization.flavor == "compressed-tensors" else None
    return Packing(quantization.scheme, quantization.flavor, own or torch.float32)


def packed_layout(decoder: Decoder, packing: Packing) -> Layout:
    layout = dict.fromkeys(_cache_names(decoder, packing).values(), (packing.number, packing.dtype))
    for module, box in decoder.quantized_matrices.items():
        layout |= {f"{module}.{last}": form for last, form in packing.layout(*box.shape).items()}
    return layout


class Unpacked:
    def __init__(self, files: Tensors, decoder: Decoder) -> None:
        self._files, self._packing = files, packing_of(decoder)
        self._caches = _cache_names(decoder, self._packing)
        self._pieces: dict[str, list[tuple[str, Box, Part | None]]] = defaultdict(list)
        parts: list[Part] = ["scales", "overall", *(("inputs",) if "inputs" in self._packing.names else ())]
        for module, matrix in decoder.quantized_matrices.items():
            self._pieces[matrix.name].append((module, matrix, None))
            for part in parts:
                box = scale_box(matrix, part, self._packing.scheme)
                self._pieces[box.name].append((module, box, part))
        self._layout = packed_layout(decoder, self._packing)
        self.shapes: Mapping[str, tuple[int, ...]] = (
            {name: shape for name, shape in files.shapes.items() if name not in self._layout}
            | {name: pieces[0][1].whole for name, pieces in self._pieces.items()}
            | dict.fromkeys(self._caches, (1, 1))
        )

    def check(self) -> None:
        """That the files have what their config says. Without a scale of its own, a cache has 1."""
        for name, (shape, _) in self._layout.items():
            stored = self._files.shapes.get(name)
            if stored is None and name not in self._caches.values():
                raise InputError(f"model.path has no tensor {name}, which its quantization_config asks for.")
            if stored is not None and Box.all_of(name, stored).shape != Box.all_of(name, shape).shape:
                raise InputError(f"model.path has {name} as {stored}, but its quantization_config makes it {shape}.")

    def read(self, box: Box, device: torch.device = CPU) -> Tensor:
        if stored := self._caches.get(box.name):
            found = stored in self._files.shapes
            return self._rows(device, "", stored, range(1)).float() if found else torch.ones(1, 1, device=device)
        if box.name not in self._pieces:
            return self._files.read(box, device)
        return torch.cat([*self._each(box, device)])[:, box.columns.start : box.columns.stop]

    def _each(self, box: Box, device: torch.device) -> Iterator[Tensor]:
        for module, piece, part in self._pieces[box.name]:
            if common := piece.common(box).rows:
                read = partial(self._rows, device, f"{module}.")
                rows = range(common.start - piece.rows.start, common.stop - piece.rows.start)
                if part is None:
                    yield self._packing.values(read, rows)
                elif part not in self._packing.names:
                    yield torch.ones(len(rows), 1, device=device)
                else:
                    scales = read(self._packing.names[part], rows).float().expand(len(rows), -1)
                    scales = scales.clamp(min=1e-20) if part == "scales" else self._packing.inverted(scales)
                    if not (scales.isfinite() & (scales > 0)).all():
                        raise InputError(
                            f"model.path: {module}.{self._packing.names[part]} is not a positive number, as happens "
                            "where calibration missed an expert. Quantize the original model again."
                        )
                    yield scales

    def _rows(self, device: torch.device, prefix: str, name: str, rows: range) -> Tensor:
        box = Box.all_of(prefix + name, self._files.shapes[prefix + name])
        return self._files.read(box if len(box.rows) == 1 else box.with_rows(rows.start, rows.stop), device)


class Rounded:
    """A quantization-aware run's weights, as its layers compute with them: cast to `dtype`, and then rounded."""

    def __init__(self, source: Tensors, decoder: Decoder, dtype: torch.dtype) -> None:
        self._source, self._packing, self._dtype, self.shapes = source, packing_of(decoder), dtype, source.shapes

    def read(self, box: Box, device: torch.device = CPU) -> Tensor:
        if f"{box.name}:scales" not in self.shapes:
            return self._source.read(box, device)
        rows = Box.all_of(box.name, box.whole).with_rows(box.rows.start, box.rows.stop)
        matrix = _quantized(self._source, rows, self._packing, device, self._dtype)
        return matrix.values()[:, box.columns.start : box.columns.stop]


class Packed:
    """Only the quantized matrices and the caches' scales."""

    def __init__(self, unpacked: Tensors, decoder: Decoder, packing: Packing) -> None:
        self._source, self._packing, self._matrices = unpacked, packing, decoder.quantized_matrices
        self._caches = {stored: name for name, stored in _cache_names(decoder, packing).items()}
        self._of_module = lru_cache(1)(self._pack)
        layout = packed_layout(decoder, packing)
        self.shapes: Mapping[str, tuple[int, ...]] = {name: shape for name, (shape, _) in layout.items()}
        self.dtypes = {name: dtype for name, (_, dtype) in layout.items()}

    def read(self, box: Box, device: torch.device = CPU) -> Tensor:
        if box.name in self._caches:
            return self._source.read(Box.all_of(self._caches[box.name], (1, 1)), device)
        module, _, last = box.name.rpartition(".")
        return Given({box.name: self._of_module(module)[last]}).read(box, device)

    def _pack(self, module: str) -> dict[str, Tensor]:
        box, inputs = self._matrices[module], None
        if "inputs" in self._packing.names:
            inputs = self._source.read(scale_box(box.with_rows(0, 1), "inputs", self._packing.scheme))
        return self._packing.packed(_quantized(self._source, box, self._packing, CPU, torch.float32), inputs)


def _quantized(source: Tensors, rows: Box, packing: Packing, device: torch.device, dtype: torch.dtype) -> Quantized:
    scales, overall = (source.read(scale_box(rows, part, packing.scheme), device) for part in ("scales", "overall"))
    return Quantized.of(source.read(rows, device).to(dtype), scales, overall, packing.scheme.grid)


def _cache_names(decoder: Decoder, packing: Packing) -> dict[str, str]:
    """From unpacked to packed."""
    return {f"{name}:{kind}": packing.cache_name(name, kind) for name in decoder.rounded_caches for kind in "kv"}
