"""`archspan quantize`: calibrates a model, and writes it in NVFP4, FP8 or INT4."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, cast

from rich.console import Console

from archspan.checkpoint.model import StoredModel
from archspan.checkpoint.quantized import Packed, packing_of
from archspan.checkpoint.tensors import Tensors
from archspan.config.quantize import QuantizeSettings
from archspan.config.schema import Settings
from archspan.data.sample import Sample
from archspan.data.stream import Data
from archspan.engine.calibration import Calibration
from archspan.engine.engine import DTYPES
from archspan.engine.memory import FORWARD_ROWS
from archspan.errors import InputError
from archspan.jobs.launch import launch
from archspan.jobs.model_folder import STAGING, claimed, plan_of, write_folder
from archspan.jobs.opening import LazyTokenizer, data_for, open_to_quantize, placed, precision_of
from archspan.jobs.progress import counting
from archspan.jobs.watch import patiently
from archspan.models import Decoder
from archspan.parallel.world import World
from archspan.quant.description import Quantization

log = logging.getLogger(__name__)


class _Inputs(NamedTuple):
    original: StoredModel
    quantized: StoredModel
    data: Data | None


def quantize(settings: Settings) -> Path:
    return Path(launch(settings, _prepared, _quantize_on_rank))


def calibrated(
    decoder: Decoder, weights: Tensors, data: Data | None, settings: Settings, folder: Path, world: World
) -> Tensors:
    """The packed tensors of the quantized `decoder`, in files below `folder`. Every rank calls this."""
    options, scheme = settings.quantize or QuantizeSettings(), cast(Quantization, decoder.quantization).scheme
    samples = min(options.samples, data.epoch or options.samples) if data and _needs_data(decoder, options) else 0
    if 0 < samples < options.samples:
        log.warning("data.path has only %d of quantize.samples = %d sequences.", samples, options.samples)
    log.info(
        "Quantizing %d matrices to %s%s by %s, with %d sequences on %d rank(s).",
        len(decoder.quantized_matrices), scheme.format, "" if scheme.inputs else " (weights only)", options.method,
        samples, world.size,
    )  # fmt: skip
    (folder := folder / "calibration").mkdir(parents=True, exist_ok=True)
    ep, dtype = math.gcd(settings.layout.ep, world.size), DTYPES[precision_of(settings)]
    calibration = Calibration(decoder, weights, options.method, ep, dtype, folder, world)
    micro_batch = settings.train.micro_batch or max(1, FORWARD_ROWS[world.device.type] // settings.data.seq_len)
    stream = data.stream() if data else list[Sample]()
    return calibration.run(stream.__getitem__, samples, micro_batch, counting("blocks"))


@contextmanager
def _prepared(settings: Settings, ranks: int, per_node: int) -> Iterator[_Inputs]:
    out, inputs = settings.out_folder, _open(settings, ranks, per_node)
    weights, decoder = inputs.original.weights(), inputs.quantized.decoder
    plan = plan_of(inputs.quantized, weights, Packed(weights, decoder, packing_of(decoder)), settings, ranks)
    with claimed(out, inputs.original.origin, plan):
        yield inputs


def _open(settings: Settings, ranks: int, per_node: int) -> _Inputs:
    options, (original, quantized) = settings.quantize or QuantizeSettings(), open_to_quantize(settings)
    placed(quantized, None, settings, None, per_node)
    placed(original, None, settings, ranks, per_node)  # calibration cuts no matrix, so the scales' rule does not apply
    if not _needs_data(quantized.decoder, options):
        return _Inputs(original, quantized, None)
    if not settings.data.path:
        raise InputError("data.path is not set. Name text or conversations to calibrate on, like those it will serve.")
    data = data_for(LazyTokenizer(original), settings, whole=True)
    if settings.data.path == "mock" and original.origin.path:
        log.warning("Random tokens calibrate a trained model badly. Name real text in data.path.")
    if original.decoder.vision and not any(data.stream()[number].images for number in range(options.samples)):
        log.warning("The samples have no image, so the rows of images will meet scales that were not made for them.")
    return _Inputs(original, quantized, data)


def _needs_data(decoder: Decoder, options: QuantizeSettings) -> bool:
    scheme = cast(Quantization, decoder.quantization).scheme
    return options.method == "gptq" or scheme.inputs == "static" or scheme.kv_cache


def _quantize_on_rank(settings: Settings, world: World, console: Console, inputs: _Inputs | None) -> str:
    with patiently(world):
        original, quantized, data = inputs or _open(settings, world.size, world.per_node)
        weights = original.weights(world.hosts)
        world.hosts.share(None)
    out, start = settings.out_folder, time.perf_counter()
    packed = calibrated(quantized.decoder, weights, data, settings, out / STAGING, world)
    options = (settings.quantize or QuantizeSettings()).model_dump(exclude_none=True)
    record = options | {"data": data and settings.data.path, "seconds": round(time.perf_counter() - start, 2)}
    write_folder(out, quantized, plan_of(quantized, weights, packed, settings, world.size), world, quantize=record)
    return str(out)
