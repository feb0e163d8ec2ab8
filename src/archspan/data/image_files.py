"""An image file: what its header says, and its upright RGB picture. Errors name the file, and callers add the row."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

import PIL.Image
import xxhash
from PIL import ExifTags, ImageOps

EXCERPT_BYTES = 4096
SIDEWAYS = (5, 6, 7, 8)
"""The EXIF orientations that swap height and width."""


class BadImage(Exception):
    """A file that is missing, or no whole image."""


class Header(NamedTuple):
    height: int  # once it is upright
    width: int
    digest: int  # of the file's size and three excerpts, in 63 bits


def stamp(path: str) -> tuple[int, ...]:
    """What changes when the file does."""
    with _reading(path):
        stat = os.stat(path)  # noqa: PTH116, Path doubles the time, and every start does this for every image
    return stat.st_ino % (1 << 63), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def read_header(path: str) -> Header:
    with _reading(path), open(path, "rb") as file:  # noqa: PTH123
        size = os.fstat(file.fileno()).st_size
        state = xxhash.xxh3_64(str(size).encode())
        for start in (0, size // 2, max(size - EXCERPT_BYTES, 0)):
            state.update(os.pread(file.fileno(), EXCERPT_BYTES, start))
        with PIL.Image.open(file) as image:
            if image.mode.startswith(("I", "F")):
                raise ValueError("it has more than 8 bits a pixel, which a processor clips to white")
            width, height = image.size
            # A PNG's own `getexif` decodes it, to get at what may follow the pixels.
            early = image.format == "PNG" and not _has_late_metadata(file)
            exif = PIL.Image.Image.getexif(image) if early else image.getexif()
            if exif.get(ExifTags.Base.Orientation) in SIDEWAYS and image.format != "TIFF":  # whose size is upright
                width, height = height, width
    return Header(height, width, state.intdigest() >> 1)


def decode(path: str) -> PIL.Image.Image:
    """As transformers' `load_image` opens a file."""
    with _reading(path), PIL.Image.open(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        return image.convert("RGB")


def _has_late_metadata(png: BinaryIO) -> bool:
    place, after_pixels = 8, False
    while len(head := os.pread(png.fileno(), 8, place)) == 8:
        length, kind = struct.unpack(">I4s", head)
        if after_pixels and kind in (b"eXIf", b"tEXt", b"zTXt", b"iTXt"):
            return True
        place, after_pixels = place + length + 12, after_pixels or kind == b"IDAT"
    return False


@contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise BadImage(f"the image {path} doesn't exist. Check its path, and data.image_root for a row's.") from None
    except PIL.UnidentifiedImageError:
        raise BadImage(f"the image {path} is in no known format. Replace it, or leave it out.") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise BadImage(f"the image {path} cannot be read ({error}). Replace it, or leave it out.") from None
