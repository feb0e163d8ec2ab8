"""Words to settings to one function, and errors to an exit status."""

import atexit
import gc
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Annotated

import typer

import archspan
from archspan.config.launcher import launched_rank
from archspan.config.load import Config, Overrides, find_config, parse_overrides
from archspan.errors import ArchspanError, GateMissed, InputError, SharedInputError
from archspan.recipes import recipe_files

app = typer.Typer(
    help="Train Hugging Face language models on any parallel layout, and resume on any other.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)

Words = Annotated[
    list[str] | None,
    typer.Argument(metavar="[CONFIG] [key=value ...]", help="A TOML file or a recipe's name, then settings."),
]
Submitted = Annotated[str, typer.Argument(metavar="DIR", help="The `out` that `submit` was given.")]


def _with_settings(example: str, name: str | None = None) -> Callable[[Callable[..., None]], object]:
    """A verb that takes `Words`. Unknown options become words, so that `_call` can say how settings are written."""
    epilog = f"\b\nFor example: archspan {example}\ndocs/settings.md has every key."
    return app.command(name, epilog=epilog, context_settings={"ignore_unknown_options": True})


def _show_version(asked: bool) -> None:
    if asked:
        print(f"archspan {version('archspan')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")] = False,
) -> None:
    pass


@_with_settings("train sft data.path=chats.jsonl")
def train(
    words: Words = None,
    preview: Annotated[bool, typer.Option("--preview", help="Only show samples, with learned tokens marked.")] = False,
) -> None:
    """Pretrain, fine-tune or distil, or resume the run in `out`."""
    _call(archspan.preview if preview else archspan.train, words)


@_with_settings("eval model.path=runs/sft eval.task=perplexity data.path=held_out.jsonl", name="eval")
def evaluate(words: Words = None) -> None:
    """Measure MMLU or perplexity, with an optional gate."""
    _call(archspan.eval, words)


@_with_settings("quantize model.path=runs/sft data.path=chats.jsonl out=models/nvfp4")
def quantize(words: Words = None) -> None:
    """Write a model in NVFP4, FP8 or INT4."""
    _call(archspan.quantize, words)


@_with_settings("export model.path=runs/sft out=models/sft")
def export(words: Words = None) -> None:
    """Write any model or run as a Hugging Face folder, and verify it."""
    _call(archspan.export, words)


@_with_settings("generate model.path=runs/sft generate.chat=true generate.prompt=Hello")
def generate(words: Words = None) -> None:
    """Complete prompts."""
    _call(archspan.generate, words)


@_with_settings("tokenize data.path=corpus model.tokenizer=Qwen/Qwen3-8B out=data/corpus")
def tokenize(words: Words = None) -> None:
    """Write text as Megatron's .bin and .idx files."""
    _call(archspan.tokenize, words)


@_with_settings("plan qwen3-8b cluster.gpu=h100 cluster.nodes=2")
def plan(
    words: Words = None,
    measure: Annotated[bool, typer.Option("--measure", help="Run one rank's share on the GPU at hand.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print every layout, as JSON.")] = False,
) -> None:
    """Rank a run's layouts by speed and memory, and check its own."""
    _call(partial(archspan.plan, measure=measure, as_json=as_json), words)


@_with_settings("submit qwen3-8b cluster=site.toml --dry-run")
def submit(
    words: Words = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only check the jobs and write their scripts.")] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Return once the jobs have ended.")] = False,
    system: Annotated[str | None, typer.Option(metavar="FILE", help="CloudAI's; CONFIG is then a scenario.")] = None,
    tests_dir: Annotated[str | None, typer.Option(metavar="DIR", help="CloudAI's test files.")] = None,
) -> None:
    """Run a job, a pipeline or a sweep, here or on Slurm."""
    _call(partial(archspan.submit, dry_run=dry_run, wait=wait, system=system, tests_dir=tests_dir), words)


@app.command()
def status(folder: Submitted) -> None:
    """Show where a submitted folder's jobs stand."""
    archspan.status(folder)


@app.command()
def cancel(folder: Submitted) -> None:
    """End a submitted folder's jobs. Runs save first."""
    archspan.cancel(folder)


@app.command()
def report(
    paths: Annotated[list[str], typer.Argument(metavar="DIR...", help="Runs, submitted folders or Megatron's logs.")],
    last: Annotated[int, typer.Option(help="The steps to take the speed over.")] = 10,
) -> None:
    """Compare runs, in the terminal and as HTML, CSV and JSON."""
    archspan.report(*paths, last=last)


@_with_settings("doctor ranks=2")
def doctor(words: Words = None) -> None:
    """Check versions, GPUs, and an all-reduce over the launched ranks."""
    _call(archspan.doctor, words)


@app.command()
def recipes(name: Annotated[str | None, typer.Argument(help="The recipe to print.")] = None) -> None:
    """List the recipes, or print one to edit."""
    if name is not None:
        print(find_config(name).read_text(encoding="utf-8"), end="")
        return
    for recipe, path in recipe_files().items():
        print(f"{recipe:20} {path.read_text(encoding='utf-8').splitlines()[0].removeprefix('# ')}")


def _call(verb: Callable[[Config, Overrides], object], words: list[str] | None) -> None:
    words = words or []
    for option in (word.partition("=")[0] for word in words if word.startswith("-")):
        raise InputError(f"{option} is not an option; --help lists those. A setting is key=value, without dashes.")
    has_config = words and ("=" not in words[0] or os.path.isfile(words[0]))  # noqa: PTH113, Path raises on a long name
    config = words.pop(0) if has_config else None
    if config and _names_a_model(config):
        raise InputError(f"{config!r} is neither a file nor a recipe. For a model or a run, write model.path={config}.")
    verb(config, parse_overrides(words))


def _names_a_model(word: str) -> bool:
    """As a folder or a hub id would."""
    path = os.path.expanduser(word)  # noqa: PTH111
    if word in recipe_files() or word.endswith(".toml") or os.path.isfile(path):  # noqa: PTH113
        return False
    return "/" in word or os.path.isdir(path)  # noqa: PTH112


def main() -> None:
    atexit.register(gc.freeze)  # or Python takes half a second to end
    if launched_rank():  # or each rank prints C++ stacks about its lost connection, ahead of the cause
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    try:
        app(prog_name="archspan")
    except ArchspanError as error:
        _show(error)
        sys.exit(error.status)


def _show(error: ArchspanError) -> None:
    rank = launched_rank()
    if rank is None or rank.number == 0:
        print(f"archspan: {error}", file=sys.stderr)
        return
    time.sleep(2)  # rank 0 most likely has the same message, and a launcher ends it once any rank exits
    if rank.local == 0 and not isinstance(error, SharedInputError | GateMissed):  # a file may be missing here alone
        print(f"archspan: rank {rank.number}: {error}", file=sys.stderr)
