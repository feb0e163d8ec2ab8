"""The rules that a layout must meet, each by name. They run before any process starts."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from archspan.config.schema import LayoutSettings, TeacherLayoutSettings, VisionLayoutSettings


class MambaSizes(NamedTuple):
    heads: int
    head_dim: int
    groups: int  # of heads that share B and C
    state: int
    taps: int  # of the convolution


class EncoderSizes(NamedTuple):
    layers: int
    heads: int
    mlp: int
    projector: int  # the widths that tp splits


@dataclass(frozen=True)
class Sizes:
    """What the rules need to know about a model."""

    layers: int
    hidden: int
    mlps: Mapping[str, int]  # the inner widths that tp splits, by their fields in the config
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    experts: int = 0
    expert_width: int = 0
    mamba: MambaSizes | None = None
    encoder: EncoderSizes | None = None
    scale_group: int = 1  # the columns of a quantized matrix that share a scale


@dataclass(frozen=True)
class Placement:
    """A model, a layout and the ranks that they are to run on."""

    model: Sizes
    layout: LayoutSettings
    ranks: int
    per_node: int
    fp8: bool = False
    teacher: Sizes | None = None

    @property
    def language_ranks(self) -> int:
        """The first ones."""
        return self.ranks - (self.layout.vision.ranks or 0) - (self.layout.teacher.ranks or 0)

    @property
    def vision_ranks(self) -> int:
        """If they are its own, the last ones."""
        return self.layout.vision.ranks or self.language_ranks

    @cached_property
    def of_teacher(self) -> "Placement | None":
        """Ranks of its own come after the language model's."""
        if self.teacher is None:
            return None
        layout, given = self.layout, self.layout.teacher.model_dump(exclude_none=True)
        ranks = given.pop("ranks", self.language_ranks)
        own = Placement(self.teacher, LayoutSettings(**given, shard=layout.shard), ranks, self.per_node)
        alike = {
            "tp": layout.tp,
            "pp": layout.pp,
            "cp": layout.cp,
            "ep": math.gcd(layout.ep, self.teacher.experts or 1),
        }
        following = replace(own, layout=own.layout.model_copy(update=alike))
        return following if layout.teacher == TeacherLayoutSettings() and not broken_rule(following) else own

    @property
    def dp(self) -> int:
        return self.language_ranks // (self.layout.tp * self.layout.cp * self.layout.pp)

    @property
    def shards(self) -> int:
        """The ranks that share one copy of the state."""
        within, holders = self.layout.shard_within, self.dp * self.layout.cp
        if within == "node":
            # Groups of this size never straddle two nodes, wherever a pipeline stage begins.
            in_a_node = 1 if self.per_node % self.layout.tp else self.per_node // self.layout.tp
            return math.gcd(holders, in_a_node)
        return holders if within == "job" else within


def teacher_has_a_layout(p: Placement) -> str | None:
    if (teacher := p.of_teacher) is None:
        return None if p.layout.teacher == TeacherLayoutSettings() else "layout.teacher is set, but there is no teacher"
    if p.layout.teacher.ranks and p.language_ranks < 1:
        return f"layout.teacher.ranks = {teacher.ranks} leaves the language model none of ranks = {p.ranks}"
    why = teacher.ranks > 0 and next(filter(None, (rule(teacher) for rule in RULES)), None)
    return why.replace("layout.", "layout.teacher.").replace("model's", "teacher's") if why else None


def encoder_has_its_ranks(p: Placement) -> str | None:
    vision = p.layout.vision
    if p.model.encoder is None and vision != VisionLayoutSettings():
        return "layout.vision is set, but the model has no image encoder"
    if p.language_ranks < 1:
        return f"layout.vision.ranks = {vision.ranks} leaves the language model none of ranks = {p.ranks}"
    if p.vision_ranks % (vision.tp * vision.pp):
        sizes = f"layout.vision.tp x layout.vision.pp = {vision.tp} x {vision.pp}"
        return f"{sizes} does not divide the encoder's {p.vision_ranks} ranks"
    return None


def encoder_splits_evenly(p: Placement) -> str | None:
    encoder, tp, pp = p.model.encoder, p.layout.vision.tp, p.layout.vision.pp
    if encoder and math.gcd(encoder.heads, encoder.mlp, encoder.projector) % tp:
        widths = f"{encoder.heads} heads, its MLPs' {encoder.mlp} columns and the projector's {encoder.projector}"
        return f"layout.vision.tp = {tp} does not divide each of the encoder's {widths}"
    if encoder and pp > max(1, encoder.layers):
        return f"layout.vision.pp = {pp} stages are more than the {encoder.layers} layers that the encoder runs"
    return None


def ranks_fill_the_layout(p: Placement) -> str | None:
    tp, cp, pp = p.layout.tp, p.layout.cp, p.layout.pp
    if p.language_ranks % (tp * cp * pp):
        others = "".join(f" - layout.{own}.ranks" for own in ("vision", "teacher") if getattr(p.layout, own).ranks)
        ranks = f"ranks{others} = {p.language_ranks}"
        return f"layout.tp x layout.cp x layout.pp = {tp} x {cp} x {pp} = {tp * cp * pp} does not divide {ranks}"
    return None


def heads_split_evenly(p: Placement) -> str | None:
    tp, cp = p.layout.tp, p.layout.cp
    if p.model.heads % (tp * cp):
        return f"layout.tp x layout.cp = {tp} x {cp} does not divide the model's {p.model.heads} attention heads"
    return None


def kv_heads_split_evenly(p: Placement) -> str | None:
    tp, kv_heads, head_dim = p.layout.tp, p.model.kv_heads, p.model.head_dim
    if kv_heads % tp and (tp % kv_heads or head_dim % (tp // kv_heads)):
        return f"layout.tp = {tp} can share out neither the {kv_heads} KV heads nor the {head_dim} columns of each"
    return None


def mlp_splits_evenly(p: Placement) -> str | None:
    for field, width in p.model.mlps.items():
        if width % p.layout.tp:
            return f"layout.tp = {p.layout.tp} does not divide the model's {field} of {width}"
    return None


def mamba_splits_evenly(p: Placement) -> str | None:
    mamba, tp, cp = p.model.mamba, p.layout.tp, p.layout.cp
    if mamba and mamba.groups % tp:
        return f"layout.tp = {tp} does not divide the {mamba.groups} groups of the model's Mamba heads"
    if mamba and (mamba.heads % (tp * cp) or (mamba.groups % (tp * cp) and tp * cp % mamba.groups)):
        return (
            f"layout.tp x layout.cp = {tp} x {cp} cannot share out {mamba.heads} Mamba heads in {mamba.groups} groups"
        )
    return None


def experts_split_evenly(p: Placement) -> str | None:
    if (p.model.experts or 1) % p.layout.ep:
        return f"layout.ep = {p.layout.ep} cannot share out the model's {p.model.experts} experts"
    return None


def expert_groups_fill_a_stage(p: Placement) -> str | None:
    if (in_a_stage := p.language_ranks // p.layout.pp) % p.layout.ep:
        return f"layout.ep = {p.layout.ep} does not divide dp x cp x tp = {in_a_stage}"
    return None


def stages_have_layers(p: Placement) -> str | None:
    pp, vp = p.layout.pp, p.layout.vp
    if pp * vp > p.model.layers:
        return f"layout.pp x layout.vp = {pp} x {vp} stages are more than the model's {p.model.layers} layers"
    return None


def interleaving_needs_a_pipeline(p: Placement) -> str | None:
    if p.layout.vp > 1 and p.layout.pp == 1:
        return f"layout.vp = {p.layout.vp} interleaves a pipeline, but layout.pp = 1"
    return None


def shards_make_whole_copies(p: Placement) -> str | None:
    holders = p.dp * p.layout.cp
    if p.dp and holders % p.shards:
        return f"layout.shard_within makes groups of {p.shards} ranks, which does not divide dp x cp = {holders}"
    return None


def fp8_widths_are_aligned(p: Placement) -> str | None:
    model, tp = p.model, p.layout.tp
    widths = {
        "hidden_size": model.hidden,
        **{field: width // tp for field, width in model.mlps.items()},
        "expert": model.expert_width,
        "Mamba output": model.mamba.heads * model.mamba.head_dim // tp if model.mamba else 0,
        "attention output": model.heads * model.head_dim // tp,
        "QKV projection": (model.heads + 2 * model.kv_heads) * model.head_dim // tp,
    }
    for name, width in widths.items():
        if p.fp8 and width % 16:
            return f'train.precision = "fp8" needs multiples of 16, but at layout.tp = {tp} the {name} is {width} wide'
    return None


def scale_groups_stay_whole(p: Placement) -> str | None:
    model, tp = p.model, p.layout.tp
    inner = model.mamba.heads * model.mamba.head_dim if model.mamba else 0
    for width in (model.heads * model.head_dim, inner, *model.mlps.values()):
        if width % model.scale_group == 0 and width // tp % model.scale_group:
            return f"layout.tp = {tp} cuts {width} quantized columns within the {model.scale_group} that share a scale"
    return None


RULES: tuple[Callable[[Placement], str | None], ...] = (
    teacher_has_a_layout,
    encoder_has_its_ranks,
    encoder_splits_evenly,
    ranks_fill_the_layout,
    heads_split_evenly,
    kv_heads_split_evenly,
    mlp_splits_evenly,
    mamba_splits_evenly,
    experts_split_evenly,
    expert_groups_fill_a_stage,
    stages_have_layers,
    interleaving_needs_a_pipeline,
    shards_make_whole_copies,
    fp8_widths_are_aligned,
    scale_groups_stay_whole,
)


def broken_rule(placement: Placement) -> str | None:
    return next((f"{why} (rule {rule.__name__})" for rule in RULES if (why := rule(placement))), None)
