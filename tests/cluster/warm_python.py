"""Stands in for `python -P -m MODULE ...`, by a fork of a process that has imported torch and transformers already.

`warm_python.py SOCKET` is that process, and ends with its stdin. With more words it is the stand-in. archspan itself is
imported anew for each, from its PYTHONPATH. Signals are not passed on, so tests of stopping use the real Python.
"""

import gc
import json
import os
import runpy
import signal
import socket
import sys
import threading
import traceback
from pkgutil import resolve_name

PRELOADED = (
    "torch.fx.experimental.symbolic_shapes",
    "transformers:AutoTokenizer",
    "transformers:PreTrainedTokenizerFast",
    "transformers.activations",
    "matplotlib.figure",
    "pyarrow.parquet",
    "pydantic:BaseModel",
    "typer",
)


def ask(address, words):
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"."], [0, 1, 2, os.open(".", os.O_RDONLY)])
        server.sendall(json.dumps([words, dict(os.environ)]).encode() + b"\n")
        return ord(server.recv(1) or b"\1")


def serve(address):
    listener = socket.create_server(address, family=socket.AF_UNIX)
    for name in PRELOADED:
        resolve_name(name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # leaves no zombies
    end_after(lambda: os.read(0, 1))
    while True:
        client, _ = listener.accept()
        with client:
            if os.fork() == 0:
                try:
                    client.sendall(bytes([run_for(client)]))
                finally:
                    os._exit(0)


def run_for(client):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    *streams, folder = socket.recv_fds(client, 1, 4)[1]
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    os.fchdir(folder)
    words, env = json.loads(client.makefile().readline())
    end_after(lambda: client.recv(1))
    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = env["PYTHONPATH"].split(os.pathsep)
    sys.executable = env["WARM_PYTHON"]  # for the ranks that it starts
    sys.argv = words[words.index("-m") + 1 :]
    try:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    except SystemExit as end:
        return end.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def end_after(wait):
    threading.Thread(target=lambda: (wait(), os._exit(1)), daemon=True).start()


if __name__ == "__main__":
    sys.exit(ask(sys.argv[1], sys.argv[2:]) if sys.argv[2:] else serve(sys.argv[1]))
