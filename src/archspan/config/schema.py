"""Every setting, with its type and default. `None` stands for a default that depends on the job."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from archspan.config.cluster import ClusterSettings
from archspan.config.data import DataSettings
from archspan.config.eval import EvalSettings
from archspan.config.generate import DraftSettings, GenerateSettings
from archspan.config.quantize import QuantizeSettings
from archspan.config.section import Section
from archspan.errors import InputError

LENGTH_KEYS = ("steps", "epochs", "tokens")
Beta = Annotated[float, Field(ge=0, lt=1)]
Module = Literal["vision", "projector", "language"]
Precision = Literal["fp32", "bf16", "fp8"]


class ModelSettings(Section):
    path: str | None = None
    """A hub id, model folder, config.json, run folder, or one checkpoint of a run."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    init: Literal["pretrained", "random"] | None = None
    """Default: `pretrained`, or `random` where there is only a config."""
    config: dict[str, Any] = Field(default_factory=dict)
    """Fields that override config.json's. With `model_type` they can stand in for `path`. `null` is null."""
    tokenizer: str | None = None
    """A hub id or folder, or `bytes`, which needs no files. Default: the model's."""
    vision: str | None = None
    """A CLIP or SigLIP to join to the language model by a new projector, as a hub id or a folder."""
    freeze: tuple[Module, ...] | None = None
    """Modules that don't learn. Default: none; with LoRA, the encoder and a projector that is not new."""


class TrainSettings(Section):
    objective: str = "next_token"
    """What the loss measures: `next_token`; `distill`, the KL divergence from `[teacher]`; or `eagle3`, a draft's."""
    steps: NonNegativeInt | None = None
    """The run's length in steps."""
    epochs: PositiveFloat | None = None
    """The run's length in passes over the data."""
    tokens: PositiveInt | None = None
    """The run's length in tokens, at `data.seq_len` a sample, rounded up to a whole step."""
    global_batch: PositiveInt = 32
    """Sequences a step. It need not divide by anything."""
    micro_batch: PositiveInt | None = None
    """Sequences in one pass; changes speed and memory only. Default: what fits, up to 32,768 tokens a GPU."""
    precision: Precision | None = None
    """Of the matmuls. Default: `bf16` on a GPU, `fp32` on CPU."""
    recompute: Literal["none", "selective", "full"] = "none"
    """What the backward pass computes again: nothing, everything but matmuls and attention, or whole layers."""
    fp8_copies: Literal[0, 1, 2] | None = None
    """FP8 copies of each weight to keep through a step. Default: as many as the GPU's memory allows."""
    fp8_head: bool = False
    """Under `fp8`, the projection to the vocabulary is in FP8 too."""
    balance_loss: NonNegativeFloat | None = None
    """The weight of the experts' balancing loss. Default: the model's `router_aux_loss_coef`, and 0 with LoRA."""
    balance_rate: NonNegativeFloat = 1e-3
    """How far a router's correction bias moves in a step, where the model has one. LoRA leaves it alone."""
    validate_every: PositiveInt = 100
    """Steps between measurements of `data.validation`. The last step is measured too."""
    validation_samples: PositiveInt = 1024
    """The most samples to measure it on. They are spread evenly over it, and the same every time."""
    max_skipped_steps: PositiveInt = 5
    """This many non-finite gradients in a row end the run."""
    stop_at: PositiveInt | None = None
    """Save and stop after this step. The schedule stays that of the whole run."""
    fork: str | None = None
    """A run or checkpoint whose weights, moments, step and data positions this run starts from."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        given = [f"train.{key}" for key in LENGTH_KEYS if getattr(self, key) is not None]
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} both state the run's length; keep one")
        return self


class OptimizerSettings(Section):
    name: Literal["adamw", "muon"] = "adamw"
    """`muon` updates the layers' matrices with Muon, and the rest with AdamW."""
    lr: NonNegativeFloat | None = None
    """The peak learning rate. Default: 3e-4 from random weights, 2e-5 from pretrained ones, 2e-4 with LoRA."""
    module_lr: dict[Module, NonNegativeFloat] = Field(default_factory=dict)
    """The peak learning rates of `vision`, `projector` or `language`, where they differ. They follow the schedule."""
    min_lr: NonNegativeFloat | None = None
    """The learning rate of the last step. Default: a tenth of `lr`."""
    schedule: Literal["cosine", "linear", "constant", "wsd"] = "cosine"
    """What follows the warm-up. `wsd` (warmup-stable-decay) holds `lr`, and falls linearly at the end."""
    warmup_steps: NonNegativeInt | None = None
    """Default: 3% of the run, and at most 2,000."""
    decay_steps: PositiveInt | None = None
    """The length of the fall under `wsd`. Default: a tenth of the run."""
    weight_decay: NonNegativeFloat = 0.1
    """Decoupled. Norms and biases never decay."""
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """AdamW's."""
    eps: PositiveFloat = 1e-8
    """AdamW's."""
    momentum: Beta = 0.95
    """Muon's."""
    clip: NonNegativeFloat = 1.0
    """The largest gradient norm; 0 turns clipping off."""
    state: Literal["fp32", "bf16"] = "fp32"
    """Of master weights, gradients and moments. In `bf16`, updates are rounded stochastically."""

    def relative_lr(self, module: Module) -> float:
        return self.module_lr[module] / self.lr if module in self.module_lr and self.lr else 1.0


class VisionLayoutSettings(Section):
    ranks: PositiveInt | None = None
    """Ranks that run the encoder and the projector alone. Default: they share all the language model's."""
    tp: PositiveInt = 1
    """The encoder's tensor parallelism."""
    pp: PositiveInt = 1
    """The encoder's pipeline parallelism."""


class TeacherLayoutSettings(Section):
    ranks: PositiveInt | None = None
    """Ranks that run the teacher alone. Default: it shares all the language model's, and its layout if that fits."""
    tp: PositiveInt | None = None
    """The teacher's tensor parallelism."""
    pp: PositiveInt | None = None
    """The teacher's pipeline parallelism."""
    cp: PositiveInt | None = None
    """The teacher's context parallelism."""
    ep: PositiveInt | None = None
    """The teacher's expert parallelism."""


class LayoutSettings(Section):
    auto: bool = False
    """`train` takes the planner's first choice. It replaces a base's layout, and keeps what is stated beside it."""
    tp: PositiveInt = 1
    """Tensor parallelism, with sequence parallelism."""
    pp: PositiveInt = 1
    """Pipeline parallelism."""
    vp: PositiveInt = 1
    """Model chunks per pipeline rank."""
    cp: PositiveInt = 1
    """Context parallelism."""
    ep: PositiveInt = 1
    """Expert parallelism, over ranks that dp, cp and tp already have."""
    shard: Literal["optimizer", "full"] = "optimizer"
    """What is sharded over dp and cp: the optimizer's state, or weights and gradients too."""
    shard_within: PositiveInt | Literal["job", "node"] = "job"
    """The ranks that share one copy of the state: all, those of a node, or a number. Copies repeat beyond them."""
    vision: VisionLayoutSettings = VisionLayoutSettings()
    teacher: TeacherLayoutSettings = TeacherLayoutSettings()


class CheckpointSettings(Section):
    every: PositiveInt | None = None
    """Steps between checkpoints."""
    every_minutes: PositiveFloat | None = None
    """Minutes between checkpoints. Default: 30, unless `every` is set."""
    keep: PositiveInt = 3
    """How many of the newest checkpoints stay."""
    keep_every: PositiveInt | None = None
    """Steps between checkpoints that stay for good."""
    save: bool = True
    """`false` writes no checkpoint at all, for measuring speed."""
    store: str = "folder"
    """Where checkpoints go. Plugins add stores."""


class LoraSettings(Section):
    rank: PositiveInt = 16
    """Of the adapters."""
    alpha: PositiveFloat | None = None
    """An adapter's output is scaled by `alpha / rank`. Default: twice the rank."""
    targets: tuple[str, ...] | None = Field(default=None, min_length=1)
    """Projections by their Hugging Face names, such as `q_proj`. Default: all of them in every layer."""

    def adapts(self, projection: str) -> bool:
        return self.targets is None or projection.rpartition(".")[2] in self.targets

    @property
    def scale(self) -> float:
        return 2.0 if self.alpha is None else self.alpha / self.rank


class TeacherSettings(Section):
    path: str | None = None
    """A hub id, model folder, run folder or checkpoint. It must share the model's tokenizer."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    states: str | None = None
    """For `eagle3`: a folder to write its hidden states to once, and then read them from."""


class ExportSettings(Section):
    dtype: Literal["fp32", "bf16", "fp16"] | None = None
    """Default: the one that the model's config names."""
    adapter: bool = False
    """Write a LoRA run's adapter for PEFT, instead of the merged model."""
    shard_gib: PositiveFloat = 2.0
    """The size of a weights file, which is also the memory that exporting takes."""


class LogSettings(Section):
    tensorboard: bool = False
    """Write metrics to `out/tensorboard` too. Needs the `tensorboard` extra."""
    wandb: str | None = None
    """A Weights & Biases project to send metrics to. Needs the `wandb` extra."""


class Settings(Section):
    out: str | None = None
    """The folder to write."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 1234
    """Of initialisation, data order, rounding and sampling."""
    ranks: PositiveInt | None = None
    """Processes to start here. Default: every visible GPU, else 1. A launcher's count wins."""
    plugins: tuple[str, ...] = ()
    """Modules that register a model family, objective, data source or checkpoint store."""
    timeout_minutes: PositiveFloat = 20.0
    """A job of several ranks that makes no progress for this long ends, and says which rank was where."""
    allow_tcp: bool = False
    """Let NCCL use TCP between nodes that have EFA or InfiniBand."""

    model: ModelSettings = ModelSettings()
    data: DataSettings = DataSettings()
    train: TrainSettings = TrainSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    layout: LayoutSettings = LayoutSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    lora: LoraSettings | None = None
    teacher: TeacherSettings = TeacherSettings()
    draft: DraftSettings = DraftSettings()
    quantize: QuantizeSettings | None = None
    eval: EvalSettings = EvalSettings()
    export: ExportSettings = ExportSettings()
    generate: GenerateSettings = GenerateSettings()
    log: LogSettings = LogSettings()
    cluster: ClusterSettings = ClusterSettings()

    @property
    def frozen(self) -> frozenset[str]:
        if self.model.freeze is None and self.lora:
            return frozenset({"vision"} if self.model.vision else {"vision", "projector"})
        return frozenset(self.model.freeze or ())

    @property
    def saves_in_part(self) -> bool:
        """Whether a checkpoint needs the weights that the run began with, since it holds only what learns."""
        return bool(self.lora or self.frozen)

    @property
    def out_folder(self) -> Path:
        if not self.out:
            raise InputError("out is not set. Name the folder to write, such as out=runs/first.")
        return Path(self.out).expanduser().resolve()
