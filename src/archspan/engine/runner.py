"""Runs this rank's part of the list of actions.

Each block has an autograd graph of its own. Rows pass from block to block by name, and so do their gradients, which
lets gathers, reductions and transfers stand between blocks as actions rather than hide in hooks.
"""

from collections import deque
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache
from typing import cast

import torch
from torch import Tensor

from archspan.engine.batch import Batch
from archspan.engine.loads import Loads
from archspan.engine.stages import Stage, Stages
from archspan.nn.block import Rows
from archspan.nn.context import Context, PackedContext
from archspan.parallel.route import Transit, route
from archspan.parallel.schedule import Action, Transfer, participants, schedule
from archspan.parallel.world import World

SENDS_IN_FLIGHT = 4  # each keeps its tensor alive


@dataclass
class _Flight:
    """A micro-batch between the start of a stage's forward pass and the end of its backward pass."""

    context: Context
    rows: Rows = field(default_factory=dict)
    grads: Rows = field(default_factory=dict)
    tapes: dict[int, tuple[Rows, Rows | None]] = field(default_factory=dict)  # by block: inputs; outputs if kept

    def add_gradient(self, name: str, grad: Tensor) -> None:
        self.grads[name] = self.grads[name] + grad if name in self.grads else grad


class Runner:
    def __init__(self, stages: Stages, loads: Loads, recompute: str, world: World) -> None:
        self._stages, self._graph, self._recompute, self._world = stages, stages.graph, recompute, world
        self._peers, self._loads = world.devices, loads
        self.actions = cache(self._own_actions)
        self._flights: dict[tuple[int, int], _Flight] = {}
        self._outbox: dict[Transfer, Tensor] = {}
        self._inbox: dict[Transfer, Transit] = {}
        self._sent: deque[Transit] = deque()
        self.answers: list[tuple[Tensor, Tensor]] = []  # to what samples have asked: the sums to join, and the values

    def run(self, batch: Batch, training: bool, label: str = "") -> Tensor:
        """This rank's part of the batch's mean loss. In training, the shards then hold that loss's gradient."""
        self._loss = torch.zeros((), dtype=torch.float64, device=self._world.device)
        self._loads.clear()
        self.follow(self.actions(batch.micros, training), batch, training, label)
        for buffer in self._stages.buffers:
            if training and buffer.learns:
                buffer.finish_gradient()
        return self._loss

    def follow(self, actions: Iterable[Action | Transfer], batch: Batch, training: bool, label: str) -> None:
        self._batch, self._training = batch, training
        profiled = torch.autograd._profiler_enabled()
        with torch.autograd.set_multithreading_enabled(False):  # or each block's backward pass would change threads
            for action in actions:
                self._world.doing = label, action
                with torch.profiler.record_function(str(action)) if profiled else nullcontext():
                    self._transfer(action) if isinstance(action, Transfer) else self._act(action)
        while self._sent:
            self._sent.pop().wait()

    def _own_actions(self, micros: int, training: bool) -> list[Action | Transfer]:
        actions = schedule(self._graph, micros, training)
        return [action for action in actions if self._world.rank in participants(self._graph, action)]

    def _act(self, action: Action) -> None:
        stage = self._stages.all[action.stage]
        used, learning = stage.uses[action.block], (buffer for buffer in stage.owns[action.block] if buffer.learns)
        last = action.micro == self._batch.micros - 1
        match action.kind:
            case "gather":
                for buffer in used:
                    buffer.gather()
            case "forward" | "observe" | "backward":
                for buffer in used:
                    buffer.ready()
                (self._backward if action.kind == "backward" else self._forward)(stage, action)
            case "release":
                for buffer in used:
                    buffer.release()
            case "reduce":
                for buffer in learning:
                    buffer.reduce(last)
            case "settle":
                for buffer in learning:
                    buffer.settle(last)

    def _forward(self, stage: Stage, action: Action) -> None:
        key, block = (action.stage, action.micro), stage.blocks[action.block]
        if key not in self._flights:
            share = self._batch.share(stage.tower, action.micro, stage.tower.mesh.replica(self._world.rank) or 0)
            flight = self._flights[key] = _Flight(stage.tower.context(share, stage.cp, self._world.device))
            for transfer in self._transfers(action, backward=False, arriving=True):
                rows = self._receive(transfer).detach()
                flight.rows[transfer.edge.name] = rows.requires_grad_(self._training and transfer.edge.learns)

        flight = self._flights[key]
        inputs = {
            name: flight.rows[name].detach().requires_grad_(flight.rows[name].requires_grad) for name in block.reads
        }
        learns = self._training and any(tensor.requires_grad for tensor in (*inputs.values(), *block.weights()))
        recompute = self._recompute if learns and block.recomputes else "none"
        selective = flight.context.recomputation.active() if recompute == "selective" else nullcontext()
        with torch.set_grad_enabled(learns and recompute != "full"), selective:
            outputs = block(inputs, flight.context)
        if action.kind == "observe":
            return
        if learns:
            flight.tapes[action.block] = inputs, None if recompute == "full" else outputs
        flight.rows |= {name: rows.detach().requires_grad_(learns) for name, rows in outputs.items()}
        self._loads.take(flight.context.routed)
        if "loss" in outputs:
            self._loss += outputs["loss"].detach()
        elif "loss" in block.writes:
            self.answers.append(cast(PackedContext, flight.context).answered)

        if action.block == len(stage.blocks) - 1:
            for transfer in self._transfers(action, backward=False, arriving=False):
                self._outbox[transfer] = flight.rows[transfer.edge.name].detach()
            flight.rows.clear()
            self._batch.underway.set()
            if not flight.tapes:
                del self._flights[key]

    def _backward(self, stage: Stage, action: Action) -> None:
        flight, block = self._flights[action.stage, action.micro], stage.blocks[action.block]
        if action.block == len(stage.blocks) - 1:
            for transfer in self._transfers(action, backward=True, arriving=True):
                flight.add_gradient(transfer.edge.name, self._receive(transfer))

        grads = {name: flight.grads.pop(name, None) for name in block.writes if name == "loss" or name in flight.grads}
        if action.block in flight.tapes:
            inputs, outputs = flight.tapes.pop(action.block)
            with torch.enable_grad():
                outputs = outputs or block(inputs, flight.context)
            torch.autograd.backward([outputs[name] for name in grads], list(grads.values()))
            for name, rows in inputs.items():
                if rows.requires_grad:
                    flight.add_gradient(name, torch.zeros_like(rows) if rows.grad is None else rows.grad)

        if action.block == 0:
            for transfer in self._transfers(action, backward=True, arriving=False):
                self._outbox[transfer] = flight.grads[transfer.edge.name]
            del self._flights[action.stage, action.micro]

    def _transfers(self, action: Action, backward: bool, arriving: bool) -> list[Transfer]:
        """Those that arrive before a stage's pass, or leave after it."""
        edges = [edge for edge in self._graph.edges if edge.learns or not backward]
        at_target = arriving != backward
        own = [edge for edge in edges if action.stage == (edge.target if at_target else edge.source)]
        return [Transfer(edge, action.micro, backward) for edge in own]

    def _transfer(self, transfer: Transfer) -> None:
        ends = [self._stages.all[index] for index in (transfer.edge.source, transfer.edge.target)]
        owners_of = self._batch.owners_within if ends[0].tower is ends[1].tower else self._batch.owners
        owners = [owners_of(stage.tower, transfer.micro, stage.ranks) for stage in ends]
        like = torch.empty(0, transfer.edge.width, dtype=self._stages.storage.dtype, device=self._world.device)
        sources, targets = reversed(owners) if transfer.backward else owners
        transit = route(self._outbox.pop(transfer, None), sources, targets, like, self._peers)
        if transit.received is not None:
            self._inbox[transfer] = transit
            return
        self._sent.append(transit)
        if len(self._sent) > SENDS_IN_FLIGHT:
            self._sent.popleft().wait()

    def _receive(self, transfer: Transfer) -> Tensor:
        transit = self._inbox.pop(transfer)
        transit.wait()
        return transit.received  # type: ignore[return-value]
