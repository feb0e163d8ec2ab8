"""Ranks that start once and run many jobs, each as if a launcher had started them for it."""

import gc
import multiprocessing
import os
import secrets
import socket
import traceback
from contextlib import suppress
from multiprocessing.connection import wait

from tests.collector import set_aside

TIMEOUT = 300
PRELOADED = [
    *(f"archspan.jobs.{verb}" for verb in ("train", "export", "eval", "generate")),
    "archspan.cli",
    "hypothesis",
    "pytest",
    "torch.fx.experimental.symbolic_shapes",  # which the first backward pass imports
    "transformers.activations",
]


def free_port():
    """The first of three. They are below those that the kernel or a job under Slurm may take before they are used."""
    while True:
        first = 10000 + 3 * secrets.randbelow(3000)
        with suppress(OSError):
            for port in range(first, first + 3):
                with socket.socket() as probe:
                    probe.bind(("127.0.0.1", port))
            return first


def _serve(rank, pipe):
    import torch

    torch.set_num_threads(1)
    set_aside()
    while job := pipe.recv():
        function, arguments, env = job
        os.environ.update(env, RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
        try:
            pipe.send((function(*arguments), None))
        except Exception as error:
            error.add_note(traceback.format_exc())
            pipe.send((None, error))
        gc.collect()  # closes the connections of a job that didn't go through a verb
        set_aside()


class Pool:
    def __init__(self):
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(PRELOADED)
        self.workers, self.ports = [], {}

    def run(self, ranks, function, *arguments, per_node=None):
        """Every rank's result."""
        while len(self.workers) < ranks:
            ours, theirs = self.context.Pipe()
            process = self.context.Process(target=_serve, args=(len(self.workers), theirs), daemon=True)
            process.start()
            theirs.close()
            self.workers.append((process, ours))
        env = {
            "WORLD_SIZE": str(ranks),
            "LOCAL_WORLD_SIZE": str(per_node or ranks),
            "MASTER_PORT": str(self.ports.setdefault(ranks, free_port())),
            "ARCHSPAN_CACHE": os.environ["ARCHSPAN_CACHE"],
        }
        pipes = [pipe for _, pipe in self.workers[:ranks]]
        for pipe in pipes:
            pipe.send((function, arguments, env))
        try:
            answers = [pipe.recv() if wait([pipe], TIMEOUT) else (None, TimeoutError()) for pipe in pipes]
        except (EOFError, ConnectionError):
            answers = [(None, RuntimeError("The ranks ended; their error is in the captured output."))]
        for _, error in answers:
            if error:
                self.close()
                raise error
        return [result for result, _ in answers]

    def close(self):
        for process, _ in self.workers:
            process.kill()
            process.join()
        self.workers, self.ports = [], {}
