"""Refuses a layout that breaks a rule, and finds the nearest ones that work."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from archspan.config.rules import (
    Placement,
    broken_rule,
    encoder_has_its_ranks,
    encoder_splits_evenly,
    teacher_has_a_layout,
)
from archspan.config.schema import LayoutSettings, TeacherLayoutSettings, VisionLayoutSettings
from archspan.errors import InputError


def check_layout(placement: Placement) -> None:
    if why := broken_rule(placement):
        asked = placement.layout
        nearest = sorted(valid_layouts(placement), key=lambda layout: _distance(layout, asked))[:3]
        offers = "".join(f"\n  {_as_words(layout, asked)}" for layout in nearest)
        cure = f"On {placement.ranks} rank(s), the nearest layouts that work are:{offers}"
        raise InputError(f"{why}. {cure if nearest else 'No layout works; use train.precision=bf16.'}")


def valid_layouts(placement: Placement) -> Iterator[LayoutSettings]:
    """Every split of the ranks that works, with the other choices kept as far as they can be."""
    if teacher_has_a_layout(placement):
        own = placement.layout.teacher.ranks if placement.teacher and placement.language_ranks > 0 else None
        placement = _with(placement, teacher=TeacherLayoutSettings(ranks=own))
    if encoder_has_its_ranks(placement) or encoder_splits_evenly(placement):
        own = placement.layout.vision.ranks if placement.model.encoder and placement.language_ranks > 0 else None
        placement = _with(placement, vision=VisionLayoutSettings(ranks=own))
    asked, ranks = placement.layout, placement.language_ranks
    for tp, cp, pp in product(_divisors(ranks), repeat=3):
        if ranks % (tp * cp * pp):
            continue
        vp = max(1, min(asked.vp, placement.model.layers // pp)) if pp > 1 else 1
        possible = _divisors(math.gcd(placement.model.experts or 1, ranks // pp))
        sizes = {"tp": tp, "cp": cp, "pp": pp, "vp": vp, "ep": min(possible, key=lambda ep: abs(ep - asked.ep))}
        for within in (asked.shard_within, "job"):
            layout = asked.model_copy(update=sizes | {"shard_within": within})
            if broken_rule(replace(placement, layout=layout)) is None:
                yield layout
                break


def _with(placement: Placement, **tables: object) -> Placement:
    return replace(placement, layout=placement.layout.model_copy(update=tables))


def _distance(a: LayoutSettings, b: LayoutSettings) -> float:
    ratios = (getattr(a, key) / getattr(b, key) for key in ("tp", "cp", "pp", "vp", "ep"))
    return sum(abs(math.log(ratio)) + (ratio != 1) for ratio in ratios) + (a.shard_within != b.shard_within)


def _as_words(layout: LayoutSettings, asked: LayoutSettings) -> str:
    keys = [key for key, value in layout if key in ("tp", "cp", "pp") or value != getattr(asked, key)]
    values = {key: getattr(layout, key) for key in keys if key not in ("vision", "teacher")}
    for table in ("vision", "teacher"):
        before = getattr(asked, table)
        values |= {f"{table}.{key}": own or "" for key, own in getattr(layout, table) if own != getattr(before, key)}
    return " ".join(f"layout.{key}={value}" for key, value in values.items())


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
