"""transformers as the reference, and our engine opened up for comparing with it."""

import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from archspan.checkpoint.model import open_model
from archspan.checkpoint.tensors import weight_files, whole_tensors
from archspan.config.load import load_settings
from archspan.config.rules import Placement
from archspan.data.sample import Sample
from archspan.data.tokenizer import load_tokenizer
from archspan.engine.engine import Engine
from archspan.engine.placing import towers_of
from archspan.jobs.rendezvous import choose_device
from archspan.parallel.world import World
from tests.small import whole


def save_reference(folder, fields, **options):
    """A random model as transformers saves it, in which no norm or bias has its trivial starting value."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**fields), attn_implementation="eager")
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
        for name, buffer in model.named_buffers():
            if name.endswith("correction_bias"):
                buffer += 0.05 * torch.randn_like(buffer)
    model.save_pretrained(folder, **options)
    load_tokenizer("bytes").save_pretrained(folder)
    return model


def as_in_files(model, tensors):
    """Some of a model's tensors under the names and in the shapes that transformers saves them with."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, state_dict={name: tensor.detach().clone() for name, tensor in tensors.items()})
        return whole(whole_tensors(weight_files(Path(folder))))


def gradients_of(model):
    return as_in_files(
        model, {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    )


def random_samples(lengths, vocabulary=257):
    """A sample for each tuple of documents' lengths."""
    draw = np.random.default_rng(0)
    return [Sample(*draw.integers(vocabulary, size=(2, sum(own))), own) for own in lengths]


def reference_loss(model, samples):
    """The mean over all targets, with each document run on its own."""
    total, count = 0, 0
    for sample in samples:
        tokens, targets = (
            torch.from_numpy(x).long().split(list(sample.lengths)) for x in (sample.tokens, sample.targets)
        )
        for own, wanted in zip(tokens, targets, strict=True):
            total += torch.nn.functional.cross_entropy(model(own[None]).logits[0].float(), wanted, reduction="sum")
            count += int((wanted >= 0).sum())
    return total / count


def open_engine(overrides, checkpoint=None):
    settings, world = load_settings(None, {"train.precision": "fp32"} | overrides), World(choose_device(0))
    model = open_model(settings.model, settings.seed)
    placement = Placement(model.decoder.sizes, settings.layout, 1, 1)
    engine = Engine(towers_of(model.decoder, settings, placement, world.device), settings, world)
    engine.load(model.weights(), checkpoint)
    return engine


def loss_and_gradients(engine, samples):
    (batch,) = engine.loader.batches(samples.__getitem__, [range(len(samples))])
    loss = engine.gradient(batch, "").loss
    learning = [buffer for buffer in engine.stages.buffers if buffer.learns]
    return loss, joined((piece.box, piece.of(buffer.gradient)) for buffer in learning for piece in buffer.pieces)


def joined(pieces):
    """One process's boxes as whole tensors."""
    parts = defaultdict(list)
    for box, tensor in pieces:
        parts[box.name, box.whole].append(tensor)
    return {name: torch.cat(own).view(shape) for (name, shape), own in parts.items()}
