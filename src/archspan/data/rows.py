"""Files to rows, a little at a time. This is the one place that knows how each format is spelled."""

import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import Any, NamedTuple, TextIO

import pyarrow as pa
import pyarrow.parquet

from archspan.errors import InputError

MAX_ROW = 64 << 20
"""Characters in a row. A text file is one document of any size."""
BLOCK = 1 << 16

COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_BLANK = re.compile(r"\s*")


class Row(NamedTuple):
    where: str  # the file and line, for messages
    value: Any  # the columns by name, a string, or a text file's blocks as an iterator


def format_of(name: str) -> str | None:
    """The extension that says how to read a file, if there is a reader for it."""
    path = PurePath(name.lower())
    suffix = PurePath(path.stem).suffix if path.suffix in COMPRESSIONS else path.suffix
    return suffix if suffix in TEXT_READERS or path.suffix == ".parquet" else None


def read_rows(path: Path, name: str, on_read: Callable[[int], None] = lambda _: None) -> Iterator[Row]:
    """The rows of the file that messages call `name`. `on_read` hears how many of its bytes have been read."""
    try:
        if (suffix := format_of(name)) == ".parquet":
            yield from _parquet(path, name, on_read)
            return
        compression = COMPRESSIONS.get(PurePath(name.lower()).suffix)
        with _Watched(path, name, compression, on_read) as stream:
            # Bad bytes are let through here so that `require_unicode` can say which line they are on.
            text = io.TextIOWrapper(io.BufferedReader(stream, BLOCK), encoding="utf-8-sig", errors="surrogateescape")
            yield from TEXT_READERS[str(suffix)](text, name)
    except (OSError, ValueError, OverflowError, pa.ArrowException) as error:
        raise _unreadable(name, error) from None


def require_unicode(text: str, name: str, line: int | None = None) -> str:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            where = name if line is None else _at(name, line + text.count("\n", 0, error.start))
            raise InputError(f"{where}: this is not valid Unicode text. Save the file as UTF-8.") from None
    return text


def too_long(where: str) -> InputError:
    return InputError(f"{where}: this row has more than {MAX_ROW:,} characters. Split it, or save it as a .txt file.")


class _Watched(io.RawIOBase):
    """A file's bytes, decompressed, with a report of how far the reading has got."""

    def __init__(self, path: Path, name: str, compression: str | None, on_read: Callable[[int], None]) -> None:
        self.name, self.on_read = name, on_read
        self.file = pa.OSFile(str(path))
        self.stream = pa.input_stream(self.file, compression=compression)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count = self.stream.readinto(buffer)
        except OSError as error:  # a text file's blocks are read outside `read_rows`
            raise _unreadable(self.name, error) from None
        self.on_read(self.file.tell())
        return count


def _unreadable(name: str, error: Exception) -> InputError:
    return InputError(f"{name}: cannot be read ({error}). Check that it is whole, and is what its extension says.")


def _at(name: str, line: int) -> str:
    return f"{name}, line {line}"


def _plain(text: TextIO, name: str) -> Iterator[Row]:
    def blocks() -> Iterator[str]:
        line = 1
        while block := text.read(BLOCK):
            yield require_unicode(block, name, line)
            line += block.count("\n")

    yield Row(name, blocks())


def _lines(text: TextIO, name: str) -> Iterator[str]:
    for number in itertools.count(1):
        if not (line := text.readline(MAX_ROW + 1)):
            return
        if len(line) > MAX_ROW:
            raise too_long(_at(name, number))
        yield require_unicode(line, name, number)


def _json_lines(text: TextIO, name: str) -> Iterator[Row]:
    for number, line in enumerate(_lines(text, name), 1):
        if line := line.strip().removeprefix("\ufeff"):  # files joined by `cat` keep their byte-order marks
            try:
                yield Row(_at(name, number), json.loads(line))
            except (ValueError, RecursionError) as error:
                cure = "Mend the row; or, if rows span lines, name the file .json."
                raise _not_json(_at(name, number), error, cure) from None


def _json(text: TextIO, name: str) -> Iterator[Row]:
    """The items of an array, or values one after another, as in the many .json files that are really JSON Lines."""
    decoder = json.JSONDecoder()
    buffer, place, line = "", 0, 1

    def read_more() -> bool:
        nonlocal buffer, place
        buffer, place = buffer[place:], 0
        if len(buffer) > MAX_ROW:
            raise too_long(_at(name, line))
        block = text.read(min(max(BLOCK, len(buffer)), MAX_ROW + 1 - len(buffer)))
        buffer += require_unicode(block, name, line + buffer.count("\n"))
        return bool(block)

    def move_to(end: int) -> None:
        nonlocal place, line
        line, place = line + buffer.count("\n", place, end), end

    def peek() -> str:
        while True:
            move_to(_BLANK.match(buffer, place).end())  # type: ignore[union-attr]
            if place < len(buffer) or not read_more():
                return buffer[place : place + 1]

    def take(mark: str) -> bool:
        if found := peek() == mark:
            move_to(place + 1)
        return found

    def row() -> Row:
        while True:
            try:
                value, end = decoder.raw_decode(buffer, place)
            except json.JSONDecodeError as error:
                where = _at(name, line + buffer.count("\n", place, error.pos))
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(buffer) - len(r"\ud83d\ude00")
                if not (cut_short and read_more()):
                    raise _not_json(where, error) from None
            except (ValueError, RecursionError) as error:
                raise _not_json(_at(name, line), error) from None
            else:
                where = _at(name, line)
                move_to(end)
                return Row(where, value)

    while peek():
        if not take("["):
            yield row()
            continue
        while not take("]"):
            yield row()
            if not take(",") and peek() != "]":
                raise _not_json(_at(name, line), ValueError("Expecting ',' or ']'"))


def _not_json(where: str, error: Exception, cure: str = "Mend or remove the row.") -> InputError:
    return InputError(f"{where}: not valid JSON ({getattr(error, 'msg', error)}). {cure}")


def _table(text: TextIO, name: str) -> Iterator[Row]:
    lines, top = itertools.tee(_lines(text, name))
    first = next((line for line in top if line.strip()), "")
    del top
    csv.field_size_limit(MAX_ROW)
    delimiter = max("\t,;" if format_of(name) == ".tsv" else ",;\t", key=first.count)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=f"{delimiter} " in first, strict=True)
    header: list[str] = []
    line = 1
    try:
        for cells in reader:
            where, line = _at(name, line), reader.line_num + 1
            if not any(map(str.strip, cells)):
                continue
            if not header:
                header = cells
                if twice := [cell for cell in cells if cell.strip() and cells.count(cell) > 1]:
                    raise InputError(f"{where}: two columns are named {twice[0]!r}. Rename one.")
            elif len(cells) < len(header) or any(cells[len(header) :]):
                raise InputError(
                    f"{where}: {len(cells)} cells under a header of {len(header)}. "
                    f"The header must be the first line, and a cell with {delimiter!r} or a line break needs quotes."
                )
            else:
                yield Row(where, dict(zip(header, cells, strict=False)))
    except csv.Error as error:
        raise InputError(f"{_at(name, line)}: not valid CSV ({error}). Check the row's quotes.") from None


def _parquet(path: Path, name: str, on_read: Callable[[int], None]) -> Iterator[Row]:
    size, number = path.stat().st_size, 0
    # With a buffer, a row group is streamed instead of being read whole.
    with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        # Times are never text, and Python cannot hold all of them.
        wanted = [column.name for column in file.schema_arrow if not pa.types.is_temporal(column.type)]
        for batch in file.iter_batches(batch_size=256, columns=wanted, use_threads=False):
            for columns in batch.to_pylist():
                number += 1
                yield Row(f"{name}, row {number}", {key: _without_nulls(value) for key, value in columns.items()})
            on_read(size * number // file.metadata.num_rows)


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all the others, which a model would learn to write in its tool calls."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


TEXT_READERS = {
    ".txt": _plain,
    ".text": _plain,
    ".md": _plain,
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": _table,
    ".tsv": _table,
}
