"""Images as a model's own processor makes them: the tokens that stand for one, and its pixels.

The tokens follow from an image's height and width, so samples are packed and dealt out with no image decoded.
"""

import importlib
import json
import math
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from archspan.data.cache import fingerprint
from archspan.data.image_files import BadImage, decode, read_header
from archspan.data.marks import as_string, place_images
from archspan.data.sample import IGNORED, Image, Sample
from archspan.data.template import ChatTemplate
from archspan.data.tokenizer import begin_tokens
from archspan.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from archspan.data.prompts import Prompt

PROCESSORS = {"llava": ("CLIP", "Siglip", "Llava"), "idefics3": ("Idefics3",)}
"""For each type of model, what the names of its image processors start with."""
AROUND, GLOBAL = "<fake_token_around_image>", "<global-img>"

_LOADING = threading.Lock()  # transformers' lazy imports fail when threads race

Grid = tuple[int, int]
"""The rows and columns of tiles that come before the tile of the whole image: (0, 0) if that is the only one."""


class Run(NamedTuple):
    """The tokens that stand for an image."""

    tokens: np.ndarray
    spans: tuple[range, ...]  # of those, one for each tile

    def spans_from(self, start: int) -> tuple[range, ...]:
        return tuple(range(start + span.start, start + span.stop) for span in self.spans)


@dataclass(frozen=True)
class Imaging:
    folder: Path  # has the processor's files
    model_type: str  # a key of `PROCESSORS`
    tokens_per_tile: int
    image_token_id: int

    @cached_property
    def fingerprint(self) -> str:
        family, settings = self._settings
        return fingerprint(self.model_type, self.tokens_per_tile, self.image_token_id, family, settings)

    def token(self, tokenizer: "PreTrainedTokenizerBase") -> str:
        """How the image token is spelled."""
        token = str(tokenizer.added_tokens_decoder.get(self.image_token_id, ""))
        if tokenizer.encode(f"a{token}{token}a", add_special_tokens=False).count(self.image_token_id) != 2 or not token:
            raise InputError(
                f"model.tokenizer: the model's image token has the id {self.image_token_id}, which this tokenizer "
                "doesn't have as an added token that it finds anywhere in a text. Use the model's own tokenizer."
            )
        return token

    def grid(self, height: int, width: int) -> Grid:
        """The processor's own `get_number_of_image_patches` errs unless the longer side comes to whole tiles."""
        if self.model_type == "llava" or not (processor := self._processor).do_image_splitting:
            return 0, 0
        from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

        if processor.do_resize and processor.size.longest_edge:
            height, width = get_resize_output_image_size(
                np.broadcast_to(0, (height, width)), processor.size.longest_edge
            )
        elif processor.do_resize:
            height, width = processor.size.height, processor.size.width
        # The longer side is stretched to whole tiles, and the shorter follows it and is rounded up.
        side, aspect = processor.max_image_size["longest_edge"], width / height
        along = math.ceil(max(height, width) / side)
        across = math.ceil(int(along * side / aspect if width >= height else along * side * aspect) / side)
        rows, columns = (across, along) if width >= height else (along, across)
        return (rows, columns) if along > 1 else (0, 0)

    def run(self, tokenizer: "PreTrainedTokenizerBase", grid: Grid) -> Run:
        text = tile = self.token(tokenizer) * self.tokens_per_tile
        if self.model_type == "idefics3":
            rows, columns = (range(1, count + 1) for count in grid)
            lines = ["".join(f"{AROUND}<row_{row}_col_{column}>{tile}" for column in columns) for row in rows]
            text = "\n".join([*lines, ""]) + "\n" * bool(lines) + f"{AROUND}{GLOBAL}{tile}{AROUND}"
        tokens = np.array(tokenizer.encode(text, add_special_tokens=False, verbose=False), np.int64)
        starts = np.flatnonzero(tokens == self.image_token_id)[:: self.tokens_per_tile].tolist()
        return Run(tokens, tuple(range(start, start + self.tokens_per_tile) for start in starts))

    def pixels(self, path: str, grid: Grid, where: Callable[[], str]) -> np.ndarray:
        """[tiles, 3, side, side]. `where` is called only to name the row in an error."""
        try:
            picture = decode(path)
        except BadImage as error:
            raise InputError(f"{where()}: {error}") from None
        processor = self._processor
        try:
            values = np.asarray(processor(images=[picture])["pixel_values"], np.float32)
        except ValueError as error:
            raise InputError(f"{where()}: the model's processor refuses the image {path} ({error}).") from None
        tiles = values.reshape(-1, *values.shape[-3:])
        if self.grid(picture.height, picture.width) != grid or len(tiles) != grid[0] * grid[1] + 1:
            raise InputError(
                f"{where()}: the image {path} has other tiles than its header promised when the job began. "
                "If the file was changed, start the job again."
            )
        return tiles

    def prompt(self, tokenizer: "PreTrainedTokenizerBase", prompt: "Prompt", chat: bool) -> Sample:
        """Its turns have a mark for each of its images, or none, and then the images come first."""
        where, token = "generate.prompt", self.token(tokenizer)
        turns = [dict(turn) for turn in prompt.messages[0 if chat else -1 :]]
        files = place_images(turns, [], list(prompt.images), where)
        if chat:
            text = ChatTemplate(tokenizer, tokenizer.chat_template, where, token).prompt(turns, where, prompt.tools)
        else:
            text = as_string(turns[0]["content"], token)
        ids, begin = tokenizer.encode(text, add_special_tokens=False), begin_tokens(tokenizer)
        marked = np.array(ids if ids[: len(begin)] == begin else begin + ids, np.int64)
        places = np.flatnonzero(marked == self.image_token_id).tolist()
        if len(places) != len(files):
            raise InputError(f"{where}: has {token} {len(places)} times for {len(files)} images. Give each one mark.")
        parts, images, done = [], [], 0
        for place, file in zip(places, files, strict=True):
            try:
                grid = self.grid(*read_header(file)[:2])
            except BadImage as error:
                raise InputError(f"{where}: {error}") from None
            run = self.run(tokenizer, grid)
            parts.append(marked[done:place])
            images.append(Image(run.spans_from(sum(map(len, parts))), partial(self.pixels, file, grid, lambda: where)))
            parts.append(run.tokens)
            done = place + 1
        tokens = np.concatenate([*parts, marked[done:]])
        return Sample(tokens, np.full_like(tokens, IGNORED), (len(tokens),), tuple(images))

    @cached_property
    def _settings(self) -> tuple[str, dict[str, Any]]:
        """The family of the image processor, and its arguments."""
        settings = self._read("processor_config.json").get("image_processor") or self._read("preprocessor_config.json")
        if not settings:
            raise InputError(
                f"{self.folder} has no settings for an image processor. Add the model's preprocessor_config.json."
            )
        name = settings.get("image_processor_type") or settings.get("feature_extractor_type")
        family, known = re.sub("(ImageProcessor|FeatureExtractor).*", "", str(name)), PROCESSORS[self.model_type]
        if family not in known:
            raise InputError(
                f"{self.folder}: its image processor is {name}, and a model of type {self.model_type} needs that of "
                f"{' or '.join(known)}. Use the preprocessor_config.json of the model's encoder."
            )
        names = ("image_processor_type", "feature_extractor_type", "processor_class")
        return family, {key: value for key, value in settings.items() if key not in names}

    def _read(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.folder / name).read_bytes()))
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"{self.folder / name}: is not a readable JSON object ({error}). Copy it again.") from None

    @cached_property
    def _processor(self) -> Any:
        family, settings = self._settings
        with _LOADING:
            # In transformers 5.17, the top-level name of Idefics3's asks for torchvision, which it never uses.
            module = importlib.import_module(
                f"transformers.models.{family.lower()}.image_processing_pil_{family.lower()}"
            )
            return getattr(module, f"{family}ImageProcessorPil").from_dict(dict(settings))
