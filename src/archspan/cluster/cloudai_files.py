"""Reads CloudAI's files so that no key goes unaccounted for: what nobody takes is noted or refused by the tables here.

No message quotes a value that could be a token.
"""

import difflib
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from pydantic import TypeAdapter, ValidationError

from archspan.config.load import load_settings, read_toml
from archspan.errors import InputError

Choices = dict[str, list[Any]]  # dotted settings, each with one value or those to sweep

OPENED = ("cmd_args", "extra_cmd_args", "extra_env_vars", "global_env_vars")  # a scenario changes these key by key

# A reason, and its keys. One that ends with a dot stands for all below it.
NO_EFFECT = {
    "jobs run in the Python that submits them, or in cluster.container, an image of archspan's Dockerfile": """
        cmd_args.container_image extra_container_mounts container_mount_home cache_docker_images_locally""",
    "archspan installs and fetches nothing for a job": "git_repos nemo_run_repo install_path hf_home_path",
    "archspan starts one task for each GPU, without MPI": "mpi ntasks_per_node distribution",
    "Slurm is asked about nodes and jobs directly": """partitions monitor_interval extra_transient_status_errors
        status_retry_pause_seconds supports_gpu_directives_cache""",
    "a step writes only its own folder and the report": """data_repository reports training_report sol sol_path
        weight ideal_perf predictor cmd_args.log_dir cmd_args.nemo_home cmd_args.save_config_filepath cmd_args.save_dir
        cmd_args.wandb_experiment_name cmd_args.wandb_save_dir extra_cmd_args.logger.""",
    "W&B is used only with cmd_args.wandb_key": "cmd_args.wandb_project_name cmd_args.wandb_entity_name",
    "hooks are not run; `archspan doctor` checks the nodes": "pre_test post_test",
    "every list is swept in full, and the report ranks the points": """agent_steps agent_metrics agent_config
        agent_reward_function dse_excluded_args""",
    "archspan starts no profiler": """nsys cmd_args.enable_nsys cmd_args.nsys_trace cmd_args.nsys_extra_args
        cmd_args.pytorch_profiler cmd_args.record_memory_history cmd_args.profiling_start_step cmd_args.profiling_ranks
        cmd_args.profiling_stop_step cmd_args.profiling_gpu_metrics extra_cmd_args.profiling.""",
    "archspan leaves the GPUs' voltage and clocks alone": "cmd_args.enable_vboost",
    "it tunes Megatron's speed or memory, and archspan has no such choice": """cmd_args.et cmd_args.nccl_ub
        cmd_args.cuda_graph_impl cmd_args.cuda_graph_scope cmd_args.moe_a2a_overlap cmd_args.config_variant
        cmd_args.activation_offload_layers cmd_args.num_distributed_optimizer_instances
        cmd_args.pipeline_model_parallel_layout""",
    "compute_dtype alone chooses the precision": "cmd_args.fp8_recipe",
    "the data is mock, or data.path": """cmd_args.dataset_paths cmd_args.dataset_root cmd_args.dataset_name
        cmd_args.index_mapping_dir cmd_args.packed_sequence cmd_args.head_only cmd_args.vocab_size""",
}


class Refusal(NamedTuple):
    allowed: tuple[Any, ...]
    why: str
    cure: str | None = None  # an override


CHECKPOINT = Refusal(("",), "archspan doesn't read Megatron's checkpoints", "model.path=FOLDER")
REFUSALS = {
    "scheduler": Refusal(("slurm",), "only Slurm systems are read"),
    "test_template_name": Refusal(("MegatronBridge",), "only MegatronBridge tests are read"),
    "agent": Refusal(("grid_search",), "only grid_search is read"),
    "env_params": Refusal(({},), "values are swept here, and never drawn at random"),
    "cmd_args.task": Refusal(("pretrain",), "only pretrain is read; for the others see the sft and lora recipes"),
    "cmd_args.domain": Refusal(("llm",), "only llm is read"),
    "cmd_args.data": Refusal(("mock",), "only mock is read", "data.path=PATH"),
    "cmd_args.tokenizer_type": Refusal(
        ("NullTokenizer", "HuggingFaceTokenizer"), "only Hugging Face tokenizers are read", "model.tokenizer=NAME"
    ),
    "cmd_args.pretrained_checkpoint": CHECKPOINT,
    "cmd_args.load_dir": CHECKPOINT,
    "cmd_args.use_tokendrop": Refusal((False, [False]), "archspan's experts never drop a token"),
    "cmd_args.first_k_dense_replace": Refusal((0,), "the recipes have no dense layers in place of experts"),
    "cmd_args.use_recipes": Refusal((False,), "only the defaults of the performance scripts are known here"),
    "cmd_args.dryrun": Refusal((False,), "here only --dry-run on the command line does that"),
    "cmd_args.list_config_variants": Refusal((False,), "there are no variants to choose from"),
}
REASONS = {key: reason for reason, keys in NO_EFFECT.items() for key in keys.split()}


class Keys:
    """The keys of one table, or of several of which the last wins, each with the file that it came from."""

    def __init__(self, notes: list[str], *tables: tuple[Path, dict[str, Any]]) -> None:
        self.notes, self.file = notes, tables[0][0]
        self.overridden: Collection[str] = ()
        self.left: dict[str, Any] = {}
        self.files: dict[str, Path] = {}
        self.asked: set[str] = set()
        for file, table in tables:
            for key, value in table.items():
                opened = key in OPENED and isinstance(value, dict)
                entries = {f"{key}.{name}": inner for name, inner in value.items()} if opened else {key: value}
                self.left |= entries
                self.files |= dict.fromkeys(entries, file)

    def place(self, key: str) -> str:
        return f"{self.files.get(key, self.file)}: {key}"

    def take(self, key: str, kind: Any, default: Any = ...) -> Any:
        self.asked.add(key)
        if key not in self.left:
            if default is ...:
                self.fail(key, "it is missing")
            return default
        try:
            return TypeAdapter(kind).validate_python(self.left.pop(key))
        except ValidationError as error:
            self.fail(key, error.errors()[0]["msg"].replace("Input should", "it should"))

    def values(self, key: str, kind: Any) -> list[Any]:
        """A list is a sweep."""
        if key not in self.left:
            return self.take(key, kind, [])
        values = self.take(key, list[kind]) if isinstance(self.left[key], list) else [self.take(key, kind)]
        return values or self.fail(key, "the list is empty")

    def checked(self, key: str, setting: str, values: list[Any]) -> list[Any]:
        """Without repeats. The loader judges them here, where its message can name the user's file."""
        for value in values:
            try:
                load_settings(None, {setting: value})
            except InputError as error:
                self.fail(key, str(error).removesuffix("."))
        return [value for index, value in enumerate(values) if value not in values[:index]]

    def below(self, table: str) -> list[str]:
        return [key for key in self.left if key.startswith(f"{table}.")]

    def fail(self, key: str, why: str) -> NoReturn:
        raise InputError(f"{self.place(key)}: {why}.") from None

    def refuse(self, key: str, why: str, cure: str | None = None) -> None:
        """Returns only if the command line has the cure."""
        setting = (cure or "").partition("=")[0]
        if setting not in self.overridden:
            way = f"Add {cure} to the command to run it that way" if cure else "Change it or remove it"
            raise InputError(f"{self.place(key)} is refused: {why}. {way}.")
        self.note(key, f"{setting} on the command line stands in its place")

    def note(self, key: str, why: str) -> None:
        self.notes.append(f"{self.place(key)} has no effect here: {why}.")

    def check_refusals(self) -> None:
        for key, (allowed, why, cure) in REFUSALS.items():
            if key in self.left and (value := self.left.pop(key)) not in allowed:
                self.refuse(key, f"it is {value!r}, and {why}", cure)

    def close(self) -> None:
        """Accounts for every key that was not taken."""
        for key, value in self.left.items():
            if reason := REASONS.get(key) or REASONS.get(".".join(key.split(".")[:2]) + "."):
                if value not in (False, "", [], {}):
                    self.note(key, reason)
            elif key.startswith("extra_cmd_args."):
                self.refuse(key, "it changes Megatron's own config; set archspan's key on the command line instead")
            else:
                nearest = difflib.get_close_matches(key, [*self.asked, *REASONS, *REFUSALS], n=1, cutoff=0)[0]
                raise InputError(f"{self.place(key)} is not a setting of CloudAI's. The nearest one is {nearest}.")


def find_test(name: str, folder: Path | None, scenario: Path) -> tuple[Path, dict[str, Any]]:
    """A test goes by the `name` in its file."""
    if folder is None or not folder.is_dir():
        given = "" if folder is None else f" {folder} is not a folder."
        raise InputError(f"{scenario}: test_name = {name!r} needs the folder of its file in --tests-dir.{given}")
    tests = {file: read_toml(file) for file in sorted(folder.glob("*.toml")) if not file.name.startswith(".")}
    found = [file for file, test in tests.items() if test.get("name") == name]
    if len(found) != 1:
        names = ", ".join(f"{test.get('name')} ({file.name})" for file, test in tests.items()) or "no .toml file"
        raise InputError(f"{scenario}: test_name = {name!r} must name one test in {folder}, which has {names}.")
    return found[0], tests[found[0]]
