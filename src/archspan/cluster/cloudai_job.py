"""What a CloudAI test asks of its Slurm job: nodes, time, options, variables and secrets."""

import math
import os
import re
import shlex

from pydantic import PositiveInt

from archspan.cluster.cloudai_files import Choices, Keys
from archspan.config.cluster import GPUS
from archspan.config.secrets import SECRET

DROPPED_VARIABLES = {
    "CUDA_VISIBLE_DEVICES": "Slurm gives each job its GPUs",
    "PATH|PYTHONPATH": "it names folders of Megatron-Bridge's container",
    "NVTE_.*": "archspan doesn't use Transformer Engine",
}
SHELL = re.compile(r"""[$`"'\\]|(^|:)~""")  # CloudAI leaves a variable's value to the shell
OF_A_TASK = re.compile(r"\$\{?SLURM_(LOCALID|PROCID|NODEID)")
SECONDS = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1}


def allocation_of(test: Keys, gpus: int, per_node: int | None, options: list[str]) -> Choices:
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
    if test.values("num_nodes", PositiveInt) not in ([], [nodes]):
        test.note("num_nodes", f"as in CloudAI, num_gpus = {gpus} decides, and takes {nodes} node(s) of {each}")
    options = options + sbatch_options(test, "extra_srun_args")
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


def sbatch_options(keys: Keys, key: str) -> list[str]:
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


def credentials_of(test: Keys, secrets: dict[str, str]) -> Choices:
    _keep_secret(test, "cmd_args.hf_token", "HF_TOKEN", test.take("cmd_args.hf_token", str, "").strip(), secrets)
    if not (key := test.take("cmd_args.wandb_key", str, "")):
        return {}
    _keep_secret(test, "cmd_args.wandb_key", "WANDB_API_KEY", key, secrets)
    names = {"log.wandb": "cmd_args.wandb_project_name", "cluster.env.WANDB_ENTITY": "cmd_args.wandb_entity_name"}
    return {setting: [value] for setting, name in names.items() if (value := test.take(name, str, ""))}


def _keep_secret(keys: Keys, key: str, name: str, value: str, secrets: dict[str, str]) -> None:
    if value and secrets.setdefault(name, value) != value:
        keys.fail(key, f"{name} has another value elsewhere, and all the jobs share one")


def variables_in(keys: Keys, table: str) -> dict[str, tuple[Keys, str, list[str]]]:
    """By name: where each is set, and its values."""
    return {
        key.partition(".")[2]: (keys, key, [str(value) for value in keys.values(key, str | int | float)])
        for key in keys.below(table)
    }


def environment_of(variables: dict[str, tuple[Keys, str, list[str]]], secrets: dict[str, str]) -> Choices:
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
            lines += keys.checked(key, "cluster.setup", [[f"export {name}={values[0]}"]])[0]
        else:
            choices[f"cluster.env.{name}"] = list(dict.fromkeys(values))
    return choices | ({"cluster.setup": [lines]} if lines else {})
