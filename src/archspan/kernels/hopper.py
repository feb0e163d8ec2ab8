"""What the kernels for Hopper share. They are in Gluon, Triton's dialect with explicit layouts and barriers.

A program has one warp that only starts copies from memory, and two groups of four warps that compute. The groups drift
apart, so one's arithmetic hides behind the other's products. Tiles pass between them through rings in shared memory.
"""

from functools import cache
from typing import Any, TypeAlias

import torch
from torch import Tensor
from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

Ring: TypeAlias = gl.tuple  # slots in shared memory; a barrier for each that says it is full; one that says it is empty
Shared: TypeAlias = gl.shared_memory_descriptor
Tiled: TypeAlias = tma.tensor_descriptor

barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # Triton 3.7 renamed it


@cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 132


def tiled(x: Tensor, rows: int, columns: int, swizzle: int = 128) -> TensorDescriptor:
    """`x` as a matrix that is copied in tiles. What lies outside it reads as zero, and is not written."""
    layout = swizzled(swizzle, 8 * x.element_size())
    return TensorDescriptor(x, [len(x), x.numel() // len(x)], [x.stride(0), 1], [rows, columns], layout)


def aligned(matrix: Tensor) -> Tensor:
    """Contiguous, and widened with zeros to rows of whole 16 bytes, as `tiled` needs."""
    missing = -matrix.shape[1] % (16 // matrix.element_size())
    return (torch.nn.functional.pad(matrix, (0, missing)) if missing else matrix).contiguous()


def flat(x: Tensor, length: int) -> TensorDescriptor:
    """`x` as a vector that is copied in runs."""
    return TensorDescriptor(x, [x.numel()], [1], [length], swizzled(0, 8 * x.element_size(), 1))


swizzled = cache(gl.NVMMASharedLayout)


@gluon.constexpr_function
def product_layout(columns: int, bits: int = 16) -> gl.NVMMADistributedLayout:
    """Of a group's [64, columns] sums, for operands of so many bits."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // bits])


@builtin
def add_to_global(target: Tiled, at: list[gl.tensor], tile: Shared, _semantic: Any = None) -> None:
    """Like `tma.async_copy_shared_to_global`, but it adds. Gluon has the operation, and no name for it."""
    coordinates = _semantic._convert_to_ir_values(at, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, target.handle, coordinates, tile.handle)


@gluon.jit
def slots_for(source: Tiled, COUNT: gl.constexpr) -> Shared:
    return gl.allocate_shared_memory(source.dtype, [COUNT] + source.block_type.shape, source.layout)  # noqa: RUF005


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> Shared:
    made = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(made.index(index), ARRIVALS)
    return made


@gluon.jit
def arrive(at: Shared) -> None:
    """Once for the whole group, after all its warps have got here."""
    barrier()
    mbarrier.arrive(at)


@gluon.jit
def claim(ring: Ring, count: gl.tensor, BYTES: gl.constexpr) -> tuple[gl.tensor, Shared]:
    """Waits for room for the ring's `count`th filling. Gives its slot, and the barrier that the copies report to."""
    _, full, empty = ring
    slot = count % full.shape[0]
    mbarrier.wait(empty.index(slot), (count // full.shape[0] & 1) ^ 1)
    mbarrier.expect(full.index(slot), BYTES)
    return slot, full.index(slot)


@gluon.jit
def take(ring: Ring, count: gl.tensor) -> gl.tensor:
    """Waits for the `count`th filling, and gives its slot."""
    _, full, _ = ring
    mbarrier.wait(full.index(count % full.shape[0]), count // full.shape[0] & 1)
    return count % full.shape[0]


@gluon.jit
def free(ring: Ring, count: gl.tensor) -> None:
    _, _, empty = ring
    arrive(empty.index(count % empty.shape[0]))
