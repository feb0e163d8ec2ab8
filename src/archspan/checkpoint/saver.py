"""Writes checkpoints behind the training loop: each rank its own boxes, from a copy on the host, in a thread."""

import logging
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from archspan.checkpoint.manifest import MANIFEST, Kind, Manifest, RunState, StoredTensor, checksum, key_of
from archspan.checkpoint.store import PINNED, FolderStore
from archspan.config.schema import CheckpointSettings
from archspan.disk import flush
from archspan.errors import RunError
from archspan.parallel.boxes import Box
from archspan.parallel.buffer import round_up
from archspan.parallel.world import World

log = logging.getLogger(__name__)

State = Mapping[Kind, Sequence[tuple[Box, Tensor]]]


class Saver:
    def __init__(
        self, store: FolderStore, settings: CheckpointSettings, state: State, files: Mapping[str, bytes], world: World
    ) -> None:
        """`state` has this rank's live tensors, and `files` the config and tokenizer that go in every checkpoint."""
        self._store, self._settings, self._state, self._files, self._world = store, settings, state, files, world
        self._hosts = world.everyone("saving", host=True)
        self._thread = ThreadPoolExecutor(1, "saver")
        self._pending: list[Future[None]] = []
        self._copy: _HostCopy | None = None
        self._unpruned: Future[None] | None = None  # the newest save, until the older checkpoints go

    def save(self, run: RunState) -> None:
        self.wait()
        self._copy = self._copy or _HostCopy(self._state, self._world.device)
        self._copy.start()
        self._pending.append(self._thread.submit(self._write, run, self._copy))
        self._unpruned = self._pending[-1]

    def before_update(self) -> None:
        """Holds the optimizer back until the copy has the previous step's values, and raises a failed save's error."""
        if self._copy is not None:
            self._copy.fence()
        while self._pending and self._pending[0].done():
            self._pending.pop(0).result()

    def prune(self) -> None:
        """Call this once the newest checkpoint's weights have given a finite gradient."""
        if self._unpruned and self._world.rank == 0:
            self._pending.append(self._thread.submit(self._delete_old, self._unpruned))
        self._unpruned = None

    def wait(self) -> None:
        while self._pending:
            self._pending.pop(0).result()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._thread.shutdown()
            if self._copy is not None:
                self._copy.close()

    def _write(self, run: RunState, copy: "_HostCopy") -> None:
        step, sums, boxes, failure = run.progress.step, {}, [], None
        folder = self._store.staging(step)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for kind, pieces in copy.finished().items():
                if pieces:
                    path = folder / f"{kind}-{self._world.rank:05}.safetensors"
                    write_tensors({key_of(box): tensor for box, tensor in pieces}, path)
                    sums[path.name] = checksum(path)
                    boxes += [(kind, box, path.name) for box, _ in pieces]
        except Exception as error:  # whatever it is, the other ranks must hear of it rather than wait
            failure = f"rank {self._world.rank}: {error}"
        reports = self._hosts.share((sums, boxes, failure))
        failure = next((failure for _, _, failure in reports if failure), None)
        if self._world.rank == 0 and not failure:
            try:
                self._commit(run, folder, [report[:2] for report in reports])
            except Exception as error:
                failure = str(error)
        if self._world.rank == 0 and failure:  # or it would keep the disk too full to record the failure, or to resume
            shutil.rmtree(folder, ignore_errors=True)
        if failure := self._hosts.share(failure)[0]:
            raise RunError(
                f"Saving step {step} to {folder} failed ({failure}). The earlier checkpoints are intact. Mend that, "
                "and run the same command again."
            )
        log.debug("Saved step %d.", step)

    def _commit(self, run: RunState, folder: Path, reports: list[tuple[dict[str, str], list]]) -> None:
        manifest = Manifest(run=run, checksums={}, tensors={})
        for sums, boxes in reports:
            manifest.checksums.update(sums)
            for kind, box, file in boxes:
                tensors = manifest.tensors.setdefault(kind, {})
                stored = tensors.setdefault(box.name, StoredTensor(shape=box.whole, boxes=[]))
                stored.boxes.append((file, box.rows.start, len(box.rows), box.columns.start, len(box.columns)))
        for name, content in self._files.items():
            _write_bytes(folder / name, content)
            manifest.checksums[name] = checksum(folder / name)
        if self._stays(run.progress.step):  # also under a later start's `keep_every`
            (folder / PINNED).touch()
        _write_bytes(folder / MANIFEST, manifest.as_bytes())
        self._store.commit(run.progress.step)

    def _stays(self, step: int) -> bool:
        return (every := self._settings.keep_every) is not None and step % every == 0

    def _delete_old(self, newest: Future[None]) -> None:
        if newest.exception():
            return
        for step in self._store.steps()[: -self._settings.keep]:
            if not self._stays(step):
                try:
                    self._store.delete(step)
                except OSError as error:  # such as one that its owner has protected
                    log.warning("The checkpoint of step %d cannot be deleted (%s).", step, error.strerror)


class _HostCopy:
    """On a GPU the copy runs beside the next step's passes, which only read what it copies."""

    def __init__(self, state: State, device: torch.device) -> None:
        self._live = [tensor for pieces in state.values() for _, tensor in pieces]
        sizes = [round_up(tensor.nbytes, 8) for tensor in self._live]
        self._flat = torch.empty(sum(sizes), dtype=torch.uint8)
        parts = zip(self._flat.split(sizes), self._live, strict=True)
        self._copies = [part[: tensor.nbytes].view(tensor.dtype).view(tensor.shape) for part, tensor in parts]
        copies = iter(self._copies)
        self._state = {kind: [(box, next(copies)) for box, _ in pieces] for kind, pieces in state.items()}
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" and self._live else None
        if self._stream is not None:  # pinned in place, as PyTorch's pinned allocator rounds up to a power of two
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(self._flat.data_ptr(), self._flat.nbytes, 0))

    def start(self) -> None:
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            for copy, tensor in zip(self._copies, self._live, strict=True):
                copy.copy_(tensor, non_blocking=True)

    def fence(self) -> None:
        if self._stream is not None:
            torch.cuda.current_stream().wait_stream(self._stream)

    def finished(self) -> State:
        if self._stream is not None:
            self._stream.synchronize()
        return self._state

    def close(self) -> None:
        if self._stream is not None:
            torch.cuda.cudart().cudaHostUnregister(self._flat.data_ptr())


def write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    path.touch()
    mode = path.stat().st_mode  # as the user's umask has it; safetensors makes its files private
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        if not (number := re.search(r"os error (\d+)", str(error))):
            raise
        raise OSError(int(number[1]), os.strerror(int(number[1])), str(path)) from None
    path.chmod(mode)
    flush(path)


def _write_bytes(path: Path, content: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    flush(path)
