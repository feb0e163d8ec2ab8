import statistics

import pytest
from pytest import approx

from archspan.reports.megatron import read_log
from tests.reports.folders import iteration, step_time

TIMES = [61234.5, 2501.2, 2498.7, 2533.3, 2470.9]
TFLOPS = [17.1, 419.2, 419.6, 413.9, 424.3]
SPEEDS = [step_time(ms, own) for ms, own in zip(TIMES, TFLOPS, strict=True)]
STEPS = [iteration(step, ms, f"{12 - step:.6E}", of=5) for step, ms in enumerate(TIMES, 1)]
LOGS = {
    "speed first": [line for pair in zip(SPEEDS, STEPS, strict=True) for line in pair],
    "speed second": [line for pair in zip(STEPS, SPEEDS, strict=True) for line in pair],
    "one rank's output held back": STEPS + SPEEDS,
    "labelled by srun": [f" 7: {line}" for line in SPEEDS + STEPS],
    "two ranks on one line": [speed.strip() + step for speed, step in zip(SPEEDS, STEPS, strict=True)],
    "copied from a web page": [line.replace(" ", "\N{NO-BREAK SPACE}") for line in SPEEDS + STEPS],
    "older unit": [line.replace("MODEL_", "") for line in SPEEDS + STEPS],
    "restarted": [step_time(9000, 1), iteration(1, 9000), iteration(2, 7000), step_time(8000, 2), *SPEEDS, *STEPS],
    "Megatron-LM": [iteration(n + 1, ms, f"{11 - n:.6E}", 5, TFLOPS[n]) for n, ms in enumerate(TIMES)],
}


def read(tmp_path, lines):
    (tmp_path / "train.log").write_text("".join(lines))
    return read_log(tmp_path / "train.log")


@pytest.mark.parametrize("kind", LOGS)
def test_each_step_gets_its_time_its_tflops_and_its_loss(tmp_path, kind):
    metrics, state, _ = read(tmp_path, LOGS[kind])
    assert list(metrics["step"]) == [1, 2, 3, 4, 5]
    assert list(metrics["step_time"] * 1000) == approx(TIMES)
    assert list(metrics["tflops_per_gpu"]) == TFLOPS
    assert list(metrics["loss"]) == [11, 10, 9, 8, 7]
    assert state == "finished"


def test_step_time_lines_are_enough(tmp_path):
    metrics, state, _ = read(tmp_path, [*SPEEDS, "Step Time : 2.47s GPU utilization: 42"])
    assert (list(metrics["step_time"]), state) == ([61.23, 2.5, 2.5, 2.53, 2.47], "unknown")


@pytest.mark.parametrize(
    ("length", "memory", "gib"),
    [
        ("  seq_length: 4096\n", "(GB) | mem-allocated-gigabytes: 5.0 | mem-max-allocated-gigabytes: 64.0", 59.604645),
        ("  seq_length ........ 4096\n", "(MB) | allocated: 5.0 | max allocated: 51200.0 | reserved: 60000.0", 50),
    ],
)
def test_the_other_lines_give_tokens_memory_and_validation(tmp_path, length, memory, gib):
    lines = [
        *(length, "  encoder_seq_length: 512\n", *STEPS, f"[Rank 0] (after 1 iterations) memory {memory}\n"),
        " validation loss at iteration 5 on validation set | lm loss value: 7.250000E+00 | lm loss PPL: 1.4E+03 | \n",
        " validation loss at iteration 5 on test set | lm loss value: 7.750000E+00 | lm loss PPL: 2.3E+03 | \n",
    ]
    metrics = read(tmp_path, lines).metrics
    assert statistics.median(metrics["tokens_per_s"]) == approx(64 * 4096 / 2.5012)
    assert (metrics["peak_memory_gib"][-1], metrics["val_loss"][-1]) == approx((gib, 7.25))


def test_the_first_error_after_the_last_step_is_the_cause(tmp_path):
    errors = ["[rank3]: torch.OutOfMemoryError: CUDA out of memory.\n", "[rank0]: RuntimeError: timed out\n"]
    log = read(tmp_path, ["ImportError: no optional package\n", STEPS[0], iteration(2, 10, "NAN"), *errors])
    assert (log.state, log.cause) == ("failed", errors[0].strip())
    assert list(log.metrics["loss"]) == [11, float("inf")]
