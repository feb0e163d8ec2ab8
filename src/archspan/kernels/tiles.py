"""The arithmetic of a launch. Triton's own `cdiv` and `next_power_of_2` are slow to call from the host."""


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def row_tile(width: int, elements: int, per_thread: int) -> dict[str, int]:
    """A launch in which a program holds whole rows: several narrow ones, or one wide one."""
    block = power_of_two(width)
    rows = max(1, elements // block)
    return {"ROWS": rows, "BLOCK": block, "num_warps": min(32, max(1, rows * block // (32 * per_thread)))}
