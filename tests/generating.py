"""A model's logits through the cache that generation uses."""

import numpy as np
import torch

from archspan.checkpoint.model import open_model
from archspan.config.schema import ModelSettings
from archspan.data.sample import Sample
from archspan.engine.resident import Resident
from archspan.jobs.rendezvous import choose_device
from archspan.nn.cached import Cache, CachedContext, FillingContext


def opened(path):
    return open_model(ModelSettings(path=str(path)), 0)


def resident(path, draft=None):
    model, draft = opened(path), draft and opened(draft)
    return Resident(
        model.decoder, model.weights(), torch.float32, choose_device(0), draft and (draft.decoder, draft.weights())
    )


@torch.no_grad()
def our_logits(path, tokens, steps=(), images=()):
    """The last tokens go in `steps` of so many, in the second of two slots."""
    model, tokens, first = resident(path), np.array(tokens), len(tokens) - sum(steps)
    cache, fed = Cache(2, len(tokens) + 3), model.image_rows(Sample(tokens, tokens, (len(tokens),), images)) or ()
    context = FillingContext(cache, [tokens[:first]], [1], model.device)
    logits = [model.head.logits(model.run(context, *(own[:first] for own in fed))["hidden"], context)]
    for count in steps:
        both = torch.from_numpy(tokens[first : first + count]).to(model.device).repeat(2, 1)
        context = CachedContext(cache, both, both.new_tensor([0, first]))
        rows = model.run(context, *(torch.cat([own[first : first + count]] * 2) for own in fed))
        logits.append(model.head.logits(rows["hidden"][count:], context))
        context.keep(both.new_full((2,), count - 1))
        first += count
    return torch.cat(logits).cpu()
