"""The process of a rank that `spawn` started. Its one argument is the folder through which the two talk."""

import faulthandler
import gc
import json
import os
import signal
import sys
import threading
from pathlib import Path


def main(folder: Path) -> None:
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()

    # These take seconds, in which the parent may die.
    gc.disable()
    from pkgutil import resolve_name

    import torch.distributed as dist

    from archspan.config.launcher import launched_rank
    from archspan.config.schema import Settings
    from archspan.jobs.launch import as_rank
    from archspan.registry import load_plugins

    job, rank = json.loads((folder / "job.json").read_bytes()), launched_rank()
    settings = Settings.model_validate(job["settings"])
    load_plugins(settings.plugins)
    if rank is None:
        sys.exit("archspan starts its workers itself.")
    work = resolve_name(job["work"])
    gc.freeze()  # so that no collection walks over what was imported
    gc.enable()
    result = as_rank(
        rank,
        settings,
        None,
        work,
        dist.FileStore(str(folder / "store")),
        lambda error: (folder / "failure.json").write_text(json.dumps([error.status, str(error)])),
    )
    if rank.number == 0:
        (folder / "result.json").write_text(json.dumps(result))
    gc.collect()  # closes the connections
    gc.freeze()  # and spares the collections at exit


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
