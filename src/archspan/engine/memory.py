"""How much memory a rank takes, and the defaults that follow from it."""

import math
import operator
import resource
import sys
from typing import NamedTuple

import torch

from archspan.config.load import updated
from archspan.config.rules import Placement
from archspan.config.schema import Settings
from archspan.models import Decoder
from archspan.models.eagle3 import Draft
from archspan.models.vision import Vision
from archspan.nn.block import FROZEN, Parts
from archspan.nn.layer import Layer

RESERVE = 7 * 2**30  # a chunk of logits, one layer's backward pass, CUDA's and NCCL's own, and fragments
ENOUGH_ROWS = {"cuda": 32768, "cpu": 4096}  # more in one pass gain nothing
FORWARD_ROWS = {"cuda": 16384, "cpu": 2048}  # likewise without a backward pass
SLOTS = {"cuda": 256, "cpu": 32}  # sequences that are generated at a time
MICROS_PER_STAGE = 4  # fewer leave a pipeline's bubble above a fifth
LONGEST_BF16_SUM = 128  # micro-batches; at 1,024 the later ones are rounded away, and a gradient is 10% short


class Needs(NamedTuple):
    """An estimate, in bytes, for the fullest rank."""

    state: float
    fp8_copy: float  # of the weights, in one orientation
    sequence: float  # the activations that each sequence of a micro-batch adds


def peak_bytes(device: torch.device) -> int:
    """Allocated on a GPU; resident on CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def capacity(device: torch.device) -> float:
    """The bytes to plan with. On CPU no choice is made by memory."""
    return torch.cuda.get_device_properties(device).total_memory - RESERVE if device.type == "cuda" else torch.inf


def gradient_dtype(settings: Settings, dp: int) -> torch.dtype:
    micros = settings.train.global_batch / (dp * (settings.train.micro_batch or 1))
    return torch.bfloat16 if settings.optimizer.state == "bf16" and micros <= LONGEST_BF16_SUM else torch.float32


def estimate(decoder: Decoder, placement: Placement, settings: Settings, teacher: Decoder | None = None) -> Needs:
    """From the models as they are declared, which takes no memory."""
    job = placement, settings
    needs = _draft_needs(decoder, *job) if isinstance(decoder, Draft) else _language_needs(decoder, *job)
    if decoder.vision is not None:
        encoder = _encoder_needs(decoder.vision, settings, 4 if settings.train.precision == "fp32" else 2)
        needs = Needs(*map(max if placement.layout.vision.ranks else operator.add, needs, encoder))
    if teacher is not None and not settings.teacher.states and (own := placement.of_teacher):
        precision = "fp32" if settings.train.precision == "fp32" else "bf16"
        frozen = {"model.freeze": [*FROZEN.frozen], "train.precision": precision, "train.recompute": "full"}
        taught = estimate(teacher, own, updated(settings, frozen))
        needs = Needs(*map(max if placement.layout.teacher.ranks else operator.add, needs, taught))
    return needs


def _language_needs(decoder: Decoder, placement: Placement, settings: Settings) -> Needs:
    layout, train, blocks = placement.layout, settings.train, decoder.blocks(FROZEN)
    fp8, size = train.precision == "fp8", 4 if train.precision == "fp32" else 2
    layers = [block for block in blocks if isinstance(block, Layer)]
    dense, experts = (
        sum(math.prod(w.local_shape) for layer in layers for w in layer.weights() if w.expert == expert)
        / (ways * layout.pp)
        for expert, ways in ((False, layout.tp), (True, layout.ep))
    )
    ends = {weight for block in (blocks[0], blocks[-1]) for weight in block.weights()}
    tables = (sum if layout.pp == 1 else max)(math.prod(weight.local_shape) for weight in ends) / layout.tp
    matrices, released = dense + experts, layout.shard == "full" and placement.shards > 1
    shard = (dense + tables) / placement.shards + experts / placement.expert_shards

    if settings.lora or "language" in settings.frozen:  # in FP8, a frozen matrix is stored as its first copy
        whole, sharded = size * (1 - fp8 * matrices / (matrices + tables)), 0.0
    else:
        state = 4 if settings.optimizer.state == "fp32" else 2
        whole, sharded = size + gradient_dtype(settings, placement.dp).itemsize, (2 + (state != size)) * state
        whole += (size + 0.25) * bool(decoder.quantization)  # the rounded copy, and its scales
    held = whole * (matrices + tables) + sharded * shard
    if released:  # one table and its gradient, and two layers, are whole at a time
        held = (size + 4) * (tables + 2 * matrices * layout.pp / len(layers)) + (whole + sharded) * shard

    each = [layer.kept(size, 1 if fp8 else size, layout.tp) for layer in layers]
    per_row = {
        "none": sum(map(sum, each)),
        "selective": sum(kept.needed for kept in each),
        "full": len(layers) * size * placement.model.hidden + max(map(sum, each)),
    }
    in_flight = 1 + (layout.vp > 1) / layout.vp  # the first stage holds a model's worth of layers
    sequence = per_row[train.recompute] * in_flight * settings.data.seq_len / (layout.tp * layout.cp)
    rounds_inputs = decoder.quantization and decoder.quantization.scheme.inputs
    return Needs(held, matrices * (fp8 and not released), sequence * (1.5 if rounds_inputs else 1))


def _draft_needs(decoder: Draft, placement: Placement, settings: Settings) -> Needs:
    """As if its state were not sharded. It has the target's embedding and head beside its own weights."""
    sizes, ways, size = decoder.sizes, placement.layout.tp, 4 if settings.train.precision == "fp32" else 2
    own = sum(math.prod(weight.local_shape) for weight in decoder.every_weight())
    row = 12 * sizes.hidden + 4 * sizes.heads * sizes.head_dim + 3 * sizes.mlps["intermediate_size"]
    sequence = size * row * settings.draft.unroll * settings.data.seq_len / (ways * placement.layout.cp)
    sequence += size * decoder.words * settings.data.seq_len / (ways * placement.layout.cp)  # the target's logits
    return Needs((20 * own + size * sizes.vocabulary * sizes.hidden) / ways, own / ways, sequence)


def _encoder_needs(vision: Vision, settings: Settings, size: int) -> Needs:
    """As if a sequence were all images, and the state were not sharded."""
    blocks, layout = vision.blocks(Parts(frozen=settings.frozen)), settings.layout.vision
    learning = 18 if settings.optimizer.state == "fp32" else 8
    weights = (weight for block in blocks for weight in block.weights())
    state = sum(math.prod(weight.local_shape) * (learning if weight.requires_grad else size) for weight in weights)
    each = [sum(block.kept(size, size, layout.tp)) for block in blocks if isinstance(block, Layer)] or [0]
    at_once = max(each) if "vision" in settings.frozen or settings.train.recompute == "full" else sum(each)
    rows = settings.data.seq_len * vision.tiling.rows / vision.tokens_per_tile
    return Needs(state / (layout.tp * layout.pp), 0, at_once * rows / layout.tp)


def default_micro_batch(
    decoder: Decoder, placement: Placement, settings: Settings, device: torch.device, teacher: Decoder | None = None
) -> int:
    """For the fewest passes that are of use and that fit, with a tenth to spare."""
    layout, needs = placement.layout, estimate(decoder, placement, settings, teacher)
    share = -(-settings.train.global_batch // placement.dp)
    limits = (
        share / (MICROS_PER_STAGE * layout.pp if layout.pp > 1 else 1),
        ENOUGH_ROWS[device.type] * layout.tp * layout.cp / settings.data.seq_len,
        (capacity(device) - needs.state - 2 * needs.fp8_copy) / (1.1 * needs.sequence),
    )
    passes = -(-share // max(1, int(min(limits))))
    return -(-share // passes)  # the smallest that takes no more passes


def default_fp8_copies(needs: Needs, settings: Settings, device: torch.device) -> int:
    spare = capacity(device) - needs.state - (settings.train.micro_batch or 1) * needs.sequence
    return next((copies for copies in (2, 1) if copies * needs.fp8_copy <= spare), 0)


def default_slots(decoder: Decoder, positions: int, drafted: int, dtype: torch.dtype, device: torch.device) -> int:
    """The sequences to generate at a time, once the weights are loaded. Every layer is taken to be of both kinds."""
    if device.type != "cuda":
        return SLOTS["cpu"]
    sizes, mamba = decoder.sizes, decoder.sizes.mamba
    state = 4 * mamba.heads * mamba.head_dim * mamba.state * (drafted + 2) if mamba else 0
    slot = (sizes.layers + 1) * (2 * dtype.itemsize * positions * sizes.kv_heads * sizes.head_dim + state)
    slot += 16 * sizes.vocabulary * (drafted + 1)
    return max(1, min(SLOTS["cuda"], int((capacity(device) - torch.cuda.memory_allocated(device)) / slot)))
