"""Expected values are those of CloudAI's source and of Megatron-Bridge's performance scripts."""

import subprocess
import sys
import tomllib

import pytest
import tomli_w

from archspan.cluster.cloudai import translate
from archspan.config.load import load_settings
from archspan.errors import InputError

SCENARIOS = ("megatron_bridge_qwen_30b.toml", "megatron_bridge_r0.3.0_qwen_30b.toml")
TOKEN = "hf_0123456789abcdef"


def settings_of(table, step, **point):
    own = {key: value for key, value in step.items() if key not in ("name", "verb", "base", "after", "when", "sweep")}
    top = {"out": table["out"]} | {f"cluster.{key}": value for key, value in table["cluster"].items()}
    return load_settings(step["base"], top | own | point)


@pytest.fixture
def files(assets):
    return assets / "data" / "cloudai"


@pytest.fixture
def edited(files, tmp_path):
    """Translates the H100 files, with keys changed in each."""

    def edited(args=(), test=(), entries=({},), scenario=(), system=(), overrides=()):
        site = tomllib.loads((files / "system/example_slurm_cluster.toml").read_text()) | dict(system)
        own = tomllib.loads((files / "test/h100" / SCENARIOS[0]).read_text()) | dict(test)
        own["cmd_args"] |= dict(args)
        plot = {"name": "run", "Tests": [{"id": "a", "test_name": own["name"]} | entry for entry in entries]}
        (tmp_path / "tests").mkdir(exist_ok=True)
        for name, table in (("system", site), ("tests/test", own), ("scenario", plot | dict(scenario))):
            (tmp_path / f"{name}.toml").write_text(tomli_w.dumps(table), encoding="utf-8")
        return translate(tmp_path / "scenario.toml", tmp_path / "system.toml", tmp_path / "tests", dict(overrides))

    return edited


@pytest.fixture
def first(edited):
    def first(**changes):
        table = edited(**changes).table
        return settings_of(table, table["steps"][0])

    return first


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize(
    ("gpu", "nodes", "batch"), [("h100", 2, 1024), ("b200", 1, 512), ("gb200", 1, 512), ("gb300", 1, 512)]
)
def test_the_published_files_run_as_they_are(files, scenario, gpu, nodes, batch):
    paths = files / "test_scenario" / scenario, files / "system/example_slurm_cluster.toml", files / "test" / gpu
    overrides = {} if gpu == "h100" else {"train.precision": "fp8"}
    if overrides:
        with pytest.raises(InputError, match=r"qwen_30b.toml: cmd_args.compute_dtype .*fp8_mx.*train.precision=fp8"):
            translate(*paths, {})
    table, notes, environment = translate(*paths, overrides)
    step, report = table["steps"]
    settings = settings_of(table, step, **overrides)
    assert tomllib.loads(tomli_w.dumps(table)) == table
    assert (step["after"], step["layout"], report["after"]) == ([], {"auto": True}, [step["name"]])
    assert (settings.out, settings.data.path) == ("results/megatron_bridge_qwen_30b", "mock")
    assert (settings.train.global_batch, settings.data.seq_len, settings.train.steps) == (batch, 4096, 10)
    assert (settings.train.precision, settings.checkpoint.save, environment) == ("fp8", False, {})
    cluster = settings.cluster
    assert (cluster.gpu, cluster.nodes, cluster.gpus_per_node, cluster.partition) == (gpu, nodes, 8, "partition_1")
    assert (cluster.container, cluster.setup, cluster.env["NCCL_IB_TIMEOUT"]) == (None, (), "20")
    assert "CUDA_VISIBLE_DEVICES" not in cluster.env
    for key in ("container_image", "enable_vboost", "git_repos", "CUDA_VISIBLE_DEVICES", "mpi", "data_repository"):
        assert any(f"{key} has no effect" in note for note in notes)
    assert any("num_nodes has no effect" in note for note in notes) == (nodes != 2)


@pytest.mark.parametrize(("gpus", "per_node", "expected"), [(8, 4, (2, 4, 512)), (4, 8, (1, 4, 256))])
def test_the_gpus_decide_the_nodes_and_the_batch(first, gpus, per_node, expected):
    settings = first(args={"num_gpus": gpus, "gpu_type": "gb200"}, system={"gpus_per_node": per_node})
    assert (settings.cluster.nodes, settings.cluster.gpus_per_node, settings.train.global_batch) == expected


@pytest.mark.parametrize(
    ("family", "recipe", "kind", "batch"),
    [("llama", "llama3_8b", "llama", 256), ("nemotronh", "nemotron_3_nano", "nemotron_h", 1024)],
)
def test_each_model_has_its_benchmarks_defaults(first, family, recipe, kind, batch):
    settings = first(args={"model_family_name": family, "model_recipe_name": recipe})
    assert settings.model.config["model_type"] == kind
    assert (settings.train.global_batch, settings.data.seq_len) == (batch, 8192)


def test_a_stated_layout_takes_nothing_from_the_recipes(first):
    settings = first(args={"tp": 2, "num_gpus": 4, "mb": 2, "gb": 64, "recompute_num_layers": 4, "save_interval": 5})
    assert (settings.layout.tp, settings.layout.pp, settings.layout.ep) == (2, 1, 4)
    assert (settings.train.micro_batch, settings.train.global_batch, settings.train.recompute) == (2, 64, "full")
    assert (settings.checkpoint.save, settings.checkpoint.every) == (True, 5)


def test_lists_are_sweeps_and_the_scenario_wins_key_by_key(edited):
    args = {"ep": [4, 8], "tp": [1], "mb": 1, "use_megatron_fsdp": [False, True], "nccl_ub": [False, True]}
    entry = {"cmd_args": {"mb": [1, 2]}, "extra_env_vars": {"NCCL_IB_TIMEOUT": ["18", "22"]}}
    table, notes, _ = edited(args=args, entries=[entry])
    step = table["steps"][0]
    assert step["sweep"] == {
        "layout.ep": [4, 8],
        "layout.shard": ["optimizer", "full"],
        "train.micro_batch": [1, 2],
        "cluster.env.NCCL_IB_TIMEOUT": ["18", "22"],
    }
    settings = settings_of(table, step, **{key: values[-1] for key, values in step["sweep"].items()})
    assert (settings.cluster.env["NCCL_IB_TIMEOUT"], settings.train.precision) == ("22", "fp8")
    assert any("nccl_ub has no effect" in note for note in notes)


def test_a_test_inside_its_scenario_needs_no_folder_and_runs_50_steps(files, tmp_path):
    args = {"model_family_name": "llama", "model_recipe_name": "llama3_8b", "gpu_type": "h100"}
    test = {"id": "a", "name": "a", "description": "", "test_template_name": "MegatronBridge", "cmd_args": args}
    (scenario := tmp_path / "s.toml").write_text(tomli_w.dumps({"name": "s", "Tests": [test]}), encoding="utf-8-sig")
    table = translate(scenario, files / "system/example_slurm_cluster.toml", None, {}).table
    settings = settings_of(table, table["steps"][0])
    assert (settings.train.steps, settings.train.precision) == (50, "bf16")


@pytest.mark.parametrize(("check", "when"), [(True, "finished"), (False, "ended")])
def test_steps_wait_for_their_dependencies_and_for_nothing_else(edited, check, when):
    waits = {"dependencies": [{"type": "start_post_comp", "id": "code"}]}
    entries = [{"id": "../b c"} | waits, {"id": "code", "iterations": 2}, {"id": "Tests.1"}]
    *steps, report = edited(entries=entries, scenario={"job_status_check": check}).table["steps"]
    assert [(step["name"], step["after"]) for step in steps] == [
        ("test-code-1", []),
        ("test-code-2", ["test-code-1"]),
        ("Tests.1", []),
        ("test-..-b-c", ["test-code-2"]),
    ]
    assert {step["when"] for step in steps} == {when}
    assert report == {"name": "report", "verb": "report", "after": [step["name"] for step in steps], "when": "ended"}


@pytest.mark.parametrize(
    ("limit", "time"), [("1:30", "1:30:00"), ("00:20:05", "0:20:05"), ("90M", "1:30:00"), ("1-02:00:00", "26:00:00")]
)
def test_a_time_limit_is_read_as_cloudai_reads_it(first, limit, time):
    assert first(entries=[{"time_limit": limit}]).cluster.time == time


def test_a_scenario_gives_its_folder_its_name_in_any_script(first):
    assert first(scenario={"name": "速度 1"}).out == "results/速度 1"


def test_options_and_nodes_reach_sbatch(first):
    system = {"account": "lab", "extra_srun_args": "--reservation big --exclusive", "extra_sbatch_args": ["--qos=hi"]}
    entry = {"extra_srun_args": "--comment 'a b'", "nodes": ["n[1-2]"], "exclude_nodes": ["n3", "n4"]}
    cluster = first(system=system, entries=[entry]).cluster
    expected = ("--qos=hi", "--reservation=big", "--exclusive", "--comment=a b", "--nodelist=n[1-2]", "--exclude=n3,n4")
    assert (cluster.account, cluster.sbatch_args) == ("lab", expected)


def test_mounts_apply_to_the_users_own_image(edited):
    table = edited(test={"extra_container_mounts": ["/a:/b"]}, overrides={"cluster.container": "x.sqsh"}).table
    assert settings_of(table, table["steps"][0], **{"cluster.container": "x.sqsh"}).cluster.mounts == ("/a:/b",)


def test_a_shell_expands_what_cloudais_would(first):
    cluster = first(test={"extra_env_vars": {"NCCL_IB_TIMEOUT": "${BASE}0", "QUOTED": '"a b"', "PLAIN": "a,b"}}).cluster
    script = "\n".join(["BASE=3", *cluster.setup, 'echo "$NCCL_IB_TIMEOUT/$QUOTED"'])
    assert subprocess.check_output(["bash", "-c", script], text=True) == "30/a b\n"
    assert cluster.env["PLAIN"] == "a,b"
    assert "NCCL_IB_TIMEOUT" not in cluster.env


def test_secrets_go_to_the_environment_alone(edited, monkeypatch):
    monkeypatch.setenv("MINE", f"{TOKEN}3")
    args = {"hf_token": TOKEN, "wandb_key": f"{TOKEN}2", "wandb_project_name": "speed"}
    table, notes, environment = edited(args=args, system={"global_env_vars": {"AWS_SECRET_ACCESS_KEY": "${MINE}"}})
    assert environment == {"HF_TOKEN": TOKEN, "WANDB_API_KEY": f"{TOKEN}2", "AWS_SECRET_ACCESS_KEY": f"{TOKEN}3"}
    assert TOKEN not in repr((table, notes))
    assert settings_of(table, table["steps"][0]).log.wandb == "speed"


def depending(kind, label):
    return {"entries": [{"dependencies": [{"type": kind, "id": label}]}]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"args": {"hf_tokn": TOKEN}}, "test.toml: cmd_args.hf_tokn is not a setting.*cmd_args.hf_token"),
        ({"args": {"hf_token": [TOKEN]}}, "test.toml: cmd_args.hf_token: it should be a valid string"),
        ({"args": {"hf_token": TOKEN}, "test": {"extra_env_vars": {"HF_TOKEN": f"{TOKEN}2"}}}, "another value"),
        ({"test": {"extra_env_vars": {"HF_TOKEN": [TOKEN, "b"]}}}, "extra_env_vars.HF_TOKEN is refused"),
        ({"test": {"extra_env_vars": {"HF_TOKEN": "$NOT_SET_ANYWHERE"}}}, "export HF_TOKEN"),
        ({"test": {"extra_env_vars": {"GPU": "$SLURM_LOCALID"}}}, "extra_env_vars.GPU is refused"),
        ({"system": {"acount": "a"}}, "system.toml: acount is not a setting.*account"),
        ({"scenario": {"name": "../up"}}, "scenario.toml: name: '../up' cannot be"),
        ({"scenario": {"retries": 1}}, "scenario.toml: retries is not a setting"),
        ({"entries": [{"cmd_args": {"tpp": 1}}]}, "scenario.toml: cmd_args.tpp is not a setting"),
        ({"args": {"tp": [1, 0]}}, "test.toml: cmd_args.tp: layout.tp = 0"),
        ({"args": {"tp": []}}, "cmd_args.tp: the list is empty"),
        ({"args": {"use_tokendrop": [False, True]}}, "cmd_args.use_tokendrop is refused"),
        ({"args": {"task": "lora"}}, "cmd_args.task is refused"),
        ({"args": {"dryrun": True}}, "--dry-run"),
        ({"args": {"num_gpus": 12}}, "12 GPUs don't fill nodes of 8"),
        ({"args": {"model_recipe_name": "qwen3_235b_a22b"}}, "qwen3_235b_a22b has no recipe"),
        ({"test": {"extra_cmd_args": {"model.num_moe_experts": "8"}}}, "model.num_moe_experts is refused"),
        ({"test": {"test_template_name": "NcclTest"}}, "test_template_name is refused"),
        ({"system": {"scheduler": "kubernetes"}}, "system.toml: scheduler is refused"),
        ({"system": {"extra_srun_args": "-p debug"}}, "long form"),
        ({"entries": [{"nodes": ["partition_1:group_1:2"]}]}, "scenario.toml: nodes is refused"),
        ({"entries": [{"time_limit": "soon"}]}, "time_limit: 'soon' is not a time"),
        ({"entries": [{"test_name": "other"}]}, "'other' must name one test.*megatron_bridge_qwen_30b"),
        ({"entries": [{}, {}]}, "two tests are called 'a'"),
        ({"entries": [{"id": "a b"}, {"id": "a/b"}]}, "different folders"),
        (depending("end_post_comp", "a"), "end_post_comp"),
        (depending("start_post_comp", "a"), "a would wait for ever"),
        (depending("start_post_comp", "b"), "no test has the id 'b'"),
    ],
)
def test_a_refusal_names_the_file_and_the_key_and_never_a_token(edited, changes, message):
    with pytest.raises(InputError, match=message) as refusal:
        edited(**changes)
    assert TOKEN not in str(refusal.value)


def test_an_override_cures_only_its_own_step(edited):
    changes = {"args": {"data": "rp2"}, "entries": [{"id": "a"}, {"id": "b"}]}
    edited(**changes, overrides={"steps.a.data.path": "x", "steps.b.data.path": "x"})
    for overrides in ({"steps.a.data.path": "x"}, {"data.path": None}):
        with pytest.raises(InputError, match=r"data\.path=PATH"):
            edited(**changes, overrides=overrides)


def test_translating_needs_no_torch():
    code = "import sys, archspan.cluster.cloudai; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
