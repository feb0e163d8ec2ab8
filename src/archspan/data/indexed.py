"""Megatron's indexed format: a .bin of tokens back to back, and an .idx of sequences and documents.

After its header, the .idx has each sequence's length (i32) and byte offset (i64), then the first sequence of each
document followed by the number of sequences (i64).
"""

import bisect
import json
import os
import resource
import shutil
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash

from archspan.data.cache import identity
from archspan.disk import write_atomically
from archspan.errors import InputError

MAGIC = b"MMIDIDX\0\0"
HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, documents + 1
OFFSET = struct.Struct("<q")
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}
MAX_SEQUENCE = 2**31 - 1

HASH_WHOLE = 16 << 20
"""Bytes. A larger file is known by its size and by excerpts, since reading terabytes would hold up every start."""
EXCERPTS, EXCERPT_BYTES = 8, 4096


def pair(prefix: Path) -> tuple[Path, Path]:
    """The .bin and the .idx."""
    upper = Path(f"{prefix}.BIN"), Path(f"{prefix}.IDX")
    tokens, index = (path if path.exists() else path.with_suffix(path.suffix.lower()) for path in upper)
    return tokens, index


def token_dtype(vocab_size: int) -> np.dtype:
    """The type that Megatron's writers choose."""
    return np.dtype("<u2" if vocab_size < 65500 else "<i4")


class Indexed:
    """A pair, mapped into memory. Opening it takes the same time whatever its size."""

    def __init__(self, prefix: Path) -> None:
        self.path, index_path = self._paths = pair(prefix)
        self._bin, self._idx = _mapped(self.path), _mapped(index_path)
        self._seen = list(map(identity, self._paths))
        cure = "Copy the pair again, or write it anew with `archspan tokenize`."
        if len(self._idx) < HEADER.size or self._idx[: len(MAGIC)].tobytes() != MAGIC:
            raise InputError(f"{index_path}: doesn't start with the magic number of Megatron's index files. {cure}")
        _, version, code, sequences, bounds = HEADER.unpack_from(self._idx.data)
        if version != 1 or code not in DTYPES or bounds < 1:
            raise InputError(f"{index_path}: unknown header (version {version}, token type {code}). {cure}")
        size = HEADER.size + 12 * sequences + 8 * bounds
        if len(self._idx) not in (size, size + sequences):  # a byte of mode for each sequence may follow
            raise InputError(f"{index_path}: has {len(self._idx):,} bytes where its header says {size:,}. {cure}")
        self.lengths = np.frombuffer(self._idx, "<i4", sequences, HEADER.size)
        self.offsets = np.frombuffer(self._idx, "<i8", sequences, HEADER.size + 4 * sequences)
        self.first_sequences = np.frombuffer(self._idx, "<i8", bounds, HEADER.size + 12 * sequences)
        dtype = np.dtype(DTYPES[code])
        size = int(self.offsets[-1]) + int(self.lengths[-1]) * dtype.itemsize if sequences else 0
        if len(self._bin) != size:
            raise InputError(f"{self.path}: has {len(self._bin):,} bytes where its index says {size:,}. {cure}")
        if self.first_sequences[0] != 0 or self.first_sequences[-1] != sequences:
            raise InputError(f"{index_path}: its documents don't cover its {sequences:,} sequences. {cure}")
        self.tokens = self._bin.view(dtype)
        self.documents: int = bounds - 1

    def start(self, document: int) -> int:
        """The place of a document's first token. One past the last document gives the number of tokens."""
        sequence = self.first_sequences[document]
        return int(self.offsets[sequence]) // self.tokens.itemsize if sequence < len(self.offsets) else len(self.tokens)

    def documents_before(self, place: int) -> int:
        """How many documents start before a token. (NumPy's search would copy the arrays, which are unaligned.)"""
        return bisect.bisect_left(range(self.documents), place, key=self.start)

    def fingerprint(self) -> str:
        state = xxhash.xxh3_128(" ".join(str(path.stat().st_size) for path in self._paths).encode())
        for path in self._paths:
            for part in _excerpts(path):
                state.update(part)
        return state.hexdigest()

    def require_unchanged(self, fingerprint: str) -> None:
        """An edit in place shows through the mapping, and reading past a cut kills the process without a word.

        A file that was replaced or removed stays mapped as it was, and one that was only touched has its fingerprint.
        """
        with suppress(FileNotFoundError):
            now = list(map(identity, self._paths))
            edited = [path for path, a, b in zip(self._paths, self._seen, now, strict=True) if a[0] == b[0] and a != b]
            if edited and self.fingerprint() != fingerprint:
                raise InputError(f"{edited[0]}: was changed while this job read it. Restore it, and run again.")
            if edited:
                self._seen = now


class IndexedWriter:
    """Writes a pair in a folder beside it, and moves it into place when it is whole.

    After a kill, a writer with the same `key` goes back to the last `save`, and `progress` is what was saved.
    """

    def __init__(self, prefix: Path, dtype: np.dtype, key: str) -> None:
        self.prefix, self.dtype, self.key = prefix, dtype, key
        self.folder = Path(f"{prefix}.partial")
        self.folder.mkdir(parents=True, exist_ok=True)
        self._state = self.folder / "state.json"
        # The tokens; the number of tokens after each sequence; the number of sequences after each document.
        self._files = [(self.folder / name).open("a+b") for name in ("tokens", "sequences", "documents")]
        saved = json.loads(self._state.read_bytes()) if self._state.exists() else {}
        if saved.get("key") != key or any(f.tell() < size for f, size in zip(self._files, saved["sizes"], strict=True)):
            self._state.unlink(missing_ok=True)
            saved = {"sizes": [0, 0, 0], "open": 0, "progress": None}
        for file, size in zip(self._files, saved["sizes"], strict=True):
            file.truncate(size)
            file.seek(size)
        self.progress: Any = saved["progress"]
        self.tokens: int = saved["sizes"][0] // dtype.itemsize
        self.sequences: int = saved["sizes"][1] // OFFSET.size
        self.documents: int = saved["sizes"][2] // OFFSET.size
        self._open: int = saved["open"]  # tokens in the unfinished sequence

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for file in self._files:
            file.close()
        if not self._state.exists():  # finished, or nothing to carry on from
            shutil.rmtree(self.folder)

    def write(self, ids: Sequence[int]) -> None:
        if self._open + len(ids) > MAX_SEQUENCE:
            self.end_sequence()
        self._files[0].write(struct.pack(f"<{len(ids)}{self.dtype.char}", *ids))  # quicker than NumPy on a list
        self.tokens += len(ids)
        self._open += len(ids)

    def end_sequence(self) -> None:
        self._files[1].write(OFFSET.pack(self.tokens))
        self.sequences += 1
        self._open = 0

    def end_document(self) -> None:
        if self._open:
            self.end_sequence()
        self._files[2].write(OFFSET.pack(self.sequences))
        self.documents += 1

    def save(self, progress: object) -> None:
        for file in self._files:
            file.flush()
            os.fsync(file.fileno())
        state = {"key": self.key, "sizes": [f.tell() for f in self._files], "open": self._open, "progress": progress}
        write_atomically(self._state, json.dumps(state).encode())

    def finish(self) -> None:
        code = next(code for code, name in DTYPES.items() if self.dtype == name)
        with (self.folder / "index").open("wb") as index:
            index.write(HEADER.pack(MAGIC, 1, code, self.sequences, self.documents + 1))
            index.writelines(np.diff(bounds).astype("<i4").data for bounds in self._sequence_bounds())
            index.writelines((bounds[:-1] * self.dtype.itemsize).data for bounds in self._sequence_bounds())
            index.write(OFFSET.pack(0))
            self._files[2].seek(0)
            shutil.copyfileobj(self._files[2], index)
            for file in (index, self._files[0]):
                file.flush()
                os.fsync(file.fileno())
        # The index goes first and comes last, so that it never lies beside other tokens than its own.
        tokens_path, index_path = pair(self.prefix)
        index_path.unlink(missing_ok=True)
        (self.folder / "tokens").replace(tokens_path)
        (self.folder / "index").replace(index_path)
        self._state.unlink(missing_ok=True)

    def _sequence_bounds(self) -> Iterator[np.ndarray]:
        """In blocks, each of which starts with the last one's end."""
        self._files[1].seek(0)
        bounds = np.zeros(1, "<i8")
        while block := self._files[1].read(1 << 20):
            bounds = np.concatenate([bounds[-1:], np.frombuffer(block, "<i8")])
            yield bounds


def _mapped(path: Path) -> np.ndarray:
    # Each mapping keeps a descriptor open, and the usual soft limit of 1,024 is less than a large blend needs.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < hard:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    try:
        return np.asarray(np.memmap(path, np.uint8, "r")) if path.stat().st_size else np.empty(0, np.uint8)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error}). Indexed data needs both its .bin and its .idx.") from None


def _excerpts(path: Path) -> Iterator[bytes]:
    """Read, not taken from the mapping, where each touch would fetch the megabyte around it."""
    size = path.stat().st_size
    with path.open("rb") as file:
        if size <= HASH_WHOLE:
            yield from iter(lambda: file.read(1 << 20), b"")
            return
        for n in range(EXCERPTS):
            file.seek((size - EXCERPT_BYTES) * n // (EXCERPTS - 1) // 8 * 8)
            yield file.read(EXCERPT_BYTES)
