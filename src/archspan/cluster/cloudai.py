"""CloudAI's scenario, system and test files for its MegatronBridge workload, as a pipeline. Free of torch."""

import math
import os
import re
import shlex
from collections.abc import Callable, Mapping
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import PositiveInt

from archspan.cluster.cloudai_files import Keys, find_test, read
from archspan.config.cluster import GPUS
from archspan.config.load import Table, load_settings
from archspan.config.secrets import SECRET
from archspan.errors import InputError
from archspan.submission import RESERVED


class Translation(NamedTuple):
    table: Table
    notes: list[str]
    environment: dict[str, str]  # secrets, which reach the jobs by their environment alone


class Workload(NamedTuple):
    """With the defaults of Megatron-Bridge's performance scripts, which scale the batch with the GPUs."""

    recipe: str
    batch_per_gpu: int
    seq_len: int
    ep: int


WORKLOADS = {
    ("qwen", "qwen3_30b_a3b"): Workload("qwen3-30b-a3b", 64, 4096, 8),
    ("llama", "llama3_8b"): Workload("llama3-8b", 16, 8192, 1),
    ("nemotronh", "nemotron_3_nano"): Workload("nemotron-3-nano", 64, 8192, 8),
}
SIZES = ("tp", "pp", "cp", "vp", "ep")
PRECISIONS = {"bf16": "bf16", "fp8_cs": "fp8"}
# Each of cmd_args: its setting, its type, and what becomes of a value.
MAPPED: dict[str, tuple[str, type, Callable[[Any], Any]]] = {size: (f"layout.{size}", int, int) for size in SIZES} | {
    "use_megatron_fsdp": ("layout.shard", bool, lambda full: "full" if full else "optimizer"),
    "mb": ("train.micro_batch", int, int),
    "gb": ("train.global_batch", int, int),
    "max_steps": ("train.steps", int, int),
    "recompute_num_layers": ("train.recompute", int, lambda layers: "full" if layers else "none"),
    "recompute_modules": ("train.recompute", str, lambda modules: "selective" if modules else "none"),
    "seq_length": ("data.seq_len", int, int),
    "lr": ("optimizer.lr", float, float),
    "min_lr": ("optimizer.min_lr", float, float),
    "warmup_iters": ("optimizer.warmup_steps", int, int),
    "hidden_size": ("model.config.hidden_size", int, int),
    "num_layers": ("model.config.num_hidden_layers", int, int),
    "tokenizer_model": ("model.tokenizer", str, str),
    "save_interval": ("checkpoint.every", int, int),
    "most_recent_k": ("checkpoint.keep", int, int),
    "max_retries": ("cluster.max_restarts", int, int),
}
DROPPED_VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "Slurm gives each job its GPUs",
    "PATH|PYTHONPATH": "it names folders of Megatron-Bridge's container",
    "NVTE_.*": "archspan doesn't use Transformer Engine",
}
SHELL = re.compile(r"""[$`"'\\]|(^|:)~""")  # CloudAI leaves a variable's value to the shell
OF_A_TASK = re.compile(r"\$\{?SLURM_(LOCALID|PROCID|NODEID)")
SECONDS = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1}

Choices = dict[str, list[Any]]  # dotted settings, each with one value or those to sweep


def translate(scenario: Path, system: Path, tests_dir: Path | None, overrides: Mapping[str, Any]) -> Translation:
    """`overrides` only lift the refusals that they cure. The caller applies them."""
    notes: list[str] = []
    secrets: dict[str, str] = {}
    given = [key for key, value in overrides.items() if value is not None]
    site, plot = Keys(notes, (system, read(system))), Keys(notes, (scenario, read(scenario)))
    site.check_refusals()
    site.take("name", str, "")
    if not (title := plot.take("name", str)).strip(". ") or "/" in title:
        plot.fail("name", f"{title!r} cannot be the name of a folder")
    out = Path(site.take("output_path", str)) / title
    cluster = {"scheduler": "slurm", "partition": site.take("default_partition", str)}
    if account := site.take("account", str, ""):
        cluster["account"] = account
    per_node = site.take("gpus_per_node", PositiveInt, None)
    options = _options(site, "extra_sbatch_args") + _options(site, "extra_srun_args")
    variables = _variables(site, "global_env_vars")
    when = "finished" if plot.take("job_status_check", bool, True) else "ended"

    runs: dict[str, list[Table]] = {}
    waits: dict[str, list[str]] = {}
    for entry in plot.take("Tests", list[dict[str, Any]]):
        test = _test(entry, scenario, tests_dir, notes)
        if (label := test.take("id", str)) in runs:
            test.fail("id", f"two tests are called {label!r}")
        name = _as_name(label)
        test.overridden = {key.removeprefix(f"steps.{name}.") for key in given}
        test.check_refusals()
        gpus = test.take("cmd_args.num_gpus", PositiveInt, 8)
        recipe, choices = _training(test, gpus, 10 if "test_name" in entry else 50)
        choices |= _allocation(test, gpus, per_node, options) | _credentials(test, secrets)
        choices |= _environment(variables | _variables(test, "extra_env_vars"), secrets)
        count, waits[label] = test.take("iterations", PositiveInt, 1), _dependencies(test)
        names = [name] if count == 1 else [f"{name}-{number + 1}" for number in range(count)]
        runs[label] = [{"name": own, "verb": "train", "base": recipe, "when": when} | _nested(choices) for own in names]
        test.close()
    site.close()
    plot.close()
    table = {"out": str(out), "cluster": cluster, "steps": _in_order(runs, waits, plot)}
    return Translation(table, list(dict.fromkeys(notes)), secrets)


def _test(entry: Table, scenario: Path, tests_dir: Path | None, notes: list[str]) -> Keys:
    name = Keys(notes, (scenario, entry)).take("test_name", str, None)
    test = Keys(notes, *([find_test(name, tests_dir, scenario)] if name else []), (scenario, entry))
    test.files |= dict.fromkeys(("id", "test_name"), scenario)
    if "test_template_name" not in test.left:
        test.fail("test_template_name", "it is missing; a test needs it, or in a scenario test_name")
    for key in ("test_name", "name", "description"):
        test.take(key, str, "")
    return test


def _training(test: Keys, gpus: int, steps: int) -> tuple[str, Choices]:
    """The default of `steps` is CloudAI's for a test in a file, and Megatron-Bridge's for one inside its scenario."""
    model = tuple(test.take(f"cmd_args.model_{part}_name", str).strip() for part in ("family", "recipe"))
    if model not in WORKLOADS:
        known = ", ".join(map("/".join, WORKLOADS))
        test.fail("cmd_args.model_recipe_name", f"{'/'.join(model)} has no recipe here; these have: {known}")
    workload = WORKLOADS[model]
    if workload.recipe == "nemotron-3-nano" and test.take("cmd_args.num_layers", int, None):
        test.refuse("cmd_args.num_layers", "a pattern gives its layers", "model.config.hybrid_override_pattern=ME*E")
    if "cmd_args.max_steps" not in test.left and steps == 10 and "train.steps" not in test.overridden:
        test.notes.append(
            f"{test.place('cmd_args.max_steps')} is 10 by default, so the report's 10 steps include the first, "
            "which compiles kernels. train.steps=20 leaves it out."
        )
    if workload.ep > 1:
        test.notes.append("Megatron-Bridge's benchmarks force an even load on the experts. Here the router decides.")
    choices: Choices = {
        "train.steps": [steps],
        "train.global_batch": [workload.batch_per_gpu * gpus],
        "data.seq_len": [workload.seq_len],
        "optimizer.warmup_steps": [10],
        "checkpoint.save": [bool({"cmd_args.save_interval", "cmd_args.save_dir"} & test.left.keys())],
    }
    if (dtype := test.take("cmd_args.compute_dtype", str, "bf16")) in PRECISIONS:
        choices["train.precision"] = [PRECISIONS[dtype]]
    else:
        why = f"archspan trains in {' and '.join(PRECISIONS)}, and {dtype} rounds differently"
        test.refuse("cmd_args.compute_dtype", why, "train.precision=fp8")
    for name, (setting, kind, convert) in MAPPED.items():
        if values := _values(test, f"cmd_args.{name}", kind):
            choices[setting] = _checked(test, f"cmd_args.{name}", setting, [convert(value) for value in values])
    if not any(key.startswith("layout.") for key in choices):
        return workload.recipe, choices | {"layout.auto": [True]}
    # Every size is stated, because the recipe's own layout is for one number of GPUs.
    ep = math.gcd(workload.ep, *(gpus // pp for pp in choices.get("layout.pp", [1])))
    return workload.recipe, {f"layout.{size}": [1] for size in SIZES} | {"layout.ep": [ep]} | choices


def _allocation(test: Keys, gpus: int, per_node: int | None, options: list[str]) -> Choices:
    """As in Megatron-Bridge's launcher, the GPUs decide the number of nodes."""
    if (gpu := test.take("cmd_args.gpu_type", str, "gb200").lower()) not in GPUS:
        test.refuse("cmd_args.gpu_type", f"{gpu} is none of {', '.join(GPUS)}", "cluster.gpu=NAME")
    usual = GPUS[gpu].per_node if gpu in GPUS else 8
    if (per_node or usual) > usual:
        test.notes.append(
            f"{test.place('cmd_args.gpu_type')} is {gpu}, whose nodes usually have {usual} GPUs, "
            f"but the system's gpus_per_node is {per_node}. The system's number is used."
        )
    each = min(gpus, per_node or usual)
    nodes = math.ceil(gpus / each)
    if gpus % each:
        test.refuse("cmd_args.num_gpus", f"{gpus} GPUs don't fill nodes of {each}", f"cluster.nodes={nodes}")
    if _values(test, "num_nodes", PositiveInt) not in ([], [nodes]):
        test.note("num_nodes", f"as in CloudAI, num_gpus = {gpus} decides, and takes {nodes} node(s) of {each}")
    options = options + _options(test, "extra_srun_args")
    for key, option in (("nodes", "--nodelist"), ("exclude_nodes", "--exclude")):
        if ":" in (hosts := ",".join(test.take(key, list[str], []))):
            test.refuse(key, "nodes are not picked from groups", "cluster.sbatch_args='[\"--nodelist=NODES\"]'")
        elif hosts:
            options.append(f"{option}={hosts}")
    settings = {"gpu": gpu, "nodes": nodes, "gpus_per_node": each, "time": _time(test), "sbatch_args": options}
    if "cluster.container" in test.overridden:
        settings["mounts"] = test.take("extra_container_mounts", list[str], [])
    return {f"cluster.{key}": [value] for key, value in settings.items() if value}


def _time(test: Keys) -> str:
    """CloudAI reads `1:30` as hours and minutes, where Slurm reads minutes and seconds."""
    text = test.take("time_limit", str, "30m")  # the default of Megatron-Bridge's launcher
    if short := re.fullmatch(r"(\d+)([wdhms])", text.lower()):
        seconds = int(short[1]) * SECONDS[short[2]]
    elif clock := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+)(?::(\d+))?", text):
        seconds = sum(int(number or 0) * SECONDS[unit] for number, unit in zip(clock.groups(), "dhms", strict=True))
    else:
        test.fail("time_limit", f"{text!r} is not a time such as 90m, 01:30:00 or 1-00:00:00")
    return f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def _options(keys: Keys, key: str) -> list[str]:
    """For sbatch, which is where this workload sends srun's arguments too."""
    options: list[str] = []
    given = keys.take(key, str | list[str], "")
    try:
        words = shlex.split(given if isinstance(given, str) else " ".join(given))
    except ValueError as error:
        keys.fail(key, str(error).lower())
    for word in words:
        if word.startswith("--"):
            options.append(word)
        elif options and "=" not in options[-1] and not word.startswith("-"):
            options[-1] += f"={word}"
        else:
            keys.fail(key, "write each option in its long form, such as --qos=high")
    return options


def _credentials(test: Keys, secrets: dict[str, str]) -> Choices:
    _keep_secret(test, "cmd_args.hf_token", "HF_TOKEN", test.take("cmd_args.hf_token", str, "").strip(), secrets)
    if not (key := test.take("cmd_args.wandb_key", str, "")):
        return {}
    _keep_secret(test, "cmd_args.wandb_key", "WANDB_API_KEY", key, secrets)
    names = {"log.wandb": "cmd_args.wandb_project_name", "cluster.env.WANDB_ENTITY": "cmd_args.wandb_entity_name"}
    return {setting: [value] for setting, name in names.items() if (value := test.take(name, str, ""))}


def _keep_secret(keys: Keys, key: str, name: str, value: str, secrets: dict[str, str]) -> None:
    if value and secrets.setdefault(name, value) != value:
        keys.fail(key, f"{name} has another value elsewhere, and all the jobs share one")


def _variables(keys: Keys, table: str) -> dict[str, tuple[Keys, str, list[str]]]:
    """By name: where each is set, and its values."""
    return {
        key.partition(".")[2]: (keys, key, [str(value) for value in _values(keys, key, str | int | float)])
        for key in keys.below(table)
    }


def _environment(variables: dict[str, tuple[Keys, str, list[str]]], secrets: dict[str, str]) -> Choices:
    choices: Choices = {}
    lines = []
    for name, (keys, key, values) in variables.items():
        for_the_shell = any(map(SHELL.search, values))
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            keys.fail(key, "it is not the name of a variable")
        if why := next((why for names, why in DROPPED_VARIABLES.items() if re.fullmatch(names, name)), None):
            keys.note(key, why)
        elif len(values) > 1 and (for_the_shell or SECRET.search(name)):
            keys.refuse(key, "only plain values that are not secret can be swept")
        elif SECRET.search(name):
            if (value := os.path.expandvars(values[0])).startswith("$"):
                keys.fail(key, f"the shell that submits has no value for it; export {name} there and remove this key")
            _keep_secret(keys, key, name, value, secrets)
        elif OF_A_TASK.search(values[0]):
            keys.refuse(key, "variables are set once for the job, and not for each task")
        elif for_the_shell:
            lines += _checked(keys, key, "cluster.setup", [[f"export {name}={values[0]}"]])[0]
        else:
            choices[f"cluster.env.{name}"] = list(dict.fromkeys(values))
    return choices | ({"cluster.setup": [lines]} if lines else {})


def _dependencies(test: Keys) -> list[str]:
    waits = []
    for dependency in test.take("dependencies", list[dict[str, str]], []):
        kind = dependency.get("type") if dependency.keys() == {"type", "id"} else None
        if kind == "start_post_comp":
            waits.append(dependency["id"])
        elif kind in ("start_post_init", "end_post_comp"):
            test.refuse("dependencies", f"{kind} ties a test to one that is running, and a step only waits for an end")
        else:
            test.fail("dependencies", 'each needs an id and type = "start_post_comp", and nothing else')
    return waits


def _in_order(runs: dict[str, list[Table]], waits: dict[str, list[str]], plot: Keys) -> list[Table]:
    """A test's iterations follow each other, and the report follows everything."""
    for label in sorted({label for labels in waits.values() for label in labels} - runs.keys()):
        plot.fail("dependencies", f"no test has the id {label!r}")
    try:
        order = list(TopologicalSorter(waits).static_order())
    except CycleError as error:
        plot.fail("dependencies", f"{' and '.join(dict.fromkeys(error.args[1]))} would wait for ever")
    steps: list[Table] = []
    for label in order:
        after = [runs[other][-1]["name"] for other in waits[label]]
        for step in runs[label]:
            steps.append(step | {"after": after})
            after = [step["name"]]
    names = [step["name"] for step in steps]
    if not names or len(set(names)) < len(names):
        plot.fail("Tests", f"it needs one or more, with ids that give different folders: {', '.join(names) or 'none'}")
    return [*steps, {"name": "report", "verb": "report", "after": names, "when": "ended"}]


def _values(keys: Keys, key: str, kind: Any) -> list[Any]:
    """A list is a sweep."""
    if key not in keys.left:
        return keys.take(key, kind, [])
    values = keys.take(key, list[kind]) if isinstance(keys.left[key], list) else [keys.take(key, kind)]
    return values or keys.fail(key, "the list is empty")


def _checked(keys: Keys, key: str, setting: str, values: list[Any]) -> list[Any]:
    """Without repeats. The loader judges them here, where its message can name the user's file."""
    for value in values:
        try:
            load_settings(None, {setting: value})
        except InputError as error:
            keys.fail(key, str(error).removesuffix("."))
    return [value for index, value in enumerate(values) if value not in values[:index]]


def _nested(choices: Choices) -> Table:
    step: Table = {}
    for setting, values in choices.items():
        if len(values) > 1:
            step.setdefault("sweep", {})[setting] = values
            continue
        table, (*path, key) = step, setting.split(".")
        for name in path:
            table = table.setdefault(name, {})
        table[key] = values[0]
    return step


def _as_name(text: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_.-]+", "-", text)
    return name if name[:1].isalnum() and name not in (*RESERVED, "report") else f"test-{name}"
