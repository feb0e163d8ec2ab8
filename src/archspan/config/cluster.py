"""The `[cluster]` table, and the GPUs that it can name."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator, model_validator

from archspan.config.secrets import SECRET
from archspan.config.section import Section

Line = Annotated[str, Field(pattern=r"^[^\x00-\x1f]+$")]


class Gpu(Section):
    """The maker's figures, without sparsity. Bandwidths are those of one GPU, in one direction."""

    memory_gib: PositiveFloat
    """What PyTorch reports as its total."""
    bf16_tflops: PositiveFloat
    """The peak rate of its matmuls."""
    fp8_tflops: PositiveFloat | None = None
    """Likewise, if it has FP8."""
    memory_gb_s: PositiveFloat
    """The bandwidth of its memory."""
    link_gb_s: PositiveFloat
    """To the GPUs of its domain, by NVLink or PCIe."""
    network_gb_s: PositiveFloat
    """To all other GPUs."""
    per_node: PositiveInt = 8
    """The default of `cluster.gpus_per_node`."""
    domain: PositiveInt | None = None
    """The GPUs that those links join. Default: a node's."""


def _gpu(*figures: float | None) -> Gpu:
    return Gpu.model_validate(dict(zip(Gpu.model_fields, figures, strict=False)))


GPUS = {
    "a100": _gpu(79.2, 312, None, 2039, 300, 25),
    "h100": _gpu(79.2, 989, 1979, 3350, 450, 50),
    "h200": _gpu(139.8, 989, 1979, 4800, 450, 50),
    "b200": _gpu(178.3, 2250, 4500, 7700, 900, 50),
    "gb200": _gpu(184.0, 2500, 5000, 8000, 900, 50, 4, 72),
    "b300": _gpu(267.7, 2250, 4500, 7700, 900, 100),
    "gb300": _gpu(276.5, 2500, 5000, 8000, 900, 100, 4, 72),
}


class ClusterSettings(Section):
    scheduler: Literal["local", "slurm"] = "local"
    """Where `submit` runs jobs. With a partition, an account or a time, the default is `slurm`."""
    nodes: PositiveInt = 1
    """Of a job that uses GPUs."""
    min_nodes: PositiveInt | None = None
    """The fewest that it starts or resumes on, when no more are free. Default: `nodes`."""
    gpus_per_node: NonNegativeInt | None = None
    """Each runs one rank. With 0, `ranks` are spread over the nodes. Default: all that a node has."""
    gpu: Line | None = None
    """`a100`, `h100`, `h200`, `b200`, `gb200`, `b300` or `gb300`. Default: this machine's."""
    figures: dict[str, PositiveFloat] = Field(default_factory=dict)
    """Your own, in place of that GPU's or of none. See [planning](clusters.md#planning)."""
    cpus_per_node: PositiveInt | None = None
    """Default: the share of a node's cores that its GPUs are of the node's."""
    partition: Line | None = None
    """Default: Slurm's."""
    cpu_partition: Line | None = None
    """For the steps that use no GPU. Default: `partition`."""
    account: Line | None = None
    """Default: Slurm's."""
    time: Annotated[str, Field(pattern=r"^(\d+-)?\d+(:\d+){0,2}$")] | None = None
    """The limit of one allocation, as Slurm writes it, such as `4:00:00`. Default: the partition's."""
    save_minutes: Annotated[float, Field(gt=0, le=1000)] = 5.0
    """How long before that limit a run saves and requeues, but at most half of `time`."""
    max_restarts: NonNegativeInt = 3
    """After a lost node, a killed rank or a hang. Preemptions and time limits don't count."""
    container: Line | None = None
    """An image with archspan's dependencies."""
    container_runtime: Literal["pyxis", "apptainer"] | None = None
    """Default: `apptainer` for a `.sif` file, and else `pyxis`."""
    mounts: tuple[Line, ...] = ()
    """Each `source:target`, or one path. `out` and the folder that you submit from are always mounted."""
    python: Line | None = None
    """The interpreter of the jobs. Default: this one, and in a container `python`."""
    env: dict[Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")], str | int] = Field(default_factory=dict)
    """Variables with their literal values. A job also has all those of the shell that submits it."""
    setup: tuple[str, ...] = ()
    """Shell lines that run first, such as `module load cuda`."""
    sbatch_args: tuple[Line, ...] = ()
    """Further options, each in one piece, such as `--qos=high`."""
    srun_args: tuple[Line, ...] = ()
    """Likewise."""

    @property
    def runtime(self) -> str:
        return self.container_runtime or ("apptainer" if str(self.container).endswith(".sif") else "pyxis")

    @model_validator(mode="before")
    @classmethod
    def _slurms_keys_mean_slurm(cls, table: Any) -> Any:
        of_slurm = {"partition", "cpu_partition", "account", "time", "sbatch_args", "srun_args", "min_nodes"}
        return {"scheduler": "slurm"} | table if isinstance(table, dict) and of_slurm & table.keys() else table

    @field_validator("time", mode="before")
    @classmethod
    def _minutes_may_be_a_number(cls, value: object) -> object:
        return str(value) if type(value) is int else value

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        assigned = [name for line in self.setup for name in re.findall(r"\b([A-Z][A-Z0-9_]*)=[\"']?\w", line)]
        for name in filter(SECRET.search, [*self.env, *assigned]):
            raise ValueError(f"{name} would be written into a script; export it in the shell that submits instead")
        if self.gpu is not None and self.gpu.lower() not in GPUS and not self.figures:
            raise ValueError(f"cluster.gpu = {self.gpu!r} is none of {', '.join(GPUS)}; describe it in cluster.figures")
        for name in sorted(self.figures.keys() - Gpu.model_fields.keys()):
            raise ValueError(f"cluster.figures.{name} is none of {', '.join(Gpu.model_fields)}")
        if (self.min_nodes or 1) > self.nodes:
            raise ValueError(f"cluster.min_nodes = {self.min_nodes} is above cluster.nodes = {self.nodes}")
        if self.container is None and (self.mounts or self.container_runtime):
            raise ValueError("cluster.mounts and cluster.container_runtime need an image in cluster.container")
        return self
