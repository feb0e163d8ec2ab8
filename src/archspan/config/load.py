"""Defaults, base, file and overrides to one `Settings`. The last one wins."""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

import tomli_w
from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from archspan.config.schema import LENGTH_KEYS, Settings
from archspan.config.section import Section
from archspan.errors import InputError
from archspan.recipes import recipe_files

Config = str | os.PathLike[str] | None
Overrides = Mapping[str, Any] | None
Table = dict[str, Any]

REPLACED_WHOLE = {("data", "path")}


def load_settings(config: Config = None, overrides: Overrides = None) -> Settings:
    """`overrides` has dotted keys or nested tables, and `None` unsets a key."""
    if isinstance((table := read_table(config)).get("steps"), list) or "sweep" in table:
        raise InputError(f"{config} has [[steps]] or a [sweep]. Run it with `archspan submit`.")
    settings = validated(overridden(table, overrides or {}))
    _check_homes(settings)
    return settings


def read_table(config: Config) -> Table:
    """With its bases below it."""
    return {} if config is None else _read_with_bases(find_config(config), ())


def load_for_a_model(config: Config, overrides: Overrides) -> Settings:
    """For verbs that use a finished model. A training run's settings name the one that it starts from."""
    settings, own = load_settings(config, overrides), load_settings(config)
    if settings.layout.auto:
        raise InputError("layout.auto chooses for `train` alone. Unset it.")
    if settings.model.path == own.model.path and any(getattr(own.train, key) is not None for key in LENGTH_KEYS):
        raise InputError(
            f"{config} describes a training run, so its model is the untrained one. "
            f"Name the run in model.path instead, such as model.path={own.out or 'runs/first'}."
        )
    return settings


def updated(settings: Settings, overrides: Mapping[str, Any]) -> Settings:
    return validated(overridden(as_table(settings), overrides))


def as_table(settings: Settings) -> Table:
    """Under `layout.auto`, what is left to the planner stays unstated."""
    table = settings.model_dump(mode="json", exclude_none=True)
    if settings.layout.auto:
        table["layout"] = settings.layout.model_dump(mode="json", exclude_none=True, exclude_unset=True)
        if "recompute" not in settings.train.model_fields_set:
            del table["train"]["recompute"]
    return table


def as_words(overrides: Mapping[str, Any]) -> str:
    """To paste into a command."""
    return " ".join(f"{key}={value}" for key, value in overrides.items())


def as_toml(settings: Settings) -> str:
    return tomli_w.dumps(as_table(settings))


def parse_overrides(words: Iterable[str]) -> Table:
    """`key=value` words. A value is TOML, or else text; where the key wants text, `1.0` and `true` stay text."""
    fields = dict(setting_fields())
    overrides: Table = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals:
            raise InputError(f"{word!r} is not a setting. Write key=value, and name the config file first.")
        overrides.pop(key, None)  # a repeated key takes its last place in the order
        overrides[key] = _parse_value(text, fields.get(key) or _of_a_step(key, fields)) if text else None
    return overrides


def setting_fields(section: type[Section] = Settings, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every dotted key that holds a value."""
    for name, field in section.model_fields.items():
        kinds = (field.annotation, *get_args(field.annotation))
        if tables := [kind for kind in kinds if type(kind) is type(Section)]:
            yield from setting_fields(tables[0], f"{prefix}{name}.")
        else:
            yield prefix + name, field


def find_config(name: str | os.PathLike[str], folder: Path = Path()) -> Path:
    recipes = recipe_files()
    if (path := folder / os.path.expanduser(name)).is_file():  # noqa: PTH111
        return path
    if name in recipes:
        return recipes[str(name)]
    raise InputError(f"{os.fspath(name)!r} is neither a file nor a recipe. The recipes are {', '.join(recipes)}.")


def _of_a_step(key: str, fields: Mapping[str, FieldInfo]) -> FieldInfo | None:
    return next((fields[own] for own in fields if key.startswith("steps.") and key.endswith(f".{own}")), None)


def _parse_value(text: str, field: FieldInfo | None) -> Any:
    try:
        (value,) = tomllib.loads(f"table = {{value = {text}}}")["table"].values()  # here `#` cannot start a comment
    except ValueError:
        return text
    return text if field is not None and _accepts(field, text) and not _accepts(field, value) else value


def _accepts(field: FieldInfo, value: Any) -> bool:
    try:
        TypeAdapter(field.annotation or Any).validate_python(value)
    except ValidationError:
        return False
    return True


def _read_with_bases(path: Path, children: tuple[Path, ...]) -> Table:
    if path.resolve() in children:
        raise InputError(f"{path}: `base` leads back to this file. Remove the loop.")
    table = _as_stated(read_toml(path), path)
    steps = [own for own in table["steps"] if isinstance(own, dict)] if isinstance(table.get("steps"), list) else []
    for own in (table, *steps):  # what a file names is found beside it
        if isinstance(own.get("cluster"), str):
            own["cluster"] = _read_cluster(path.parent / os.path.expanduser(own["cluster"]))  # noqa: PTH111
        if own is not table and isinstance(own.get("base"), str):
            own["base"] = str(find_config(own["base"], path.parent))
    if "base" not in table:
        return table
    name = str(table.pop("base"))
    names_itself = (path.parent / name).resolve() == path.resolve() and name in recipe_files()
    base = recipe_files()[name] if names_itself else find_config(name, path.parent)
    return merged(_read_with_bases(base, (*children, path.resolve())), table)


def _as_stated(table: Table, path: Path) -> Table:
    """A run's config.toml stands for the folder that it is in now, and leaves what was derived to be derived again.

    A value that has been edited since counts as stated.
    """
    derived: Table = {}
    with suppress(OSError, ValueError, LookupError, TypeError):  # it is no run's
        derived = json.loads(path.with_name("run.json").read_bytes())["derived"] if path.name == "config.toml" else {}
    for key, value in derived.items():
        *outer, name = key.split(".")
        own = table.get(outer[0]) if outer else table
        if isinstance(own, dict) and own.get(name) == value:
            table = overridden(table, {key: str(path.parent.absolute()) if key == "out" else None})
    return table


def read_toml(path: Path) -> Table:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: not a readable TOML file in UTF-8: {error}") from None


def _read_cluster(path: Path) -> Table:
    """Its keys may stand under `[cluster]`, or alone."""
    table = read_toml(path)
    return table["cluster"] if table.keys() == {"cluster"} else table


def overridden(table: Table, overrides: Mapping[str, Any]) -> Table:
    known = [key for key, _ in setting_fields()]
    for key, value in sorted(overrides.items(), key=lambda item: item[0] != "layout.auto"):
        if value is None and not any(f"{key}.".startswith(f"{k}.") or k.startswith(f"{key}.") for k in known):
            raise InputError(_unknown(key))
        if key == "cluster" and isinstance(value, str | os.PathLike):
            value = _read_cluster(Path(os.path.expanduser(value)))  # noqa: PTH111
        for name in reversed(key.split(".")):
            value = {name: value}
        table = merged(table, value)
    return table


def merged(below: Table, above: Mapping[str, Any], path: tuple[str, ...] = ()) -> Table:
    table = dict(below)
    if path == ("train",) and any(above.get(key) is not None for key in LENGTH_KEYS):
        table = {key: value for key, value in below.items() if key not in LENGTH_KEYS}
    if path == ("layout",) and above.get("auto") is True:
        table = {}
    for key, value in above.items():
        old = table.get(key)
        if isinstance(value, Mapping) and (*path, key) not in REPLACED_WHOLE:
            inner = merged(old if isinstance(old, dict) else {}, value, (*path, key))
            if inner or not value or key in table:  # unsetting a key doesn't create its table
                table[key] = inner
        elif value is None or (value == "" and key == "path"):  # a file has no other way to unset one
            table.pop(key, None)
        else:
            table[key] = os.fspath(value) if isinstance(value, os.PathLike) else value
    return table


def validated(table: Table) -> Settings:
    try:
        return Settings.model_validate(table)
    except ValidationError as error:
        problems = error.errors()
    first = problems[0]
    where = ".".join(map(str, first["loc"]))
    if first["type"] == "extra_forbidden":
        value = first["input"]
        while isinstance(value, dict) and value:
            name, value = next(iter(value.items()))
            where += f".{name}"
        raise InputError(_unknown(where))
    # A union reports once for each of its members, under the key followed by the member's name.
    key = next((key for key, _ in setting_fields() if f"{where}.".startswith(f"{key}.")), where)
    own = [p for p in problems if f"{'.'.join(map(str, p['loc']))}.".startswith(f"{key}.")]
    reasons = dict.fromkeys(_reworded(p["msg"]) for p in own)
    given = (
        "" if isinstance(first["input"], dict) or key in ("cluster.env", "cluster.setup") else f" = {first['input']!r}"
    )
    raise InputError(f"{key}{given}: {', or '.join(reasons)}.")


def _check_homes(settings: Settings) -> None:
    paths = {"out": settings.out, "train.fork": settings.train.fork} | {
        f"{table}.{key}": value
        for table in ("model", "data", "teacher", "eval")
        for key, value in getattr(settings, table)
    }
    for key, value in paths.items():
        for path in value if key == "data.path" and isinstance(value, dict) else [value]:
            if isinstance(path, str) and os.path.expanduser(path).startswith("~"):  # noqa: PTH111, Path's would raise
                raise InputError(f"{key}: {path!r} names the home of no user. Check the path, or begin it with ./")


def _reworded(message: str) -> str:
    """From Python's terms to TOML's."""
    message = re.sub(r"valid dictionary.*", "table", message).replace("valid tuple", "list in [brackets]")
    return message.removeprefix("Value error, ").replace("Input should", "it should")


def _unknown(key: str) -> str:
    if key == "layout.dp":
        return "layout.dp is not a setting. It is what the ranks leave over: ranks / (tp x cp x pp)."
    known = [name for name, _ in setting_fields()]
    same_leaf = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    nearest = difflib.get_close_matches(key, same_leaf or known, n=1, cutoff=0)[0]
    return f"{key} is not a setting. The nearest one is {nearest}."
