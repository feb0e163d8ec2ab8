"""Run folders, submitted folders and Megatron logs with figures of the test's choice."""

import json

import tomli_w

from archspan.submission import Job, JobFiles, Submission


def write_run(folder, state="finished", error=None, settings=None, **columns):
    """Each keyword is a key of metrics.jsonl with its values, where `...` leaves the key out."""
    folder.mkdir(parents=True)
    record = {"state": state, "error": error, "hardware": {"device": "cpu"}, "layouts": [{"ranks": 1}]}
    (folder / "run.json").write_text(json.dumps(record))
    (folder / "config.toml").write_text(tomli_w.dumps(settings or {}), encoding="utf-8")
    with (folder / "metrics.jsonl").open("w") as file:
        for step, values in enumerate(zip(*columns.values(), strict=True), 1):
            line = {key: value for key, value in zip(columns, values, strict=True) if value is not ...}
            print(json.dumps({"step": step} | line), file=file)
    return folder


def add_job(folder, name, state=None, verb="train", settings=None, log="", **fields):
    """Returns the job's `out`."""
    files = JobFiles(folder, name)
    files.folder.mkdir(parents=True)
    files.settings.write_text(tomli_w.dumps(settings or {}), encoding="utf-8")
    files.log.write_text(log, encoding="utf-8")
    if state:
        files.state.write_text(state + "\n")
    before = Submission.read(folder)
    jobs = [*(before.jobs if before else []), Job(name=name, verb=verb, **fields)]
    Submission(scheduler="local", jobs=jobs).write(folder)
    return files.out


def iteration(step, ms, loss="2.500000E+00", of=50, tflops=None):
    throughput = f" throughput per GPU (TFLOP/s/GPU): {tflops:.1f} |" if tflops else ""
    return (
        f" [2026-03-02 10:00:00] iteration {step:8d}/{of:8d} | consumed samples: {64 * step:12d} |"
        f" elapsed time per iteration (ms): {ms:.1f} |{throughput} learning rate: 3.000000E-04 |"
        f" global batch size:    64 | lm loss: {loss} | load_balancing_loss: 1.100000E+00 | loss scale: 1.0 |"
        " grad norm: 0.512 | number of skipped iterations:   0 | number of nan iterations:   0 |\n"
    )


def step_time(ms, tflops):
    return f"Step Time : {ms / 1000:.2f}s GPU utilization: {tflops:.1f}MODEL_TFLOP/s/GPU\n"
