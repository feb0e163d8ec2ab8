"""Random bits as a hash of a key and an element's place in its whole matrix, so that no layout can change them."""

from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

# The multipliers of Chris Wellons's public-domain `lowbias32` integer hash, as signed numbers.
FIRST, SECOND = 0x7FEB352D, 0x846CA68B - 2**32


class Noise(NamedTuple):
    """The bits of some blocks of one shape, one below another."""

    keys: Tensor  # [blocks, 2] int32, from `block_keys`
    step: int = 0  # from `step_key`; 0 for the values that weights start with

    def bits(self, rows: int, columns: int) -> Tensor:
        """[rows, columns] int32, for all the blocks."""
        row = torch.arange(rows // len(self.keys), dtype=torch.int32, device=self.keys.device) + self.keys[:, :1]
        column = torch.arange(columns, dtype=torch.int32, device=self.keys.device) + self.keys[:, 1:]
        return _mix(_mix(row)[:, :, None] ^ (_mix(column)[:, None] ^ self.step)).view(rows, columns)

    def normal(self, rows: int, columns: int) -> Tensor:
        odd = (self.bits(rows, columns) >> 7) | 1  # symmetric about zero, and exact in fp32
        return odd.float().mul_(2.0**-24).erfinv_().mul_(2**0.5)


def block_keys(key: str, first_row: int, first_column: int) -> tuple[int, int]:
    """Of a block of the matrix that `key` names."""
    digest = xxhash.xxh3_64_intdigest(key.encode())
    return _signed((digest >> 32) + first_row), _signed(digest + first_column)


def step_key(step: int) -> int:
    return _signed(xxhash.xxh32_intdigest(str(step).encode()))


def round_stochastically(values: Tensor, bits: Tensor) -> Tensor:
    """fp32 to bf16, right on average, by the low 16 of `bits`."""
    return ((values.view(torch.int32) + (bits & 0xFFFF)) & -0x10000).view(torch.float32).bfloat16()


def _mix(x: Tensor) -> Tensor:
    x = (x ^ ((x >> 16) & 0xFFFF)).mul_(FIRST)
    x = x.bitwise_xor_((x >> 15) & 0x1FFFF).mul_(SECOND)
    return x.bitwise_xor_((x >> 16) & 0xFFFF)


def _signed(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31
