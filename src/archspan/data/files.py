"""A path to the files that it stands for, here or on the hub."""

import glob
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from archspan.data.cache import fingerprint, hash_files
from archspan.data.indexed import pair
from archspan.data.rows import TEXT_READERS, Row, format_of, read_rows
from archspan.errors import InputError
from archspan.hub import Repository

HUB = "hf://"
HUB_PATH = re.compile(r"hf://datasets/(?P<name>[^/@]+/[^/@]+)(@(?P<revision>refs/\w+/\w+|[^/]+))?/?(?P<inner>.*)")
NOT_DATA = re.compile(r"(readme|licen[cs]e)(\.md|\.txt)?|dataset_(infos?|dict)\.json|lost\+found", re.IGNORECASE)
SPLIT_WORDS = {"train": "train|training", "validation": "validation|valid|val|dev", "test": "test|testing"}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Location:
    """A path, and the setting that it came from."""

    path: str
    key: str = "data.path"
    subset: str | None = None
    split: str | None = None

    @property
    def split_key(self) -> str:
        return "data.validation_split" if self.key == "data.validation" else "data.split"


@dataclass(frozen=True)
class RowFile:
    name: str
    size: int
    rows: Callable[[Callable[[int], None]], Iterator[Row]]  # takes a function that hears how many bytes are read
    folder: Path | None = None  # that it lies in, if it is a local file


@dataclass(frozen=True)
class Corpus:
    """Files of rows, in a fixed order."""

    files: Sequence[RowFile]
    fingerprint: Callable[[Path], str]  # of their contents; takes the cache folder

    def rows(self) -> Iterator[Row]:
        for file in self.files:
            yield from file.rows(lambda _: None)


def find_files(location: Location) -> Corpus | list[Path]:
    """Files of rows, or the prefixes of .bin/.idx pairs."""
    if location.path.startswith(HUB):
        return _on_hub(location)
    try:
        paths = _local(location)
    except OSError as error:
        raise InputError(f"{location.key}: cannot be read ({error}). Check the path and its permissions.") from None
    prefixes = list(dict.fromkeys(path.with_suffix("") for path in paths if _is_indexed(path.name)))
    others = [path for path in paths if not _is_indexed(path.name)]
    if not others:
        return prefixes
    if prefixes:
        raise InputError(
            f"{location.key}: {location.path} has both indexed data ({prefixes[0].name}) and text ({others[0].name}), "
            "which may be the same twice. Choose with a glob, such as *.idx, or blend them."
        )
    files = [
        RowFile(str(path), path.stat().st_size, partial(read_rows, path, str(path)), path.absolute().parent)
        for path in others
    ]
    formats = [format_of(path.name) for path in others]
    return Corpus(files, lambda cache: fingerprint(hash_files(others, cache), formats))


def _local(location: Location) -> list[Path]:
    path = Path(location.path).expanduser()
    if path.is_file():
        found = [path]
    elif indexed := [file for file in pair(path) if file.is_file()]:
        found = indexed
    elif path.is_dir():
        found = [path / name for name in _in_folder(path, location)]
    else:
        matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207, Path takes no absolute glob
        inside = (match / name for match in matches if match.is_dir() for name in files_under(match))
        files = {*inside, *(match for match in matches if not match.is_dir() and not _is_clutter(match.name))}
        found = list(map(Path, _readable(sorted(map(str, files)))))
        if not matches:
            raise InputError(
                f"{location.key}: no file matches {location.path}. Check the path; "
                f"a data set on the hub is written {HUB}datasets/OWNER/NAME."
            )
    if not found or not _is_known(found[0].name):
        raise InputError(
            f"{location.key}: {location.path} has no data in a known format. Names must end in "
            f"{', '.join(TEXT_READERS)} (or any of those with .gz or .zst), .parquet, or .bin and .idx."
        )
    if locked := [file for file in found if not os.access(file, os.R_OK)]:
        raise InputError(f"{location.key}: {locked[0]} is not readable. Check its permissions, or where it links to.")
    return found


def _is_indexed(name: str) -> bool:
    return name.lower().endswith((".bin", ".idx"))


def _is_known(name: str) -> bool:
    return bool(format_of(name)) or _is_indexed(name)


def _is_clutter(name: str) -> bool:
    path = PurePath(name)
    hidden = any(part.startswith((".", "__MACOSX")) or part.endswith((".partial", ".lock")) for part in path.parts)
    return hidden or bool(NOT_DATA.fullmatch(path.name))


def files_under(folder: Path) -> list[str]:
    def fail(error: OSError) -> None:
        if not _is_clutter(os.path.relpath(error.filename, folder)):
            raise error  # which `os.walk` would pass over, with the folder's files

    walk = os.walk(folder, onerror=fail, followlinks=True)
    paths = (Path(parent, name) for parent, _, names in walk for name in names)
    return sorted(name for path in paths if not _is_clutter(name := path.relative_to(folder).as_posix()))


def _readable(names: list[str]) -> list[str]:
    if unknown := [name for name in names if not _is_known(name)]:
        log.warning(
            "Left out %d of %d files for their unknown format, such as %s.", len(unknown), len(names), unknown[0]
        )
    return list(filter(_is_known, names))


def _in_folder(folder: Path, location: Location) -> list[str]:
    names = _readable(files_under(folder))
    if location.split:
        return _of_split(names, location.split, location)
    if len(splits := _splits(names)) > 1 and "train" in splits:
        raise InputError(
            f"{location.key}: {location.path} has files of the splits {', '.join(splits)}. "
            f"Choose one with {location.split_key}, or take all with {PurePath(location.path, '*')}."
        )
    return names


def _is_of_split(name: str, split: str) -> bool:
    return bool(re.search(rf"(?<![a-z])({SPLIT_WORDS.get(split, re.escape(split))})(?![a-z])", name, re.IGNORECASE))


def _splits(names: list[str]) -> list[str]:
    return [split for split in SPLIT_WORDS if any(_is_of_split(name, split) for name in names)]


def _of_split(names: list[str], split: str, location: Location) -> list[str]:
    if chosen := [name for name in names if _is_of_split(name, split)]:
        if split in SPLIT_WORDS and (both := [name for name in chosen if len(_splits([name])) > 1]):
            raise InputError(
                f"{location.key}: {both[0]} in {location.path} is named for the splits "
                f"{' and '.join(_splits(both[:1]))}. Choose files with a glob instead of {location.split_key}."
            )
        return chosen
    if split == "train" and not _splits(names):
        return names
    raise _no_such(location.split_key, split, _splits(names) or ["train"], location)


def _no_such(key: str, wanted: str | None, known: list[str], location: Location) -> InputError:
    problem = f"has no {wanted!r}" if wanted else "has several, and no default"
    return InputError(f"{key}: {location.path} {problem}. Set it to one of: {', '.join(known[:40])}.")


def _on_hub(location: Location) -> Corpus:
    if not (match := HUB_PATH.fullmatch(location.path)):
        raise InputError(f"{location.key}: write {location.path} as {HUB}datasets/OWNER/NAME[@REVISION][/FILES].")
    repo = Repository(match["name"], "dataset", key=location.key, revision=match["revision"])
    names = sorted(name for name in repo.files if format_of(name) and not _is_clutter(name))
    split = location.split or ("validation" if location.key == "data.validation" else "train")
    if match["inner"]:
        names = _matching(names, match["inner"])
        if names != [match["inner"]] and (location.split or not glob.has_magic(match["inner"])):
            names = _of_split(names, split, location)
    elif repo.subsets:
        names = _of_card(names, repo.subsets, split, location)
    else:
        names = _of_split(_matching(names, location.subset) if location.subset else names, split, location)
    if not names:
        raise InputError(
            f"{location.key}: {location.path} has no text, JSON, CSV or Parquet files"
            f"{f' in the subset {location.subset!r}' if location.subset else ''}. Check its files on the hub."
        )

    root = f"{HUB}datasets/{repo.name}/"

    def rows(name: str, on_read: Callable[[int], None]) -> Iterator[Row]:
        yield from read_rows(repo.download(name), root + name, on_read)

    files = [RowFile(root + name, repo.files[name][1], partial(rows, name)) for name in names]
    return Corpus(files, lambda _: fingerprint([(repo.files[name][0], format_of(name)) for name in names]))


def _matching(names: list[str], pattern: str) -> list[str]:
    """The files that a glob matches, or that lie in a folder which it matches."""

    def matches(parts: Sequence[str], wanted: Sequence[str]) -> bool:
        if not wanted or not parts:
            return not wanted
        if wanted[0] == "**":
            return matches(parts, wanted[1:]) or matches(parts[1:], wanted)
        return fnmatchcase(parts[0], wanted[0]) and matches(parts[1:], wanted[1:])

    wanted = PurePath(pattern).parts
    return [name for name in names if matches(name.split("/"), wanted)]


def _of_card(names: list[str], subsets: list[dict[str, Any]], split: str, location: Location) -> list[str]:
    """The files that the `configs` of a data set's card give for a subset and a split."""
    by_name = {str(subset.get("config_name", "default")): subset for subset in subsets}
    defaults = [name for name, subset in by_name.items() if subset.get("default") or len(by_name) == 1]
    if not (subset := by_name.get(location.subset or [*defaults, "default"][0])):
        raise _no_such("data.subset", location.subset, list(by_name), location)
    folder = subset.get("data_dir") or ""
    if "data_files" not in subset:
        return _of_split(_matching(names, folder), split, location)
    patterns: dict[str, list[str]] = {}
    for entry in _as_list(subset["data_files"]):
        entry = {"split": "train", "path": entry} if isinstance(entry, str) else entry
        patterns.setdefault(entry["split"], []).extend(_as_list(entry["path"]))
    if split not in patterns:
        raise _no_such(location.split_key, split, list(patterns), location)
    return sorted({name for pattern in patterns[split] for name in _matching(names, str(PurePath(folder, pattern)))})


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
