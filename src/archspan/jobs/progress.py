"""What a user sees of a run: messages, one progress line, and optionally TensorBoard and Weights & Biases."""

import importlib.util
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from statistics import median

import xxhash
from rich.console import Console
from rich.live import Live
from rich.text import Text

from archspan.config.load import as_table
from archspan.config.schema import LogSettings, Settings
from archspan.data.progress import QUIET_SECONDS
from archspan.errors import InputError
from archspan.jobs.run_folder import Line

log = logging.getLogger(__name__)

LIVE_SECONDS = 0.5  # between redrawings on a terminal
COUNTING_SECONDS = 15
FEW_STEPS = 10


class _ToConsole(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__(logging.INFO)
        self.console = console

    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        text = Text(("Warning: " if warning else "") + record.getMessage(), "yellow" if warning else "")
        self.console.print(text, soft_wrap=True)


@contextmanager
def messages(shown: bool) -> Iterator[Console]:
    """Sends the package's log to the terminal, on the one rank that speaks for the job."""
    console, logger = Console(quiet=not shown), logging.getLogger("archspan")
    handler, level = _ToConsole(console), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield console
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def counting(what: str) -> Callable[[int, int], None]:
    """A function that hears how many are done, out of how many, and now and then says so."""
    start = shown = time.monotonic()

    def report(done: int, total: int) -> None:
        nonlocal shown
        if (now := time.monotonic()) > shown + COUNTING_SECONDS and done < total:
            left, shown = timedelta(seconds=round((now - start) * (total - done) / done)), now
            log.info("%s of %s %s, %s left", f"{done:,}", f"{total:,}", what, left)

    return report


def check_trackers(settings: LogSettings) -> None:
    for extra in ("tensorboard", "wandb"):
        if getattr(settings, extra) and importlib.util.find_spec(extra) is None:
            raise InputError(f"log.{extra} needs the `{extra}` extra. Run: pip install {extra}")


@contextmanager
def reporting(settings: Settings, console: Console, steps: range) -> Iterator[Callable[[Line], None]]:
    """A function that takes the metrics of each of the `steps`."""
    _announce(settings, steps)
    with ExitStack() as stack:
        trackers = list(_trackers(settings, steps.start, stack))
        live = stack.enter_context(Live(console=console, auto_refresh=False)) if console.is_terminal else None
        times: deque[float] = deque(maxlen=20)
        last, shown, validation = steps.stop - 1, 0.0, ""
        end = min(last, settings.train.stop_at or last)

        def report(line: Line) -> None:
            nonlocal shown, validation
            step, now = line["step"], time.monotonic()
            times.append(line["step_time"])
            if line.get("val_loss") is not None:
                validation = f"  val {line['val_loss']:.4f}"
            milestone = step in (steps.start, end) or "val_loss" in line or step % max(1, last // 10) == 0
            if milestone or now > shown + (LIVE_SECONDS if live else QUIET_SECONDS):
                left = (end - step) * median(times)
                text, shown = _progress_line(line, last, validation, left), now
                if live:
                    live.update(text, refresh=True)
                else:
                    console.print(text, soft_wrap=True)
            for tracker in trackers:
                tracker(step, {key: value for key, value in line.items() if key != "step" and value is not None})

        yield report


def _announce(settings: Settings, steps: range) -> None:
    """Loading and the first step can take minutes. And packing makes fewer steps of a small file than one expects."""
    train, last, length = settings.train, steps.stop - 1, settings.data.seq_len
    if not steps:
        log.info("The run has taken all of its %d step(s).", last)
        return
    resumes = f" It carries on after step {steps.start - 1:,}." if steps.start > 1 else ""
    log.info(
        "The run has %s step(s) of %d sample(s), with up to %s tokens each.%s",
        f"{last:,}", train.global_batch, f"{length:,}", resumes,
    )  # fmt: skip
    if train.epochs and last < FEW_STEPS and steps.start == 1:
        log.warning(
            "So few steps teach little. Rows are packed into samples; for more steps, lower train.global_batch or "
            "data.seq_len, or raise train.epochs."
        )


def _progress_line(line: Line, last: int, validation: str, seconds_left: float) -> Text:
    loss = "skipped" if line.get("skipped") else f"{line['loss']:.4f}"
    speed = f"{line['tokens_per_s']:,.0f} tokens/s  {line['tflops_per_gpu']:.3g} TFLOP/s"
    left = timedelta(seconds=round(seconds_left))
    return Text(f"step {line['step']}/{last}  loss {loss}{validation}  {speed}  {left} left")


def _trackers(settings: Settings, first: int, stack: ExitStack) -> Iterator[Callable[[int, Line], None]]:
    out = settings.out_folder
    if settings.log.tensorboard:
        from torch.utils.tensorboard import SummaryWriter

        writer = stack.enter_context(SummaryWriter(str(out / "tensorboard"), purge_step=first))

        def to_tensorboard(step: int, values: Line) -> None:
            for key, value in values.items():
                writer.add_scalar(key, value, step)

        yield to_tensorboard
    if settings.log.wandb:
        import wandb

        # A resumed run keeps its id. Steps are a metric, as W&B's own counter cannot go back to a checkpoint.
        run_id = xxhash.xxh3_64_hexdigest(f"{out}/{(out / 'logs').stat().st_ino}".encode())
        run = wandb.init(
            project=settings.log.wandb, id=run_id, name=out.name, resume="allow", dir=out, config=as_table(settings)
        )
        stack.enter_context(run).define_metric("*", step_metric="step")
        yield lambda step, values: run.log({"step": step, **values})
