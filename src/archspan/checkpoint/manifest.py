"""The format of a checkpoint: safetensors files of boxes, and the manifest that commits them."""

import json
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, get_args

import xxhash
from pydantic import BaseModel

from archspan.checkpoint.tensors import Entry, Files
from archspan.errors import InputError
from archspan.parallel.boxes import Box
from archspan.parallel.group import Group

FORMAT_VERSION = 1
MANIFEST = "manifest.json"

Kind = Literal["weights", "mean", "square"]  # master weights, and the optimizer's first and second moments


class Damaged(InputError):
    """A checkpoint's files are not what was written. Its argument says which, and how."""

    def __str__(self) -> str:
        return f"{self.args[0]} Restore it, or name an earlier checkpoint's folder."


class Origin(BaseModel):
    """The weights that a run began with. A checkpoint that has only what learns needs them."""

    path: str | None  # a hub id or an absolute folder; None for random weights
    revision: str | None = None
    seed: int | None = None
    fingerprint: str
    vision: "Origin | None" = None  # an encoder that was joined to them, by a projector drawn from `seed`


class Progress(BaseModel):
    step: int = 0
    updates: int = 0  # steps that were not skipped
    samples: int = 0
    tokens: int = 0
    lr: float = 0.0  # of the last step


class DataState(BaseModel):
    fingerprint: str
    first_sample: int  # where this run's stream began: 0, or the place of a fork
    first_positions: dict[str, int]  # how far each source had got there
    positions: dict[str, int]  # and how far now


class RunState(BaseModel):
    """All that a run carries over, other than tensors."""

    progress: Progress
    data: DataState
    origin: Origin
    teacher: Origin | None = None
    tokenizer: str | None  # its name, where its files are not in the checkpoint
    settings: dict[str, Any]


class StoredTensor(BaseModel):
    shape: tuple[int, ...]
    boxes: list[tuple[str, int, int, int, int]]  # file, first row, rows, first column, columns


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    run: RunState
    checksums: dict[str, str]  # of every other file
    tensors: dict[Kind, dict[str, StoredTensor]]

    def as_bytes(self) -> bytes:
        content = self.model_dump(mode="json")
        return json.dumps(content | {"checksum": _checksum_of_json(content)}).encode()


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        """Verifies the manifest and the small files. `verify` does the tensors."""
        try:
            checkpoint = cls(folder, _manifest_in((folder / MANIFEST).read_bytes(), folder))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise Damaged(f"{folder / MANIFEST} is missing or damaged ({str(error).splitlines()[0]}).") from None
        small = [name for name in checkpoint.manifest.checksums if not name.endswith(".safetensors")]
        checkpoint._compare(small, Group())
        return checkpoint

    @property
    def run(self) -> RunState:
        return self.manifest.run

    def tensors(self, kind: Kind) -> Files:
        entries = []
        for name, stored in self.manifest.tensors.get(kind, {}).items():
            for file, row, rows, column, columns in stored.boxes:
                box = Box(name, stored.shape, range(row, row + rows), range(column, column + columns))
                entries.append(Entry(box, self.folder / file, key_of(box)))
        return Files(entries)

    def verify(self, hosts: Group, moments: bool = True) -> None:
        """The ranks share the files out. All of them raise if one finds damage."""
        kinds = get_args(Kind) if moments else ("weights",)
        self._compare([name for name in self.manifest.checksums if name.partition("-")[0] in kinds], hosts)

    def _compare(self, names: list[str], hosts: Group) -> None:
        own = {self.folder / name: self.manifest.checksums[name] for name in names[hosts.index :: hosts.size]}
        faults = [f"{path} {fault}." for path, written in own.items() if (fault := _fault_of(path, written))]
        if faults := [fault for found in hosts.share(faults) for fault in found]:
            raise Damaged(faults[0])


def key_of(box: Box) -> str:
    """A box's name in its file."""
    return f"{box.name}@{box.rows.start},{box.columns.start}"


def checksum(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


@lru_cache(2)
def _manifest_in(text: bytes, folder: Path) -> Manifest:
    """A job opens a checkpoint many times, and one with many experts or ranks takes a second to parse."""
    content = json.loads(text)
    if (version := content["format_version"]) > FORMAT_VERSION:
        raise InputError(f"{folder} has format version {version}, which needs a newer archspan.")
    if content.pop("checksum") != _checksum_of_json(content):
        raise ValueError("it does not match its checksum")
    return Manifest.model_validate(content)


def _fault_of(path: Path, written: str) -> str | None:
    try:
        return None if checksum(path) == written else "does not match its checksum"
    except FileNotFoundError:
        return "is missing"
    except OSError as error:
        return f"cannot be read ({error.strerror})"


def _checksum_of_json(content: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(content).encode())
