"""Runs the examples of README.md and docs/, page by page and in their order, with tiny models and data put in.

A verb's settings are checked at their own size, and then it runs for real, cut down. `submit` does a dry run at full
size, and then starts a single job here; tests/cluster runs the pipelines. `NOT_RUN` names all that does not run.
"""

import argparse
import json
import pkgutil
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from contextlib import chdir, redirect_stdout
from functools import partial
from pathlib import Path

import pytest
import safetensors
import torch
from torch.distributed.run import get_args_parser

import archspan
from archspan.cli import app, main
from archspan.config.cluster import ClusterSettings
from archspan.config.load import load_settings, parse_overrides, read_table, setting_fields
from archspan.registry import load_plugins
from tests.examples import PAGES, ROOT, Example, examples, prose, spans
from tests.small import stored
from tests.stand_ins import as_new_process, cut_down, write_files, write_hub

VERBS = ("train", "preview", "eval", "quantize", "export", "generate", "tokenize", "doctor")
SUBMIT = archspan.submit
SFT = "archspan train sft data.path=chats.jsonl"
BEFORE = {  # what a page takes for granted, from the others
    "checkpoints.md": ["archspan train tiny"],
    "evaluation.md": [SFT, "archspan quantize model.path=Qwen/Qwen3-30B-A3B data.path=chats.jsonl out=models/nvfp4"],
    "generation.md": ["archspan train tiny"],
    "migrating.md": [SFT],
    "reports.md": [f"archspan train tiny out=runs/{name}" for name in ("tiny", "a", "b", "sweep/1")],
}


def no_check(words):
    pass


def names_its_files(words):
    assert all((ROOT / word).exists() for word in words[1:] if not word.startswith("-"))


def names_what_the_project_has(words):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    for word in (word for word in words[2:] if not word.startswith(("-", "git+")) and word != "dist"):
        if word.endswith(".whl"):
            assert Path(word).name == f"{project['name']}-{project['version']}-py3-none-any.whl"
        elif found := re.fullmatch(r"\.\[(.*)\]", word):
            assert {*found[1].split(",")} <= extras.keys()
        else:
            assert (ROOT / word).exists() or any(own.startswith(word) for extra in extras.values() for own in extra)


def names_a_stage_of_the_dockerfile(words):
    stages = re.findall(r"^FROM .* AS (\w+)$", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    assert words[words.index("--target") + 1] in stages if "--target" in words else stages


def names_a_model_and_a_draft(words):
    options = json.loads(words[words.index("--speculative-config") + 1])
    config = json.loads(Path(options["model"], "config.json").read_text())
    assert (options["method"], config["architectures"]) == ("eagle3", ["LlamaForCausalLMEagle3"])


def has_arguments_that_the_script_takes(words):
    class Parsed(Exception):
        pass

    def parse_and_stop(parser, parse=argparse.ArgumentParser.parse_args):
        raise Parsed(parse(parser, words[2:]))

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Parsed):
        patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        runpy.run_path(str(ROOT / words[1]), run_name="__main__")


NOT_RUN = {  # by how a command begins: the check that it gets instead
    "archspan VERB": no_check,  # the form of all commands
    # They take a GPU, or minutes.
    "python benchmarks/": has_arguments_that_the_script_takes,
    "vllm serve": names_a_model_and_a_draft,
    # The suite has them.
    "python tests/": names_its_files,
    "pytest": names_its_files,
    # They install. Of `make` and `docker run`, the archspan commands within do run.
    "pip install": names_what_the_project_has,
    "pip wheel": names_what_the_project_has,
    "python3 -m venv": no_check,
    ". /shared/archspan/bin/activate": no_check,
    "docker build": names_a_stage_of_the_dockerfile,
    "enroot import": no_check,
    "apptainer build": no_check,
    # Slurm's own options.
    "srun --disable-status": no_check,
    "sbatch --test-only": no_check,
    "sbatch --signal": no_check,
    "scancel --signal": no_check,
}


def on_rank(verb, config, overrides, *place):
    with as_new_process(*place):
        try:
            return getattr(archspan, verb)(config, overrides)
        except archspan.ArchspanError as error:  # raised here, it would end the pool
            return error


class Reader:
    """Follows one page, in a folder of its own."""

    def __init__(self, folder, hub, pool):
        self.folder, self.hub, self.pool = folder, hub, pool
        self.verbs = {verb: getattr(archspan, verb) for verb in VERBS}
        self.import_path, self.launched, self.submitted = [], None, []

    def follow(self, example):
        self.import_path, self.launched = [], None
        words = shlex.split(example.text.replace("OUT/", "runs/tiny/"), True) if example.language == "sh" else []
        if words[:1] == ["PYTHONPATH=."]:
            self.import_path, words = [self.folder], words[1:]
        elif words[:1] == ["python"]:
            self.import_path = [(ROOT if "/" in words[1] else self.folder) / Path(words[1]).parent]
        with as_new_process(self.folder, self.hub, self.import_path) as patch:
            for verb in VERBS:
                patch.setattr(archspan, verb, partial(self.job, verb))
            patch.setattr(archspan, "submit", self.submit)
            getattr(self, example.language)(words or example.text)

    def sh(self, words):
        if checks := [check for start, check in NOT_RUN.items() if " ".join(words).startswith(start)]:
            return checks[0](words)
        match words:
            case [*command, ">", file]:
                with Path(file).open("w") as output, redirect_stdout(output):
                    self.sh(command)
            case ["archspan", *_]:
                with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:
                    patch.setattr(sys, "argv", words)
                    main()
                has_gate = any(re.match(r"\w+\.(min_|max_kl|max_perplexity)", word) for word in words)
                assert ended.value.code in ((0, 3) if has_gate else (0,))  # a random model may miss one
            case ["torchrun", *rest]:
                options = get_args_parser().parse_args(rest)
                self.launched = int(options.nproc_per_node)
                self.sh([options.training_script, *options.training_script_args])
            case ["srun", *rest]:
                counts = dict(re.findall(r"--(nodes|ntasks-per-node)[ =](\d+)", " ".join(rest)))
                self.launched = int(counts.get("nodes", 1)) * int(counts.get("ntasks-per-node", 8))
                self.sh(rest[rest.index("archspan") :])
            case ["docker", "run", *rest]:
                self.sh(rest[rest.index("archspan") + 1 :])  # after the image
            case ["make", target]:
                lines = subprocess.check_output(["make", "--dry-run", target], cwd=ROOT, text=True).splitlines()
                for line in (line for line in lines if line.startswith(".venv/bin/archspan ")):
                    self.sh(shlex.split(line.removeprefix(".venv/bin/")))
            case ["python", script]:
                runpy.run_path(script, run_name="__main__")
            case _:
                pytest.fail("This command neither runs nor is named in NOT_RUN.")

    def python(self, text):
        if named := re.match(r"# (\w+\.py)\n", text):  # a command of the page runs it
            Path(named[1]).write_text(text)
            return
        names = {"archspan": archspan, "config": "tiny", "overrides": {"out": "runs/given"}}
        if reads_a_tensor := "manifest.json" in text:
            names = {"folder": Path("runs/tiny/checkpoints/step-1"), "name": "model.layers.0.mlp.up_proj.weight"}
            names |= {"json": json, "safetensors": safetensors, "torch": torch}
        exec(text, names)
        assert not reads_a_tensor or names["tensor"].equal(stored("runs/tiny")[names["name"]])

    def toml(self, text):
        table = tomllib.loads(text)
        file, small = Path("example.toml"), 'base = "tiny"\nout = "runs/example"\n'
        if table.keys() <= ClusterSettings.model_fields.keys():
            text = f"[cluster]\n{text}"
        file.write_text(text if "base" in table else small + text)
        shutil.rmtree("runs/example", ignore_errors=True)
        if table.keys() & {"steps", "sweep", "scheduler"}:
            self.submit(file, {}, dry_run=True)
        else:
            (archspan.plan if "cluster" in table else archspan.train)(file, {})

    def json(self, text):
        Path("rows.jsonl").write_text(text)
        model = {"model.path": "HuggingFaceTB/SmolVLM-256M-Instruct"} if "image" in text else {}
        archspan.train("sft", model | {"data.path": "rows.jsonl", "out": "runs/rows"})

    def name(self, text):
        self.sh([*text.split(), "--help"]) if " " in text else pkgutil.resolve_name(text)

    def job(self, verb, config=None, overrides=None):
        load_plugins(load_settings(config, overrides).plugins)
        overrides = cut_down(verb, config, overrides or {}, self.launched)
        if overrides["ranks"] == 1:
            result = self.verbs[verb](config, overrides)
        else:
            place = self.folder, self.hub, self.import_path
            result, *_ = self.pool.run(overrides["ranks"], on_rank, verb, config, overrides, *place)
        if isinstance(result, Exception):
            raise result
        assert verb != "train" or result["step"] == overrides["train.stop_at"]
        return result

    def submit(self, config, overrides, dry_run=False, wait=False, **cloudai):
        with (log := Path("submit.log")).open("w") as output, redirect_stdout(output):
            result = SUBMIT(config, overrides, dry_run=True, **cloudai)
        assert "Not checked" not in log.read_text()
        assert not all(job["refusal"] for job in result["jobs"])  # a sweep may have points that break a rule
        if not (dry_run or cloudai.get("system") or "steps" in read_table(config)):
            here = {key: value for key, value in overrides.items() if not key.startswith(("cluster", "layout"))}
            here = cut_down("train", config, here | {"layout": None})
            self.submitted.append(SUBMIT(config, here)["out"])


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    return write_hub(tmp_path_factory.mktemp("hub"))


@pytest.fixture(scope="module")
def files(hub, tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("files"), hub)


@pytest.fixture
def reader(files, hub, pool, tmp_path):
    yield (reader := Reader(shutil.copytree(files, tmp_path / "reader"), hub, pool))
    for folder in reader.submitted:
        archspan.cancel(folder)


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))])
def test_a_pages_examples_work(page, reader):
    for example in [*(Example("sh", command, 0) for command in BEFORE.get(page, ())), *examples(page)]:
        try:
            reader.follow(example)
        except BaseException as error:
            error.add_note(f"{page}, line {example.line}: {example.text}")
            raise


@pytest.mark.parametrize(
    "example",
    [
        Example("sh", "archspan train tiny train.stpes=3", 0),
        Example("sh", "srun --nodes 1 --ntasks-per-node 7 archspan train qwen3-8b layout.tp=2", 0),
        Example("sh", "archspan submit qad cluster=site.toml data.path=missing.jsonl", 0),
        Example("sh", "archspan train tiny 'plugins=[\"absent\"]'", 0),
        Example("sh", "python benchmarks/blend_start.py --no-such-option", 0),
        Example("sh", "curl --help", 0),
        Example("python", 'archspan.report("runs/none")', 0),
        Example("toml", "train.stpes = 3", 0),
    ],
    ids=lambda example: example.text,
)
def test_an_example_that_does_not_work_fails(example, reader):
    with pytest.raises((AssertionError, SystemExit, archspan.InputError, pytest.fail.Exception)):
        reader.follow(example)


def test_each_verbs_help_has_an_example_whose_settings_load(reader):
    for command in (own for own in app.registered_commands if isinstance(own.epilog, str)):
        _, verb, *words = shlex.split(re.search(r"For example: (.*)", command.epilog)[1].replace(" --dry-run", ""))
        assert verb == (command.name or command.callback.__name__)
        with chdir(reader.folder):
            load_settings(None if "=" in words[0] else words.pop(0), parse_overrides(words))


def test_all_that_is_not_run_is_in_the_docs():
    commands = [own.text for page in PAGES for own in examples(page) if own.language == "sh"]
    assert [start for start in NOT_RUN if not any(own.startswith(start) for own in commands)] == []


@pytest.mark.parametrize("page", PAGES)
def test_the_settings_and_files_that_a_page_names_exist(page):
    keys = [key for key, _ in setting_fields()]
    tables, text = "|".join({key.partition(".")[0] for key in keys if "." in key}), prose(page)
    if page == "migrating.md":  # whose first column is the others'
        text = re.sub(r"^\| [^|]*", "", text, flags=re.MULTILINE)
    for word in (word for span in spans(text) for word in span.split()):
        if (found := re.match(rf"({tables})(\.\w+)+", word)) and not found[0].endswith((".json", ".jsonl")):
            assert any(f"{key}.".startswith(f"{found[0]}.") or found[0].startswith(f"{key}.") for key in keys), word
        if re.fullmatch(r"[\w/]+/\w+\.py|benchmarks/\w+\.json", word) and word != "tools/preprocess_data.py":
            assert (ROOT / word).exists() or (ROOT / "src/archspan" / word).exists(), word


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = PAGES[page].parent / (file or page)
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", prose(target.name), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", own).lower().replace(" ", "-") for own in headings], file


def test_the_readme_links_every_page():
    assert [page for page in PAGES if f"](docs/{page})" not in prose("README.md")] == ["README.md"]


def test_each_speed_on_a_gpu_names_the_commit_that_it_was_measured_at():
    sections = {(page, own) for page in PAGES for own in prose(page).split("\n## ") if own.startswith("Speed")}
    measured = [(page, own) for page, own in sections if page != "README.md" and "H200" in own]
    assert [page for page, own in measured if not re.search(r"commits?\s+`[0-9a-f]{7}`", own)] == []
    (headlines,) = (own for page, own in sections if page == "README.md")
    for figure in re.findall(r"\| (\d[\d,.]*\d)", headlines):
        assert any(figure in own for _, own in measured), figure
