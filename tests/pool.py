"""Ranks that start once and run many jobs, each as if a launcher had started them for it."""

import gc
import multiprocessing
import os
import socket
import traceback
from multiprocessing.connection import wait

TIMEOUT = 300


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _serve(rank, pipe):
    import torch

    torch.set_num_threads(1)
    while job := pipe.recv():
        function, arguments, env = job
        os.environ.update(env, RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
        try:
            pipe.send((function(*arguments), None))
        except Exception as error:
            error.add_note(traceback.format_exc())
            pipe.send((None, error))
        gc.collect()  # closes the connections of a job that didn't go through a verb


class Pool:
    def __init__(self):
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(["archspan.jobs.train", "archspan.jobs.export", "archspan.jobs.eval"])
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
