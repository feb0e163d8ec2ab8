"""A file of `[[steps]]`, a `[sweep]` or a single job, to steps that each have their own table of settings."""

import re
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from archspan.config.load import Table, merged, overridden, read_table
from archspan.config.schema import LENGTH_KEYS, Settings
from archspan.config.section import Section
from archspan.errors import InputError
from archspan.submission import RESERVED

Verb = Literal["train", "eval", "quantize", "export", "generate", "tokenize", "doctor", "report", "run"]
REFERENCE = re.compile(r"\{steps\.([^{}]*)\}")
# A step that names its own model or data does not inherit what describes the top level's.
OF_A_PATH = {
    "model": ("revision", "init", "config", "vision"),
    "data": ("subset", "split", "limit", "max_tokens", "fields", "image_root"),
}


class Heading(Section):
    """The keys of a step that are not settings."""

    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,99}$")]
    verb: Verb = "train"
    after: Annotated[list[str] | None, BeforeValidator(lambda own: [own] if isinstance(own, str) else own)] = None
    when: Literal["finished", "gate_missed", "ended"] = "finished"
    command: str | list[str] | None = None  # a shell line, or words
    base: str | None = None

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if (self.verb == "run") != bool(self.command):
            raise ValueError('verb = "run" and command belong together')
        if self.name in RESERVED:
            raise ValueError(f"the folder {self.name} is archspan's own; choose another name")
        return self


class Step(NamedTuple):
    heading: Heading
    after: list[str]
    out: Path
    table: Table  # of settings, without `out`
    sweep: Table
    uses: set[str]  # the steps whose `out` it names


class Pipeline(NamedTuple):
    out: Path
    steps: list[Step]
    notes: list[str]


def load_pipeline(table: Table, overrides: Mapping[str, Any]) -> Pipeline:
    """A step has its base, the top level, its own settings and its `steps.NAME.` overrides. The last one wins."""
    top, overrides = dict(table), dict(overrides)
    single = {key: overrides.pop(key, top.pop(key, None)) for key in ("verb", "command")}
    listed = top.pop("steps", None)
    if listed is None:
        listed = [{"name": single["verb"] or "train"} | {key: value for key, value in single.items() if value}]
    elif any(single.values()) or not (isinstance(listed, list) and listed and all(type(own) is dict for own in listed)):
        raise InputError("steps must be one or more [[steps]] tables, each with its own name and verb.")
    names = [str(own.get("name")) for own in listed]
    general = {key: value for key, value in overrides.items() if not key.startswith("steps.")}
    by_step = _by_step({key: overrides[key] for key in overrides if key not in general}, names)
    out = Settings(out=str(general.pop("out", top.pop("out", None)) or "")).out_folder

    steps: dict[str, Step] = {}
    for name, own in zip(names, listed, strict=True):
        try:
            if name in steps:
                raise InputError("two steps have this name.")
            steps[name] = _step(top, general, own, by_step[name], out, steps, len(listed) == 1)
        except InputError as error:
            raise InputError(f"steps.{name}: {error}" if "steps" in table else str(error)) from None
    return Pipeline(out, [*steps.values()], _shadowed(general, listed, by_step))


def _by_step(overrides: Mapping[str, Any], names: list[str]) -> dict[str, Table]:
    found: dict[str, Table] = {name: {} for name in names}
    for key, value in overrides.items():
        if not (name := max((name for name in names if key.startswith(f"steps.{name}.")), key=len, default=None)):
            raise InputError(f"{key} names no setting of a step. The steps are {', '.join(names)}.")
        found[name][key.removeprefix(f"steps.{name}.")] = value
    return found


def _step(
    top: Table, general: Table, own: Table, particular: Table, out: Path, earlier: dict[str, Step], alone: bool
) -> Step:
    """A sweep of the top level is for the steps that train, or for one that is `alone`."""
    keys, both = Heading.model_fields, own | particular
    try:
        heading = Heading.model_validate({key: both[key] for key in keys if both.get(key) is not None})
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(
            ": ".join([*map(str, first["loc"][:1]), first["msg"].removeprefix("Value error, ")]) + "."
        ) from None
    own, particular = ({key: layer[key] for key in layer if key not in keys} for layer in (own, particular))
    if "out" in own | particular:
        raise InputError("a step writes to its name's folder, below the top level's `out`. Remove its own `out`.")
    after = [*earlier][-1:] if heading.after is None else heading.after
    for name in (name for name in after if name not in earlier):
        raise InputError(f"after names {name!r}, which is not an earlier step.")
    if heading.when == "gate_missed" and not after:
        raise InputError('when = "gate_missed" needs a step with a gate before it.')

    table, sweep = read_table(heading.base), dict[str, Any]()
    for layer, apply in ((top, merged), (general, overridden), (own, merged), (particular, overridden)):
        for name, inherited in OF_A_PATH.items() if layer is own else ():
            if isinstance(own.get(name), dict) and "path" in own[name] and isinstance(table.get(name), dict):
                table[name] = {key: value for key, value in table[name].items() if key not in inherited}
        plain = {key: value for key, value in layer.items() if key.partition(".")[0] != "sweep"}
        stated, table = flattened(plain), apply(table, plain)
        sweep = {key: value for key, value in sweep.items() if key not in stated and layer.get("sweep", 1) is not None}
        if heading.verb == "train" or alone or layer is own or layer is particular:
            swept = flattened({key: layer[key] for key in layer if key not in plain})
            sweep |= {key.removeprefix("sweep."): value for key, value in swept.items() if key != "sweep"}
    table = overridden(table, dict.fromkeys(["out", *_unused_by(heading.verb)]))

    uses: set[str] = set()

    def out_of(name: str) -> str:
        if name not in _ancestors(after, earlier):
            raise InputError(f"{{steps.{name}}} names no step that this one comes after.")
        uses.add(name)
        return str(earlier[name].out)

    command = (_in_a_shell if isinstance(heading.command, str) else _resolved)(heading.command, out_of)
    table, sweep = _resolved([table, {key: value for key, value in sweep.items() if value is not None}], out_of)
    own_out = out / heading.name / ("tokens" if heading.verb == "tokenize" else "")
    return Step(heading.model_copy(update={"command": command}), after, own_out, table, sweep, uses)


def flattened(table: Mapping[str, Any], prefix: str = "") -> Table:
    """By dotted key. A sweep's range stays one value."""
    flat: Table = {}
    for key, value in table.items():
        inner = isinstance(value, dict) and not {"low", "high"} <= value.keys()
        flat |= flattened(value, f"{prefix}{key}.") if inner else {prefix + key: value}
    return flat


def _unused_by(verb: str) -> list[str]:
    return [] if verb == "train" else ["layout.auto", *(f"train.{key}" for key in LENGTH_KEYS)]


def _ancestors(names: list[str], steps: dict[str, Step]) -> set[str]:
    found = set(names)
    for name, step in reversed(steps.items()):
        found |= {*step.after} if name in found else set()
    return found


def _resolved(value: Any, out_of: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_resolved(key, out_of): _resolved(inner, out_of) for key, inner in value.items()}
    if isinstance(value, list):
        return [_resolved(inner, out_of) for inner in value]
    return REFERENCE.sub(lambda found: out_of(found[1]), value) if isinstance(value, str) else value


def _in_a_shell(line: Any, out_of: Callable[[str], str]) -> str:
    """Each path is quoted, outside any quotes that the line has opened."""

    def quoted(found: re.Match[str]) -> str:
        closed = re.sub(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|(["']).*""", r"\1", line[: found.start()], flags=re.DOTALL)
        mark = closed[-1:] if closed.endswith(("'", '"')) else ""
        return mark + shlex.quote(out_of(found[1])) + mark

    return REFERENCE.sub(quoted, line)


def _shadowed(general: Table, listed: list[Table], by_step: dict[str, Table]) -> list[str]:
    return [
        f"The step {own['name']} keeps its own {key}. steps.{own['name']}.{key} would change that."
        for own in listed
        for key, value in flattened(own).items()
        if key in general and key not in by_step[own["name"]] and not REFERENCE.search(str(value))
    ]
