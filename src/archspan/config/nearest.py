"""Searches the layouts that meet the rules: the nearest ones for a refusal to offer, and all for the planner."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from archspan.config.rules import (
    Placement,
    broken_rule,
    encoder_has_its_ranks,
    encoder_splits_evenly,
    teacher_has_a_layout,
)
from archspan.config.schema import LayoutSettings, TeacherLayoutSettings, VisionLayoutSettings
from archspan.errors import InputError

CHUNKS = (1, 2, 4)  # that a plan tries for vp
SHARDINGS = (("optimizer", "job"), ("full", "node"), ("full", "job"))


def check_layout(placement: Placement) -> None:
    if why := broken_rule(placement):
        asked = placement.layout
        nearest = sorted(_valid_layouts(placement), key=lambda layout: _distance(layout, asked))[:3]
        offers = "".join(f"\n  {_as_words(layout, asked)}" for layout in nearest)
        cure = f"On {placement.ranks} rank(s), the nearest layouts that work are:{offers}"
        raise InputError(f"{why}. {cure if nearest else 'No layout works; use train.precision=bf16.'}")


def _valid_layouts(placement: Placement) -> Iterator[LayoutSettings]:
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


def every_layout(placement: Placement, stated: Mapping[str, Any]) -> Iterator[list[Placement]]:
    """All that meet the rules and keep what is `stated`. Those of one list differ only in how much they shard."""

    def of(key: str, choices: Iterable[Any]) -> Iterable[Any]:
        return [stated[key]] if key in stated else choices

    for tables in _module_layouts(placement, stated):
        own = replace(placement, layout=LayoutSettings(**tables))
        ranks, model = max(1, own.language_ranks), own.model
        widths = _divisors(math.gcd(ranks, model.heads))
        plain = ranks < placement.ranks and not stated.keys() & tables.keys()  # which keeps the list short
        for tp, cp, pp in product(of("tp", widths), of("cp", [1] if plain else widths), of("pp", _divisors(ranks))):
            if ranks % (tp * cp * pp) or model.heads % (tp * cp) or pp > model.layers:
                continue
            chunks = [vp for vp in CHUNKS if vp == 1 or (1 < pp <= model.layers // vp and not plain)]
            for vp, ep in product(of("vp", chunks), of("ep", _divisors(math.gcd(model.experts or 1, ranks // pp)))):
                sizes, found = {"tp": tp, "cp": cp, "pp": pp, "vp": vp, "ep": ep}, dict[object, Placement]()
                for shard, within in SHARDINGS:
                    asked = {"shard": stated.get("shard", shard), "shard_within": stated.get("shard_within", within)}
                    candidate = _with(own, **sizes, **asked)
                    found.setdefault((candidate.shards > 1 and asked["shard"], candidate.shards), candidate)
                if broken_rule(candidate) is None:
                    yield [*found.values()]


def _module_layouts(placement: Placement, stated: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """A module shares all ranks, or has a half, a quarter or an eighth to itself. Only a teacher has need of tp."""
    own = [{"ranks": placement.ranks // part} for part in (2, 4, 8) if placement.ranks >= part]
    sliced = [table | {"tp": tp} for table in own for tp in {1, placement.per_node}]
    tried = {"vision": own if placement.model.encoder else [], "teacher": sliced if placement.teacher else []}
    options = ([stated[key]] if stated.get(key) else [{}, *tables] for key, tables in tried.items())
    return (dict(zip(tried, tables, strict=True)) for tables in product(*options))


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
