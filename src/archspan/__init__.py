"""Train Hugging Face language models on any parallel layout, and resume on any other.

Each verb of the command line is a function of the same settings:

    archspan.train("qwen3-8b", {"train.steps": 100})

The verbs import their jobs when called, so that importing this package doesn't import torch.
"""

import gc
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from archspan.config.load import Config, Overrides, load_for_a_model, load_settings
from archspan.errors import ArchspanError, GateMissed, InputError, RunError
from archspan.registry import load_plugins

__all__ = [
    "ArchspanError",
    "GateMissed",
    "InputError",
    "RunError",
    "cancel",
    "doctor",
    "eval",
    "export",
    "generate",
    "plan",
    "preview",
    "quantize",
    "report",
    "status",
    "submit",
    "tokenize",
    "train",
]


def train(config: Config = None, overrides: Overrides = None) -> dict[str, Any]:
    """Pretrain, fine-tune or distil, or resume the run in `out`. Returns the run's state and its last metrics."""
    return _run("train", config, overrides)


def preview(config: Config = None, overrides: Overrides = None) -> None:
    """Show the first samples that `train` would see, with the learned tokens marked."""
    _run("preview", config, overrides)


def eval(config: Config = None, overrides: Overrides = None) -> dict[str, Any]:
    """Measure MMLU or perplexity. Returns what eval.json holds, or raises `GateMissed` with that as its `result`."""
    return _run("eval", config, overrides)


def quantize(config: Config = None, overrides: Overrides = None) -> Path:
    """Write a model in NVFP4, FP8 or INT4, and verify it. Returns the folder."""
    return _run("quantize", config, overrides)


def export(config: Config = None, overrides: Overrides = None) -> Path:
    """Write any model or run as a Hugging Face folder, and verify it. Returns the folder."""
    return _run("export", config, overrides)


def generate(config: Config = None, overrides: Overrides = None) -> list[str]:
    """Complete prompts. Returns the completions."""
    return _run("generate", config, overrides)


def tokenize(config: Config = None, overrides: Overrides = None) -> Path:
    """Write text as Megatron's indexed format. Returns the prefix of the .bin and .idx files."""
    return _run("tokenize", config, overrides)


def plan(
    config: Config = None, overrides: Overrides = None, measure: bool = False, as_json: bool = False
) -> dict[str, Any]:
    """Rank the layouts of a training run on `[cluster]`, and check its own. Returns what `--json` prints."""
    return _run("plan", config, overrides, measure, as_json)


def submit(
    config: Config = None, overrides: Overrides = None, *, dry_run: bool = False, wait: bool = False,
    system: Config = None, tests_dir: Config = None,
) -> dict[str, Any]:  # fmt: skip
    """Run a job, a pipeline or a sweep, here or on Slurm. With `system`, `config` is a CloudAI scenario."""
    paths = (own and Path(own).expanduser() for own in (system, tests_dir))
    return import_module("archspan.cluster.submit").submit(config, overrides or {}, dry_run, wait, *paths)


def status(folder: str | Path) -> dict[str, Any]:
    """Show where the jobs of a submitted folder stand. Returns each one's name, state, id and note."""
    return import_module("archspan.cluster.follow").show(Path(folder).expanduser().resolve())


def cancel(folder: str | Path) -> dict[str, Any]:
    """End the jobs of a submitted folder. Returns their `status`, once runs have saved."""
    return import_module("archspan.cluster.follow").cancel(Path(folder).expanduser().resolve())


def report(*paths: str | Path, last: int = 10) -> dict[str, Any]:
    """Compare runs, sweeps and Megatron's logs over their `last` steps. Returns what report.json holds."""
    for path in paths:
        with suppress(ArchspanError):  # a job that ended without a word gets its state, if the scheduler is here
            import_module("archspan.cluster.follow").standings(Path(path).expanduser().resolve())
    return import_module("archspan.reports.compare").report(paths, last)


def doctor(config: Config = None, overrides: Overrides = None) -> dict[str, Any]:
    """Check versions, GPUs and an all-reduce over the launched ranks. Returns what was found."""
    return _run("doctor", config, overrides)


def _run(verb: str, config: Config, overrides: Overrides, *options: Any) -> Any:
    uses_a_model = verb in ("eval", "quantize", "export", "generate")
    settings = (load_for_a_model if uses_a_model else load_settings)(config, overrides)
    load_plugins(settings.plugins)
    result = getattr(_imported(f"archspan.jobs.{verb}"), verb)(settings, *options)
    if uses_a_model or verb in ("train", "plan"):
        gc.collect()  # weights and their buffers refer to each other, and would hold the GPU and the ranks' connections
    return result


def _imported(name: str) -> ModuleType:
    """Without the collector, which would walk over torch's objects again and again as they are made."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.unfreeze()  # which leaves them in the oldest generation, with no walk for each of the younger ones
        if collecting:
            gc.enable()
