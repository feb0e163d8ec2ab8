"""The Triton twins of `scan.py`.

Only `_carry` goes through the chunks in order, with a head's state in registers. It leaves the state that enters each
chunk, in the inputs' dtype. The other kernels take one chunk and one group each and loop over the group's heads, so the
products of B and C are made once and their gradients are summed in registers. Nothing [Q, Q] is stored for a head.

The gradient of x is the same scan going `BACK`: y's gradient takes the place of x, and B and C change places.

Within a chunk, row s writes and row t reads. BP and BS are P and S, padded.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from archspan.kernels.scan import ScanShape
from archspan.kernels.tiles import blocks, power_of_two

CHUNK = {"Q": 128}
STEPS = {"HEADS": 16, "num_warps": 8}
CARRY = {"PART": 64, "STAGES": 4, "num_warps": 4}
MIX = {"STAGES": 3, "num_warps": 8}
MIX_BACK = {"STAGES": 3, "num_warps": 8}
SCORES_BACK = {"STAGES": 3, "num_warps": 8}
KEYS_BACK = {"STAGES": 3, "num_warps": 8}
# There is room for neither long chunks nor loading ahead with a larger state, with less shared memory (an A100), or in
# fp32, whose products run on ordinary cores.
LARGEST_STATE = 64 * 128
CRAMPED = {"Q": 32, "STAGES": 1, "maxnreg": 255}

# The fields of `decays` [chunks, N, 5, Q].
_STEP = tl.constexpr(0)
_READER = tl.constexpr(1)  # t reads 2 ** (reader[t] - writer[s]) of what s wrote, if they are in one document
_WRITER = tl.constexpr(2)
_ENTER = tl.constexpr(3)  # the share of the entering state that is left at t
_LEAVE = tl.constexpr(4)  # the share of what s wrote that leaves the chunk. Like `writer`, it includes the step

# The fields of `terms` [chunks, N, 7, Q]: the gradients of the logarithms of factors, and that of `skip`.
_READ = tl.constexpr(0)  # of what t reads from earlier rows of the chunk
_WRITTEN = tl.constexpr(1)  # of what s writes for later rows of the chunk
_OWN = tl.constexpr(2)  # of what a row reads from itself
_ENTERED = tl.constexpr(3)  # of `enter`, but still to be multiplied by it
_PASSED = tl.constexpr(4)  # likewise, for the state that passes through the whole chunk: one number
_LEFT = tl.constexpr(5)  # of `leave`
_SKIPPED = tl.constexpr(6)

_TINY = tl.constexpr(1e-30)  # stands in for a step of zero


@cache
def _has_room() -> bool:
    return triton.knobs.runtime.interpret or triton.runtime.driver.active.get_current_target().arch // 10 in (9, 10)


def _launch(xbc: Tensor, heads: int, shape: ScanShape, own: dict[str, int]) -> dict[str, int]:
    """The sizes and launch parameters of a kernel with products."""
    fp32 = xbc.dtype == torch.float32
    bp, bs = (max(16 if fp32 else 64, power_of_two(size)) for size in (shape.head_dim, shape.state_size))
    sizes = {"N": heads, "P": shape.head_dim, "G": shape.groups, "S": shape.state_size, "BP": bp, "BS": bs}
    cramped = fp32 or bp * bs > LARGEST_STATE or not _has_room()
    return sizes | CHUNK | own | (CRAMPED if cramped else {})


@triton.jit
def _chunk_tile(
    matrix: tl.tensor, chunk: tl.tensor, place: tl.tensor, column: tl.tensor, rows: int,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, Q: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Pointers into a chunk's rows, and their mask. Only the chunk's own offset takes 64 bits."""
    inside = (place < rows - chunk.to(tl.int32) * Q) & (column < WIDTH)
    return matrix + chunk * Q * STRIDE + (place * STRIDE + column), inside


@triton.jit
def _load(
    matrix: tl.tensor, chunk: tl.tensor, rows: int,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, Q: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    place, column = tl.arange(0, Q)[:, None], tl.arange(0, BLOCK)[None, :]
    at, inside = _chunk_tile(matrix, chunk, place, column, rows, STRIDE, WIDTH, Q)
    return tl.load(at, inside, 0.0)


@triton.jit
def _store(
    matrix: tl.tensor, values: tl.tensor, chunk: tl.tensor, rows: int, STRIDE: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    place, column = tl.arange(0, values.shape[0])[:, None], tl.arange(0, values.shape[1])[None, :]
    at, inside = _chunk_tile(matrix, chunk, place, column, rows, STRIDE, WIDTH, values.shape[0])
    tl.store(at, values, inside)


@triton.jit
def _matrix(stack: tl.tensor, number: tl.tensor, DOWN: tl.constexpr, ACROSS: tl.constexpr) -> tl.tensor:
    return stack + number * (DOWN * ACROSS) + (tl.arange(0, DOWN)[:, None] * ACROSS + tl.arange(0, ACROSS)[None, :])


@triton.jit
def _field(decays: tl.tensor, number: tl.tensor, FIELD: tl.constexpr, Q: tl.constexpr) -> tl.tensor:
    return tl.load(decays + (number * 5 + FIELD) * Q + tl.arange(0, Q))


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


@triton.jit
def _documents(positions: tl.tensor, chunk: tl.tensor, rows: int, Q: tl.constexpr) -> tl.tensor:
    """How many documents have started in the chunk, up to each row."""
    row = chunk * Q + tl.arange(0, Q)
    return tl.cumsum((tl.load(positions + row, row < rows, 1) == 0).to(tl.int32), 0)


@triton.jit
def _power(exponent: tl.tensor) -> tl.tensor:
    """It stays finite for pairs of rows in the wrong order, so that a factor of zero masks them."""
    return tl.exp2(tl.minimum(exponent.to(tl.float32), 64.0))


@triton.jit
def _softplus(z: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(z))
    rounded = 1 + small
    return tl.maximum(z, 0.0) + (tl.log(rounded) + (small - (rounded - 1)) / rounded)  # puts back what the sum lost


@triton.jit(do_not_specialize=["positions", "rows"])
def _steps(
    dt: tl.tensor, dt_bias: tl.tensor, a_log: tl.tensor, positions: tl.tensor, decays: tl.tensor, rows: int,
    low: float, high: float, STRIDE: tl.constexpr, N: tl.constexpr, Q: tl.constexpr, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    chunk, place = tl.program_id(0).to(tl.int64), tl.arange(0, Q)[None, :]
    row, head = chunk * Q + place, tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    real, inside = head < N, (row < rows) & (head < N)
    z = tl.load(dt + row * STRIDE + head, inside, 0.0).to(tl.float32) + tl.load(dt_bias + head, real, 0.0)
    step = tl.where(inside, tl.clamp(_softplus(z), low, high, tl.PropagateNan.ALL), 0.0)
    rate = -1.4426950408889634 * tl.exp(tl.load(a_log + head, real, 0.0).to(tl.float32))  # in powers of two
    reader = tl.cumsum((rate * step).to(decays.dtype.element_ty), 1)
    whole = tl.sum(tl.where(place == Q - 1, reader, 0.0), 1, keep_dims=True)
    document = _documents(positions, chunk, rows, Q)
    first, last = (document == 0)[None, :], (document == tl.max(document))[None, :]
    decays += (chunk * N + head) * 5 * Q + place
    tl.store(decays + _STEP * Q, step, real)
    tl.store(decays + _READER * Q, reader, real)
    tl.store(decays + _WRITER * Q, reader - tl.log2(tl.maximum(step, _TINY)), real)
    tl.store(decays + _ENTER * Q, tl.where(first, _power(reader), 0.0), real)
    tl.store(decays + _LEAVE * Q, tl.where(last, _power(whole - reader) * step, 0.0), real)


@triton.jit(do_not_specialize=["rows"])
def _carry(
    values: tl.tensor, xbc: tl.tensor, decays: tl.tensor, first: tl.tensor, states: tl.tensor, last: tl.tensor,
    rows: int, BACK: tl.constexpr, N: tl.constexpr, P: tl.constexpr, G: tl.constexpr, S: tl.constexpr,
    BP: tl.constexpr, BS: tl.constexpr, Q: tl.constexpr, PART: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """A program has PART of the S columns of one head's state."""
    WIDTH: tl.constexpr = N * P + 2 * G * S
    head, chunks, place = tl.program_id(1), tl.cdiv(rows, Q), tl.arange(0, Q)
    down, across = tl.arange(0, BP)[:, None], tl.program_id(0) * PART + tl.arange(0, PART)[None, :]
    at, inside = (head * P + down) * S + across, (down < P) & (across < S)
    state = tl.load(first + at, inside, 0.0) if first is not None else tl.zeros([BP, PART], tl.float32)
    values, keys = values + head * P, xbc + N * P + (head // (N // G) + (G if BACK else 0)) * S
    for turn in tl.range(chunks, num_stages=STAGES):
        chunk = tl.cast(chunks - 1 - turn if BACK else turn, tl.int64)
        number = chunk * N + head
        tl.store(states + number * (BP * BS) + (down * BS + across), state)
        at_x, is_x = _chunk_tile(values, chunk, place[None, :], down, rows, N * P if BACK else WIDTH, P, Q)
        at_key, is_key = _chunk_tile(keys, chunk, place[:, None], across, rows, WIDTH, S, Q)
        share = _field(decays, number, _ENTER if BACK else _LEAVE, Q).to(tl.float32)
        passing = tl.load(decays + (number * 5 + _ENTER) * Q + Q - 1).to(tl.float32)
        state = _dot(tl.load(at_x, is_x, 0.0) * share[None, :], tl.load(at_key, is_key, 0.0), state * passing)
    if last is not None:
        tl.store(last + at, state, inside)


def _carried(
    values: Tensor, xbc: Tensor, decays: Tensor, first: Tensor | None, last: Tensor | None, shape: ScanShape, back: bool
) -> Tensor:
    """[chunks, N, BP, BS]: the state that enters each chunk; going back, the gradient of the one that leaves it."""
    chunks, heads = decays.shape[:2]
    launch = _launch(xbc, heads, shape, CARRY)
    launch["PART"] = min(launch["PART"], launch["BS"])
    states = xbc.new_empty(chunks, heads, launch["BP"], launch["BS"])
    _carry[(launch["BS"] // launch["PART"], heads)](values, xbc, decays, first, states, last, len(xbc), back, **launch)
    return states


@triton.jit(do_not_specialize=["positions", "rows"])
def _mix(
    values: tl.tensor, xbc: tl.tensor, skip: tl.tensor, positions: tl.tensor, decays: tl.tensor, states: tl.tensor,
    out: tl.tensor, terms: tl.tensor, rows: int, BACK: tl.constexpr, N: tl.constexpr, P: tl.constexpr, G: tl.constexpr,
    S: tl.constexpr, BP: tl.constexpr, BS: tl.constexpr, Q: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """y, from tiles [t, s]. Going back, the gradient of x, from tiles [s, t]."""
    WIDTH: tl.constexpr = N * P + 2 * G * S
    chunk, group = (tl.program_id(0) // G).to(tl.int64), tl.program_id(0) % G
    queries = _load(xbc + N * P + (group if BACK else G + group) * S, chunk, rows, WIDTH, S, Q, BS)
    keys = _load(xbc + N * P + (G + group if BACK else group) * S, chunk, rows, WIDTH, S, Q, BS)
    place, document = tl.arange(0, Q), _documents(positions, chunk, rows, Q)
    scores, lag = _dot(queries, keys.T), (place[:, None] - place[None, :]) * (-1 if BACK else 1)
    # What a row reads from itself never decays. It is kept apart, or its rounding would drown the decays' gradients.
    own = tl.sum(tl.where(lag == 0, scores, 0.0), 1)
    scores = tl.where((lag > 0) & (document[:, None] == document[None, :]), scores, 0.0)
    for member in tl.range(N // G, num_stages=STAGES):
        head = group * (N // G) + member
        number = chunk * N + head
        value = _load(values + head * P, chunk, rows, N * P if BACK else WIDTH, P, Q, BP)
        stepped = own * _field(decays, number, _STEP, Q).to(tl.float32)
        total = _dot(queries, tl.load(_matrix(states, number, BP, BS)).T)
        total *= _field(decays, number, _LEAVE if BACK else _ENTER, Q).to(tl.float32)[:, None]
        if BACK:
            x, sums = _load(xbc + head * P, chunk, rows, WIDTH, P, Q, BP).to(tl.float32), terms + number * 7 * Q + place
            left, skipped = tl.sum(x * total, 1), tl.sum(x * value, 1)
            tl.store(sums + _LEFT * Q, left)
            tl.store(sums + _OWN * Q, skipped * stepped)
            tl.store(sums + _SKIPPED * Q, skipped)
        total += (stepped + tl.load(skip + head))[:, None] * value
        reader, writer = _field(decays, number, _READER, Q), _field(decays, number, _WRITER, Q)
        decay = _power(reader[None, :] - writer[:, None] if BACK else reader[:, None] - writer[None, :])
        _store(out + head * P, _dot(scores * decay, value, total), chunk, rows, WIDTH if BACK else N * P, P)


def scan(
    xbc: Tensor, dt: Tensor, dt_bias: Tensor, a_log: Tensor, skip: Tensor, positions: Tensor,
    shape: ScanShape, state: Tensor | None,
) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:  # fmt: skip
    xbc, positions, (rows, heads) = xbc.contiguous(), positions.contiguous(), dt.shape
    launch = _launch(xbc, heads, shape, MIX)
    chunks = blocks(rows, launch["Q"])
    # Decays and their gradients are differences of long sums, which must have more digits than the result.
    precise = torch.float64 if xbc.dtype == torch.float32 else torch.float32
    decays = xbc.new_empty(chunks, heads, 5, launch["Q"], dtype=precise)
    _steps[(chunks, blocks(heads, STEPS["HEADS"]))](
        dt, dt_bias, a_log, positions, decays,
        rows, float(shape.dt_min), float(shape.dt_max), dt.stride(0), heads, launch["Q"], **STEPS,
    )  # fmt: skip
    y = xbc.new_empty(rows, heads * shape.head_dim)
    last = xbc.new_empty(heads, shape.head_dim, shape.state_size, dtype=torch.float32)
    states = _carried(xbc, xbc, decays, None if state is None else state.contiguous(), last, shape, back=False)
    _mix[(chunks * shape.groups,)](xbc, xbc, skip, positions, decays, states, y, None, rows, False, **launch)
    return y, last, (decays, states)


@triton.jit(do_not_specialize=["positions", "rows"])
def _scores_backward(
    grad: tl.tensor, xbc: tl.tensor, positions: tl.tensor, decays: tl.tensor, grad_scores: tl.tensor, terms: tl.tensor,
    rows: int, N: tl.constexpr, P: tl.constexpr, G: tl.constexpr, S: tl.constexpr,
    BP: tl.constexpr, BS: tl.constexpr, Q: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient [t, s] of a group's products of C and B."""
    WIDTH: tl.constexpr = N * P + 2 * G * S
    chunk, group = (tl.program_id(0) // G).to(tl.int64), tl.program_id(0) % G
    b = _load(xbc + N * P + group * S, chunk, rows, WIDTH, S, Q, BS)
    c = _load(xbc + N * P + (G + group) * S, chunk, rows, WIDTH, S, Q, BS)
    place, document = tl.arange(0, Q), _documents(positions, chunk, rows, Q)
    lag, together = place[:, None] - place[None, :], document[:, None] == document[None, :]
    scores = tl.where((lag > 0) & together, _dot(c, b.T), 0.0)
    total = tl.zeros([Q, Q], tl.float32)
    for member in tl.range(N // G, num_stages=STAGES):
        head = group * (N // G) + member
        number = chunk * N + head
        x = _load(xbc + head * P, chunk, rows, WIDTH, P, Q, BP)
        decay = _power(_field(decays, number, _READER, Q)[:, None] - _field(decays, number, _WRITER, Q)[None, :])
        pulled = _dot(_load(grad + head * P, chunk, rows, N * P, P, Q, BP), x.T) * decay
        total += pulled
        # Both sums are of the same numbers, since most of one has to cancel against the other.
        pairs, sums = (pulled * scores).to(terms.dtype.element_ty), terms + number * 7 * Q + place
        tl.store(sums + _READ * Q, tl.sum(pairs, 1))
        tl.store(sums + _WRITTEN * Q, tl.sum(pairs, 0))
    tl.store(_matrix(grad_scores, chunk * G + group, Q, Q), tl.where((lag >= 0) & together, total, 0.0))


@triton.jit(do_not_specialize=["rows"])
def _keys_backward(
    grad: tl.tensor, xbc: tl.tensor, decays: tl.tensor, states: tl.tensor, grad_states: tl.tensor,
    grad_scores: tl.tensor, grad_xbc: tl.tensor, terms: tl.tensor,
    rows: int, N: tl.constexpr, P: tl.constexpr, G: tl.constexpr, S: tl.constexpr,
    BP: tl.constexpr, BS: tl.constexpr, Q: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of B and C: through the states on either side of the chunk, and through their products."""
    WIDTH: tl.constexpr = N * P + 2 * G * S
    chunk, group = (tl.program_id(0) // G).to(tl.int64), tl.program_id(0) % G
    at_b, at_c = N * P + group * S, N * P + (G + group) * S
    c = _load(xbc + at_c, chunk, rows, WIDTH, S, Q, BS)
    grad_b, grad_c = tl.zeros([Q, BS], tl.float32), tl.zeros([Q, BS], tl.float32)
    for member in tl.range(N // G, num_stages=STAGES):
        head = group * (N // G) + member
        number = chunk * N + head
        state, grad_state = tl.load(_matrix(states, number, BP, BS)), tl.load(_matrix(grad_states, number, BP, BS))
        tl.store(terms + (number * 7 + _PASSED) * Q, tl.sum(state.to(tl.float32) * grad_state))
        x = _load(xbc + head * P, chunk, rows, WIDTH, P, Q, BP)
        upstream = _load(grad + head * P, chunk, rows, N * P, P, Q, BP)
        grad_b = _dot(x * _field(decays, number, _LEAVE, Q).to(tl.float32)[:, None], grad_state, grad_b)
        grad_c = _dot(upstream * _field(decays, number, _ENTER, Q).to(tl.float32)[:, None], state, grad_c)
        # This product comes last, so that waiting for it also waits for those two. On Hopper, Triton may otherwise
        # load the next states over a tile that they are still reading, because it has a second use above.
        tl.store(terms + (number * 7 + _ENTERED) * Q + tl.arange(0, Q), tl.sum(_dot(c, state.T) * upstream, 1))
    b = _load(xbc + at_b, chunk, rows, WIDTH, S, Q, BS)
    pulled = tl.load(_matrix(grad_scores, chunk * G + group, Q, Q))
    _store(grad_xbc + at_b, _dot(pulled.T, c, grad_b), chunk, rows, WIDTH, S)
    _store(grad_xbc + at_c, _dot(pulled, b, grad_c), chunk, rows, WIDTH, S)


@triton.jit(do_not_specialize=["rows"])
def _steps_backward(
    dt: tl.tensor, dt_bias: tl.tensor, a_log: tl.tensor, decays: tl.tensor, terms: tl.tensor,
    grad_dt: tl.tensor, partials: tl.tensor, rows: int,
    low: float, high: float, STRIDE: tl.constexpr, N: tl.constexpr, Q: tl.constexpr, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    chunk, place = tl.program_id(0).to(tl.int64), tl.arange(0, Q)[None, :]
    row, head = chunk * Q + place, tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    real, inside = head < N, (row < rows) & (head < N)
    decays += (chunk * N + head) * 5 * Q + place
    terms += (chunk * N + head) * 7 * Q
    passed = tl.where(place == Q - 1, tl.load(terms + _PASSED * Q, real, 0.0), 0.0)
    terms += place
    written, left = tl.load(terms + _WRITTEN * Q, real, 0.0), tl.load(terms + _LEFT * Q, real, 0.0)
    entered = tl.load(decays + _ENTER * Q, real, 0.0) * (tl.load(terms + _ENTERED * Q, real, 0.0) + passed)
    # A row's decay acts on what is read from that row on, less what is written from it on, and on what those before
    # it leave.
    onward = entered + tl.load(terms + _READ * Q, real, 0.0) - written
    change = left - onward
    grad_log_decay = (tl.sum(onward, 1, keep_dims=True) + (tl.cumsum(change, 1) - change)).to(tl.float32)
    step = tl.load(decays + _STEP * Q, real, 0.0).to(tl.float32)
    grad_a_log = -tl.exp(tl.load(a_log + head, real, 0.0).to(tl.float32)) * step * grad_log_decay
    grad_log_step = grad_a_log + written + left + tl.load(terms + _OWN * Q, real, 0.0)

    z = tl.load(dt + row * STRIDE + head, inside, 0.0).to(tl.float32) + tl.load(dt_bias + head, real, 0.0)
    free = inside & (_softplus(z) >= low) & (_softplus(z) <= high)
    grad_z = tl.where(free, grad_log_step * (tl.sigmoid(z) / tl.maximum(step, _TINY)), 0.0)
    tl.store(grad_dt + row * N + head, grad_z, inside)
    partials += chunk * 3 * N + head
    tl.store(partials, tl.sum(grad_z, 1, keep_dims=True), real)
    tl.store(partials + N, tl.sum(grad_a_log, 1, keep_dims=True), real)
    tl.store(partials + 2 * N, tl.sum(tl.load(terms + _SKIPPED * Q, real, 0.0), 1, keep_dims=True), real)


def scan_backward(
    grad: Tensor, xbc: Tensor, dt: Tensor, dt_bias: Tensor, a_log: Tensor, skip: Tensor, positions: Tensor,
    shape: ScanShape, kept: tuple[Tensor, ...],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    grad, xbc, positions, (decays, states) = grad.contiguous(), xbc.contiguous(), positions.contiguous(), kept
    rows, (chunks, heads, _, length) = len(xbc), decays.shape
    grad_states = _carried(grad, xbc, decays, None, None, shape, back=True)
    grad_xbc, grad_scores = torch.empty_like(xbc), xbc.new_empty(chunks * shape.groups, length, length)
    terms, grid = decays.new_empty(chunks, heads, 7, length), (len(grad_scores),)
    mix, scores, keys = (_launch(xbc, heads, shape, own) for own in (MIX_BACK, SCORES_BACK, KEYS_BACK))
    _mix[grid](grad, xbc, skip, positions, decays, grad_states, grad_xbc, terms, rows, True, **mix)
    _scores_backward[grid](grad, xbc, positions, decays, grad_scores, terms, rows, **scores)
    _keys_backward[grid](grad, xbc, decays, states, grad_states, grad_scores, grad_xbc, terms, rows, **keys)
    grad_dt, partials = dt.new_empty(rows, heads), dt.new_empty(chunks, 3, heads, dtype=torch.float32)
    _steps_backward[(chunks, blocks(heads, STEPS["HEADS"]))](
        dt, dt_bias, a_log, decays, terms, grad_dt, partials,
        rows, float(shape.dt_min), float(shape.dt_max), dt.stride(0), heads, length, **STEPS,
    )  # fmt: skip
    grad_dt_bias, grad_a_log, grad_skip = partials.sum(0)
    return grad_xbc, grad_dt, grad_dt_bias, grad_a_log, grad_skip
