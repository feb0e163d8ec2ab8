"""A job's stages and optimizer on this rank, with what the training loop asks of them."""

from collections.abc import Callable, Iterable, Sequence

import torch

from archspan.checkpoint.manifest import Checkpoint, Kind
from archspan.checkpoint.saver import State
from archspan.checkpoint.tensors import Random, Renamed, Tensors
from archspan.config.schema import Settings
from archspan.engine.batch import Batch, Loader
from archspan.engine.loads import Loads
from archspan.engine.memory import gradient_dtype
from archspan.engine.optimizer import Optimizer
from archspan.engine.runner import Runner
from archspan.engine.stages import Stages, Storage
from archspan.engine.teacher import as_teacher
from archspan.engine.totals import Totals
from archspan.engine.tower import Tower
from archspan.parallel.boxes import Box
from archspan.parallel.buffer import Buffer
from archspan.parallel.world import World

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp8": torch.bfloat16, "fp16": torch.float16}
MOMENTS: tuple[Kind, ...] = ("mean", "square")


class Engine:
    def __init__(self, towers: Sequence[Tower], settings: Settings, world: World) -> None:
        """The last tower has the loss. The settings' defaults must have been resolved."""
        dtype, self._world, self._seed = DTYPES[settings.train.precision or "fp32"], world, settings.seed
        micros = settings.train.global_batch / (towers[-1].mesh.dp * (settings.train.micro_batch or 1))
        storage = Storage(dtype, DTYPES[settings.optimizer.state], gradient_dtype(settings.optimizer, micros))
        self.stages = Stages(towers, storage, settings.data.seq_len, world)
        self.optimizer = Optimizer(self.stages.buffers, settings.optimizer, dtype, settings.seed, world)
        self.loads = Loads(self.stages, settings.train.balance_rate, world)
        self._frozen = settings.frozen | {"teacher"} | ({"language"} if settings.lora else set())
        self.runner = Runner(self.stages, self.loads, settings.train.recompute, world)
        self.loader = Loader(towers, settings.train.micro_batch or 1, world)

    def load(self, base: Tensors | None, checkpoint: Checkpoint | None, teacher: Tensors | None = None) -> None:
        """A weight comes from the checkpoint, or else from the base model, or else it is new, like an adapter."""
        new = Random((weight for buffer in self.stages.buffers for weight in buffer.weights), self._seed)
        others = base, teacher and Renamed(teacher, as_teacher), new
        # Without a name, the checkpoint's files are unmapped before the moments are read.
        load_weights(self.stages.buffers, [checkpoint.tensors("weights") if checkpoint else None, *others], self._world)
        if checkpoint is None:
            return
        for kind in MOMENTS:
            stored = checkpoint.tensors(kind)
            for box, tensor in self.state(every_copy=True)[kind]:
                self._world.doing = "loading", box.name
                tensor.copy_(stored.read(box, tensor.device))

    def state(self, every_copy: bool = False) -> State:
        """This rank's boxes of what learns. Without `every_copy`, each box is on one rank only."""
        state: dict[Kind, list[tuple[Box, torch.Tensor]]] = {"weights": [], "mean": [], "square": []}
        adjusted: dict[Buffer, dict[Kind, torch.Tensor]] = {
            buffer: {"weights": buffer.shard}
            for buffer in self.stages.buffers
            if buffer.weights[0].adjusted and buffer.weights[0].module not in self._frozen
        }
        for buffer, flats in (self.optimizer.state | adjusted).items():
            for kind, flat in flats.items() if every_copy or buffer.holders.primary else ():
                state[kind] += [(piece.box, piece.of(flat)) for piece in buffer.pieces]
        return state

    def gradient(self, batch: Batch, label: str, flags: Callable[[], Sequence[bool]] = tuple) -> Totals:
        """Queues a step's passes. `flags` is asked after them, so that what it says is fresh."""
        (main := self.stages.all[-1].tower).clear()
        loss, squared_norm = self.runner.run(batch, True, label), self.optimizer.squared_norm()
        self._world.doing = label, "the sum of loss and gradient norm"
        return Totals(
            loss, squared_norm, flags(), self.loads.summary() | main.figures(self._world.devices), self._world
        )

    def update(self, lr: float, norm: torch.Tensor, number: int) -> None:
        """Queues it. Nothing changes if the gradient's norm is not finite. `number` counts from 1."""
        self.optimizer.step(lr, norm, number)
        if "language" not in self._frozen:
            self.loads.adjust(norm)

    def mean_loss(self, batches: Iterable[Batch]) -> float:
        """Over all the batches' targets, without gradients."""
        total, targets = torch.zeros(1, dtype=torch.float64, device=self._world.device), 0
        for batch in batches:
            total += self.runner.run(batch, False, "validation") * batch.targets
            targets += batch.targets
        self._world.devices.sum(total)
        return total.item() / max(1, targets)

    def answers(self, batches: Iterable[Batch], sums: int) -> torch.Tensor:
        """[sums, 4] What the samples ask for, summed: tokens, their log-probabilities, the teacher's, and the KL."""
        total = torch.zeros(sums, 4, dtype=torch.float64, device=self._world.device)
        for batch in batches:
            self.runner.run(batch, False, "evaluation")
            while self.runner.answers:
                places, values = self.runner.answers.pop()
                total.index_add_(0, places, values.double())
        self._world.devices.sum(total)
        return total.cpu()


def load_weights(buffers: Iterable[Buffer], sources: Sequence[Tensors | None], world: World) -> None:
    """Each box comes from the first source that has its name."""

    def read(box: Box) -> torch.Tensor:
        world.doing = "loading", box.name
        return next(s for s in sources if s is not None and box.name in s.shapes).read(box, world.device)

    for buffer in buffers:
        buffer.fill(read)
