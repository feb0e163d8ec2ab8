"""Models that feed the language model are more stages of the same graph, on any ranks and with any layout.

The toy feeders here have rows for a few tokens of some samples, as a vision encoder has, or for every token, as a
teacher has. One is added to the embedding, and the other skips the whole pipeline to the head.
"""

from contextlib import nullcontext
from functools import cache

import numpy as np
import pytest
import torch

from archspan.config.launcher import launched_rank
from archspan.config.load import load_settings
from archspan.engine.engine import Engine
from archspan.engine.objectives import next_token
from archspan.engine.tower import LanguageModel, Share, Tower
from archspan.jobs.launch import launch
from archspan.jobs.rendezvous import choose_device
from archspan.models.config import decoder_of
from archspan.nn.block import Block, Parts
from archspan.nn.context import PackedContext
from archspan.nn.layer import Layer
from archspan.nn.mlp import MLP
from archspan.nn.norm import RMSNorm
from archspan.parallel.boxes import Box
from archspan.parallel.mesh import Mesh
from archspan.parallel.weight import Weight, normal
from archspan.parallel.world import World
from tests.reference import random_samples
from tests.small import GPU, QWEN3, distance, worst

WIDTH, STEPS = QWEN3["hidden_size"], 3
SAMPLES = random_samples([(length,) for length in np.random.default_rng(1).integers(5, 60, 7 * STEPS)])


class Features(Block):
    reads, writes = (), {"hidden": WIDTH}

    def forward(self, rows, context):
        return {"hidden": torch.sin(context.tokens[:, None] * torch.arange(WIDTH, device=context.tokens.device) / 7)}


class Project(Block):
    """Uses its weight as a plugin's layer would, through plain autograd."""

    def __init__(self, name):
        super().__init__()
        self.name, self.writes = name, {name: WIDTH}
        self.weight = Weight([Box.all_of(f"{name}.projector", (WIDTH, WIDTH))], normal(0.02))

    def forward(self, rows, context):
        return {self.name: rows["hidden"] @ self.weight}


class Add(Block):
    def __init__(self, name):
        super().__init__()
        self.reads, self.writes = ("hidden", name), {"hidden": WIDTH}

    def forward(self, rows, context):
        return {"hidden": sum(rows.values())}


class Feeder(Tower):
    def __init__(self, name, mesh, learning):
        self.name, self.mesh, self.learning = name, mesh, learning

    def blocks(self, tp, ep):
        names = [f"{self.name}.{index}" for index in range(4)]
        pairs = [(RMSNorm(name, WIDTH, 1e-6), MLP(name, WIDTH, 48, Parts(tp), 0.1)) for name in names]
        blocks = [Features(), *(Layer(WIDTH, [pair]) for pair in pairs), Project(self.name)]
        for block in blocks:
            block.requires_grad_(self.learning == "all" or (self.learning == "projector" and block is blocks[-1]))
        return blocks

    def spans(self, sample):
        if self.name == "teacher":
            return super().spans(sample)
        length, count = len(sample.tokens), sample.tokens[0] % 3
        return [range(1, length // 3), range(length // 2, length - 1)][:count]

    def context(self, share, cp, device):
        own = [token for sample in share.samples for span in self.spans(sample) for token in sample.tokens[span]]
        tokens = torch.tensor(own + [0] * (share.rows - len(own)), device=device)
        own = tokens.view(self.mesh.tp, -1)[launched_rank().number % self.mesh.tp]
        return PackedContext(own, None, [share.rows], None, cp)


class Fed(LanguageModel):
    frozen = False

    def blocks(self, tp, ep):
        embedding, *layers, head = super().blocks(tp, ep)
        blocks = [embedding, Add("vision"), *layers, Add("teacher"), head]
        return [block.requires_grad_(not self.frozen) for block in blocks]


def towers_of(language, vision, teacher, learning):
    fed = Fed(decoder_of(QWEN3), language, Parts(objective=next_token))
    fed.frozen = learning == "projector"
    return [Feeder("vision", vision, learning), Feeder("teacher", teacher, "none"), fed]


def train(*job):
    def work(settings, world, *_):
        engine, steps = Engine(towers_of(*job), settings, world), []
        engine.load(None, None)
        numbers = [range(7 * step, 7 * step + 7) for step in range(STEPS)]
        for step, batch in enumerate(engine.loader.batches(SAMPLES.__getitem__, numbers), 1):
            totals = engine.gradient(batch, "")
            engine.optimizer.step(1e-3, totals.norm, step)
            steps.append((totals.loss, totals.grad_norm))
        steps.append((engine.mean_loss(engine.loader.batches(SAMPLES.__getitem__, numbers)), 0))
        return steps, [(box, tensor.cpu().numpy()) for box, tensor in engine.state()["weights"]]

    overrides = {"train.precision": "fp32", "train.micro_batch": 1, "data.seq_len": 64, "timeout_minutes": 1}
    return launch(load_settings(None, overrides), lambda *_: nullcontext(), work)


def run(pool, ranks, *job):
    results, weights = pool.run(ranks, train, *job), {}
    for box, values in (piece for _, pieces in results for piece in pieces):
        whole = Box.all_of(box.name, box.whole)
        whole.select(weights.setdefault(box.name, torch.full(whole.shape, torch.nan)), box)[:] = torch.tensor(values)
    return torch.tensor(results[0][0]), weights


@cache
def alone(pool, learning):
    return run(pool, 1, Mesh(), Mesh(), Mesh(), learning)


# Ranks, then the meshes of the language model, the vision encoder and the teacher.
JOBS = {
    "all on the same ranks": (2, Mesh(dp=2), Mesh(dp=2), Mesh(dp=2)),
    "same ranks, other tp": (4, Mesh(dp=2, cp=2), Mesh(dp=2, tp=2), Mesh(tp=4)),
    "each on its own": (4, Mesh(pp=2, first=2), Mesh(), Mesh(first=1)),
    "across a pipeline": (4, Mesh(pp=2, dp=2, vp=2, full=True), Mesh(dp=4, full=True), Mesh(dp=2, tp=2)),
    "on the pipeline's ends": (4, Mesh(pp=2, tp=2), Mesh(dp=2), Mesh(dp=2, first=2)),
    "dp 3 into dp 2": (6, Mesh(dp=2, first=4), Mesh(dp=3, full=True), Mesh(first=3)),
    "dp 2 into tp 2 x dp 3": (8, Mesh(dp=3, tp=2, first=2), Mesh(dp=2), Mesh(tp=2)),
    "pipelines into a pipeline": (8, Mesh(pp=2, cp=2, vp=2, first=4), Mesh(pp=2), Mesh(pp=2, first=2)),
}


@pytest.mark.parametrize("learning", ["all", "projector", "none"])
@pytest.mark.parametrize("job", [name for name, job in JOBS.items() if not GPU or job[0] <= 4])
def test_feeders_on_any_layout_match_one_process(job, learning, pool):
    ranks, *meshes = JOBS[job]
    steps, weights = run(pool, ranks, *meshes, learning)
    expected_steps, expected = alone(pool, learning)
    assert torch.allclose(steps, expected_steps, rtol=1e-4)
    assert worst(weights, expected) < 1e-4
    learners = {name.split(".")[0] for name in weights}
    assert learners == {"all": {"model", "vision"}, "projector": {"vision"}, "none": {"model"}}[learning]


def first_step_by_hand():
    """Loss and gradient norm through one autograd graph, with no stage, route or schedule."""
    world, towers = World(choose_device(0)), towers_of(Mesh(), Mesh(), Mesh(), "all")
    engine = Engine(towers, load_settings(None, {"train.precision": "fp32"}), world)
    engine.load(None, None)
    loss, targets = 0, sum(len(sample.tokens) for sample in SAMPLES[:7])
    for sample in SAMPLES[:7]:
        rows, length = {}, len(sample.tokens)
        for tower, stage in zip(towers, engine.stages.all, strict=True):
            context = tower.context(Share([sample], length, 1 / targets, targets), stage.cp, world.device)
            for block in stage.blocks:
                rows |= block({name: rows[name] for name in block.reads}, context)
            if tower.name in rows:
                places = [row for span in tower.spans(sample) for row in span]
                placed = torch.zeros(length, WIDTH, device=world.device)
                placed[places] = rows[tower.name][: len(places)]
                rows[tower.name] = placed
        rows["loss"].backward()
        loss += rows["loss"].item()
    return loss, engine.optimizer.squared_norm().item() ** 0.5


def test_one_process_puts_each_row_at_its_token(pool):
    steps, _ = alone(pool, "all")
    assert distance(steps[0], torch.tensor(pool.run(1, first_step_by_hand)[0])) < 1e-5
