"""The bash script of a job. It needs nothing but bash and Slurm's commands, since Python may be in a container."""

import re
import sys
from pathlib import Path
from shlex import join, quote
from typing import NamedTuple

from archspan.cluster.resources import Resources
from archspan.config.cluster import ClusterSettings
from archspan.config.schema import Settings
from archspan.errors import InputError
from archspan.submission import Job, JobFiles

RESTARTED = ("train", "eval", "quantize", "generate")

BEGINNING = """
job={folder}
state() {{ echo "$1" > "$job/state"; }}
finish() {{ state "$1"; exit "$2"; }}
may_restart() {{ echo >> "$job/restarts"; (($(wc -l < "$job/restarts") <= {max_restarts})); }}
"""
AFTER_A_GATE = """
grep -qx gate_missed {states} || finish skipped 1
"""
AFTER_A_TRY = """grep -qxE {accepted} {state} || finish skipped 1
"""
START = """
lost=$(grep -x running "$job/state" || tac "$job/log" | sed '/^== /q' | grep 'NODE FAILURE')  # the last attempt
printf '\\n== %s on %s\\n' "$(date)" "${{SLURM_JOB_NODELIST:-$HOSTNAME}}"
if [[ $lost ]] && ! may_restart; then
    echo "archspan: a node was lost, and cluster.max_restarts are used up."
    finish failed 1
fi
state running
trap 'ending=1; state waiting' TERM  # a preemption, the time limit, or a cancellation

trap 'echo "archspan: this line failed: $BASH_COMMAND"; finish failed 1' ERR
cd {directory}
{preparation}
trap - ERR
"""
RENDEZVOUS = """first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR=$(scontrol show node "$first" | grep -o 'NodeAddr=[^ ]*' | cut -d= -f2)"""
RUN = """
while true; do
    {command} &
    while wait $!; status=$?; kill -0 $! 2> /dev/null; do :; done  # a signal interrupts `wait`
{stopped}    ((status == 0)) && finish finished 0
    ((status == 3)) && finish gate_missed 3
    [[ $ending ]] && exit 1
{restart}done
"""
STOPPED = """    if ((status == 0)) && grep -q '"state": "stopped"' {out}/run.json{unasked}; then  # by a signal
        state waiting
{requeue}        exit 1
    fi
"""
REQUEUE = """        scontrol show job "$SLURM_JOB_ID" | grep -qE {states} && scontrol requeue "$SLURM_JOB_ID"
"""
RESTART = """    hopeless=$(tail -n 20 "$job/log" | grep -E '^archspan: .*(out of GPU memory|non-finite|not finite)')
    ((status != 2)) && [[ ! $hopeless ]] && may_restart || finish failed $status
    printf '\\n== %s, restarted\\n' "$(date)"
"""
NO_RESTART = """    finish failed $status
"""


class Task(NamedTuple):
    job: Job
    settings: Settings
    resources: Resources
    command: str | list[str] | None = None  # of `run`
    searches: bool = False  # whether its point is chosen when it starts


def script_of(task: Task, folder: Path, code: Path) -> str:
    (job, settings, resources, _, searches), files = task, JobFiles(folder, task.job.name)
    cluster, on_slurm = settings.cluster, settings.cluster.scheduler == "slurm"
    python = [cluster.python or ("python" if cluster.container else sys.executable), "-P", "-m"]
    variables = {**cluster.env, **({"ARCHSPAN_OUT": files.out} if job.verb == "run" else {})}
    lines = [f"export {name}={quote(str(value))}" for name, value in variables.items()] + list(cluster.setup)
    lines.append(f"export PYTHONPATH={quote(str(code))}${{PYTHONPATH:+:$PYTHONPATH}} PYTHONUNBUFFERED=1")
    if on_slurm:
        lines += [f"export OMP_NUM_THREADS=${{OMP_NUM_THREADS:-{resources.cores}}}", RENDEZVOUS]
    if job.verb == "run":
        lines.append('mkdir -p "$ARCHSPAN_OUT"')
    if searches:
        choice = join([*python, "archspan.cluster.search", str(folder), job.name])
        lines.append(_launched(choice, task, folder, [*variables], ["--nodes=1", "--ntasks=1"]))
    options = [f"--ntasks-per-node={resources.tasks}", "--wait=60"]

    text = "#!/bin/bash\n" + "".join(f"#SBATCH {option}\n" for option in _directives(task, folder) if on_slurm)
    text += BEGINNING.format(folder=quote(str(files.folder)), max_restarts=cluster.max_restarts)
    if job.when == "gate_missed":
        text += AFTER_A_GATE.format(states=join(str(JobFiles(folder, name).state) for name in job.after))
    for name in job.after if job.when == "tried" else ():
        accepted, state = "|".join(job.accepts(name)), JobFiles(folder, name).state
        text += AFTER_A_TRY.format(accepted=quote(accepted), state=quote(str(state)))
    text += START.format(directory=quote(str(Path.cwd())), preparation="\n".join(lines))
    return text + RUN.format(
        command=_launched(_command(task, folder, python), task, folder, [*variables], options),
        stopped=_when_stopped(settings, files) if job.verb == "train" else "",
        restart=RESTART if job.verb in RESTARTED else NO_RESTART,
    )


def _command(task: Task, folder: Path, python: list[str]) -> str:
    if task.command is not None:
        return join(["bash", "-c", task.command] if isinstance(task.command, str) else task.command)
    target = quote(str(folder)) if task.job.verb == "report" else '"$job/settings.toml"'
    return f"{join(python)} archspan {task.job.verb} {target}"


def _launched(command: str, task: Task, folder: Path, variables: list[str], options: list[str]) -> str:
    cluster, parts = task.settings.cluster, []
    if cluster.scheduler == "slurm":
        parts.append(join(["srun", *options, f"--cpus-per-task={task.resources.cores}", *cluster.srun_args]))
    if cluster.container:  # an image's own variables would win over the job's
        kept = " ".join(f'{name}="${name}"' for name in ["PYTHONPATH", *variables])
        parts += [join(_container(cluster, folder, task.resources.gpus > 0)), f"env {kept}"]
    return " \\\n        ".join([*parts, command])


def _container(cluster: ClusterSettings, folder: Path, gpus: bool) -> list[str]:
    own = [*dict.fromkeys(map(str, (folder, Path.cwd())))]
    for path in (path for path in own if {*path} & {*",:"}):
        raise InputError(f"{path} has a comma or a colon, so no container can mount it. Choose another folder.")
    mounts = ",".join(mount if ":" in mount else f"{mount}:{mount}" for mount in [*own, *cluster.mounts])
    if cluster.runtime == "apptainer":
        return [
            "apptainer",
            "exec",
            *["--nv"] * gpus,
            f"--bind={mounts}",
            f"--pwd={Path.cwd()}",
            str(cluster.container),
        ]
    return [
        f"--container-image={cluster.container}",
        f"--container-mounts={mounts}",
        f"--container-workdir={Path.cwd()}",
    ]


def _when_stopped(settings: Settings, files: JobFiles) -> str:
    """Slurm does not requeue a job that exits by itself. A cancelled job is no longer running, and is left alone."""
    out, step = quote(str(files.out)), settings.train.stop_at
    unasked = f" && ! tail -n 1 {out}/metrics.jsonl | grep -q '\"step\": {step},'" if step else ""
    states = quote("JobState=RUNNING" + "|Reason=TimeLimit" * settings.checkpoint.save)
    requeue = REQUEUE.format(states=states) if settings.cluster.scheduler == "slurm" else ""
    return STOPPED.format(out=out, unasked=unasked, requeue=requeue)


def _directives(task: Task, folder: Path) -> list[str]:
    cluster, (nodes, tasks, gpus, cores, partition) = task.settings.cluster, task.resources
    saves = task.job.verb == "train" and task.settings.checkpoint.save
    warning = round(min(60 * cluster.save_minutes, _seconds(cluster.time) / 2))
    options = {
        "job-name": re.sub(r"[^\w.-]+", "-", f"{folder.name}-{task.job.name}"),
        "partition": partition,
        "account": cluster.account,
        "time": cluster.time,
        "nodes": nodes[0] if len(nodes) == 1 else f"{nodes[0]}-{nodes[-1]}",
        # Given the tasks of a node, Slurm 22.05 takes the fewest nodes of a range.
        **({"ntasks-per-node": tasks} if len(nodes) == 1 else {"mincpus": tasks * (cores or 1)}),
        "cpus-per-task": cores,
        "gres": gpus and f"gpu:{gpus}",
        "signal": saves and f"USR1@{max(1, warning)}",
        "output": str(JobFiles(folder, task.job.name).log).replace("%", "%%"),
        "open-mode": "append",
    }
    given = [f"--{name}={value}" for name, value in options.items() if value]
    return [_for_sbatch(option) for option in (*given, "--requeue", *cluster.sbatch_args)]


def _for_sbatch(option: str) -> str:
    escaped = re.sub(r'([\\"])', r"\\\1", option)
    return f'"{escaped}"' if re.search(r"""[\\"'#\s]""", option) else option


def _seconds(time: str | None) -> float:
    """Slurm's forms are M, M:S, H:M:S, D-H, D-H:M and D-H:M:S. Without one, or with 0, there is no limit here."""
    days, _, clock = (time or "0").rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return 86400 * int(days or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False)) or float("inf")
