"""A quantized matrix to the tensors that a flavor stores it as, and back."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from archspan.config.quantize import Flavor
from archspan.quant.formats import Quantized, Scheme, scaled

FP4_SIZES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
E4M3 = torch.float8_e4m3fn

Layout = dict[str, tuple[tuple[int, ...], torch.dtype]]
Read = Callable[[str, range], Tensor]  # rows of the tensor with this last name, or all that it has of them


@dataclass(frozen=True)
class Packing:
    scheme: Scheme
    flavor: Flavor
    dtype: torch.dtype = torch.float32  # of the scales that could have any

    @cached_property
    def names(self) -> dict[str, str]:
        """The last name of each tensor, by what it holds."""
        scheme, modelopt = self.scheme, self.flavor == "modelopt"
        names = {"codes": "weight" if modelopt or scheme.format == "fp8" else "weight_packed", "scales": "weight_scale"}
        if scheme.two_level:
            names["overall"] = "weight_scale_2" if modelopt else "weight_global_scale"
        if scheme.inputs == "static":
            names["inputs"] = "input_global_scale" if self._inverts else "input_scale"
        return names | ({"shape": "weight_shape"} if scheme.format == "int4" and not modelopt else {})

    @property
    def number(self) -> tuple[int, ...]:
        """The shape of a single one."""
        return () if self.flavor == "modelopt" else (1,)

    def layout(self, rows: int, columns: int) -> Layout:
        scheme, modelopt = self.scheme, self.flavor == "modelopt"
        codes = {
            "nvfp4": ((rows, columns // 2), torch.uint8),
            "fp8": ((rows, columns), E4M3),
            "int4": ((rows // 2, columns), torch.uint8) if modelopt else ((rows, columns // 8), torch.int32),
        }
        scales = {"matrix": self.number, "row": (rows,) if modelopt else (rows, 1)}
        layout: Layout = {
            "codes": codes[scheme.format],
            "scales": (
                scales.get(str(scheme.group), (rows, scheme.groups(columns))),
                E4M3 if scheme.two_level else self.dtype,
            ),
            "overall": (self.number, torch.float32),
            "inputs": (self.number, torch.float32 if scheme.two_level else self.dtype),
            "shape": ((2,), torch.int64),
        }
        return {name: layout[part] for part, name in self.names.items()}

    def packed(self, matrix: Quantized, input_scale: Tensor | None) -> dict[str, Tensor]:
        parts = {
            "codes": self._bytes(matrix.codes.contiguous()),
            "scales": matrix.scales[0] if self.scheme.group == "matrix" else matrix.scales,
            "overall": self.inverted(matrix.overall[0]),
            "inputs": matrix.overall[0] if input_scale is None else self.inverted(input_scale),
            "shape": torch.tensor(matrix.codes.shape),
        }
        layout = self.layout(*matrix.codes.shape)
        return {
            name: parts[part].reshape(layout[name][0]).to("cpu", layout[name][1], copy=True).contiguous()
            for part, name in self.names.items()
        }

    def values(self, read: Read, rows: range) -> Tensor:
        """Of those rows, in fp32, by the arithmetic of the flavor's own library."""
        steps = read(self.names["scales"], rows).float()
        if self.scheme.two_level:
            overall = read(self.names["overall"], rows).float()
            steps = steps / overall if self._inverts else steps * overall
        return scaled(self._codes(read, rows), steps)

    def inverted(self, overall: Tensor) -> Tensor:
        """An overall scale as it is stored, or the other way round."""
        return overall.reciprocal() if self._inverts else overall

    def cache_name(self, attention: str, kind: str) -> str:
        """Of the scale of `k` or of `v`."""
        return f"{attention}.{kind}_proj.{kind}_scale" if self.flavor == "modelopt" else f"{attention}.{kind}_scale"

    @property
    def _inverts(self) -> bool:
        return self.scheme.two_level and self.flavor == "compressed-tensors"

    def _bytes(self, codes: Tensor) -> Tensor:
        """Two codes of four bits share a byte, the first in its low half. ModelOpt pairs the rows of INT4."""
        if self.scheme.format == "fp8":
            return codes.to(E4M3)
        if self.scheme.format == "nvfp4":
            doubled = (2 * codes.abs()).byte()  # 0 to 4 are their own places in FP4_SIZES, and 6, 8 and 12 follow
            sizes = doubled.minimum(doubled // 2 + 2).clamp_(max=7)
            halves = sizes | codes.signbit().byte() << 3
        elif self.flavor == "modelopt":
            halves = (codes.char() & 15).byte()
            return halves[::2] | halves[1::2] << 4
        else:
            halves = (codes + 8).byte()
        pairs = halves[:, ::2] | halves[:, 1::2] << 4
        return pairs if self.scheme.format == "nvfp4" else pairs.view(torch.int32)

    def _codes(self, read: Read, rows: range) -> Tensor:
        name = self.names["codes"]
        if self.scheme.format == "fp8":
            return read(name, rows).float()
        if self.scheme.format == "int4" and self.flavor == "modelopt":
            pairs = read(name, range(rows.start // 2, (rows.stop + 1) // 2))
            halves = torch.stack([pairs & 15, pairs >> 4], 1).flatten(0, 1)[rows.start % 2 :][: len(rows)]
            return (halves ^ 8).float() - 8
        pairs = read(name, rows).view(torch.uint8)
        halves = torch.stack([pairs & 15, pairs >> 4], 2).flatten(1)
        if self.scheme.format == "int4":
            return halves.float() - 8
        sizes = torch.tensor(FP4_SIZES, device=halves.device)
        return torch.cat([sizes, -sizes])[halves.int()]
