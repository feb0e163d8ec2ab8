"""The images of a tokenized corpus: each one's file, its conversation, and the tokens that stand for it.

The cache holds one token for an image, and its run of tokens is put in as a sample is read. So a million images take
megabytes there instead of gigabytes, and another processor or a replaced image needs no new tokenizing.
"""

import itertools
import json
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from archspan.data.cache import cache_folder, fingerprint, remembered
from archspan.data.convert import Conversion
from archspan.data.documents import Columns, Conversation, read_documents
from archspan.data.image_files import BadImage, read_header, stamp
from archspan.data.images import Grid, Imaging
from archspan.data.indexed import Indexed
from archspan.data.progress import progress
from archspan.data.sample import Image
from archspan.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

THREADS, FILES_PER_TASK = 16, 512
"""For looking at files, which on a shared file system is mostly waiting."""


class Album:
    """Opening it looks at every file, and reads the headers unless the cache has them for these very files."""

    def __init__(
        self,
        conversion: Conversion,
        indexed: Indexed,
        imaging: Imaging,
        tokenizer: "PreTrainedTokenizerBase",
        where: Callable[[int], str],
    ) -> None:
        self._imaging, self._where = imaging, where
        cache = cache_folder(conversion.data)
        listing = remembered(cache / f"{conversion.key}.images", partial(_listing, conversion, indexed.documents))
        owners, files, names = json.loads(listing)
        self._owners = np.array(owners, np.int64)  # the conversation of each image, in rising order
        self.paths = self._paths(conversion, files, names)

        stamps = fingerprint(conversion.key, xxhash.xxh3_128_hexdigest(self._of_each(stamp)))
        stored = remembered(cache / f"{stamps}.headers", partial(self._of_each, read_header))
        self.fingerprint = fingerprint(imaging.fingerprint, xxhash.xxh3_128_hexdigest(stored))

        self._headers = np.frombuffer(stored, "<i8").reshape(-1, 3)
        sizes, self._sizes = np.unique(self._headers[:, :2], axis=0, return_inverse=True)
        self._grids = [imaging.grid(height, width) for height, width in sizes.tolist()]  # for each distinct size
        self._runs = {grid: imaging.run(tokenizer, grid) for grid in set(self._grids)}
        added = np.array([len(self._runs[grid].tokens) - 1 for grid in self._grids], np.int64)
        self.lengths = indexed.lengths.astype(np.int64)  # of the conversations, with their images' tokens
        np.add.at(self.lengths, self._owners, added[self._sizes.ravel()])

    def expand(self, conversation: int, stored: np.ndarray, room: int, start: int) -> tuple[np.ndarray, list[Image]]:
        """A conversation with its images' tokens, cut to `room` or before the image that would cross it.

        Tokens come and go as `ChatEncoder` stores them. `start` is the conversation's place in its sample.
        """
        token, first = self._imaging.image_token_id, int(np.searchsorted(self._owners, conversation))
        places = np.flatnonzero((stored == token) | (stored == ~token)).tolist()
        parts, images, done, length = [], [], 0, 0
        for number, place in enumerate(places, first):
            run = self._runs[grid := self._grids[self._sizes.flat[number]]]
            length += place - done
            if length + len(run.tokens) > room:
                stored = stored[:place]
                break
            images.append(Image(run.spans_from(start + length), partial(self._pixels, number, grid)))
            parts += [stored[done:place], ~run.tokens]
            done, length = place + 1, length + len(run.tokens)
        return np.concatenate([*parts, stored[done:]])[:room], images

    def _pixels(self, image: int, grid: Grid) -> np.ndarray:
        pixels = self._imaging.pixels(path := self.paths[image], grid, partial(self._where, int(self._owners[image])))
        with suppress(BadImage):
            if list(read_header(path)) == self._headers[image].tolist():
                return pixels
        raise self._bad(image, f"the image {path} was changed while this job ran. Restore it, and run again.")

    def _paths(self, conversion: Conversion, files: list[int], names: list[str]) -> list[str]:
        root = conversion.data.image_root
        folders = [Path(root).expanduser().absolute() if root else file.folder for file in conversion.corpus.files]
        roots = [str(folder or "") for folder in folders]
        paths = [os.path.join(roots[file], name) for file, name in zip(files, names, strict=True)]  # noqa: PTH118
        if None in folders:
            for number, path in enumerate(paths):
                if not Path(path).is_absolute():
                    raise self._bad(number, f"the image {path} has no folder to lie in. Set data.image_root.")
        return paths

    def _of_each(self, look: Callable[[str], tuple[int, ...]]) -> bytes:
        """The numbers that `look` gives for each image, as int64."""

        def task(start: int) -> bytes:
            found = []
            for number, path in enumerate(self.paths[start : start + FILES_PER_TASK], start):
                try:
                    found.append(look(path))
                except BadImage as error:
                    raise BadImage(number, str(error)) from None
            return np.array(found, "<i8").tobytes()

        parts, total = [], len(self.paths)
        try:
            with ThreadPoolExecutor(THREADS) as pool, progress("Checking images", "files") as report:
                for part in pool.map(task, range(0, total, FILES_PER_TASK)):
                    parts.append(part)
                    done = min(len(parts) * FILES_PER_TASK, total)
                    report(done / total, done)
        except BadImage as error:  # named here, since finding a row reads its file again
            raise self._bad(*error.args) from None
        return b"".join(parts)

    def _bad(self, image: int, problem: str) -> InputError:
        return InputError(f"{self._where(int(self._owners[image]))}: {problem}")


def _listing(conversion: Conversion, conversations: int) -> bytes:
    """Three columns: each image's conversation, the data file that names it, and that name."""
    columns = Columns(conversion.data.fields)
    documents = (
        (index, document)
        for index, file in enumerate(conversion.corpus.files)
        for row in file.rows(lambda _: None)
        for document in read_documents(row, columns, images=True)
    )
    found = [
        (number, index, name)
        for number, (index, document) in enumerate(itertools.islice(documents, conversations))
        if isinstance(document, Conversation)
        for name in document.images
    ]
    return json.dumps([[image[column] for image in found] for column in range(3)]).encode()
