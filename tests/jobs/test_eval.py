import json
import math
import shutil
import subprocess
import tarfile

import numpy as np
import pyarrow.parquet
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import archspan
from archspan.config.data import DataSettings
from archspan.config.eval import EvalSettings
from archspan.data.mmlu import read_subjects
from archspan.data.questions import samples_of, trees_of
from archspan.data.tokenizer import load_tokenizer
from tests.jobs.running import refusal
from tests.quantized import CONFIGS, on_text, perplexity, quantize
from tests.reference import save_reference
from tests.small import GPU, run_command

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def subjects_in(path, **options):
    return read_subjects(DataSettings(path=str(path)), EvalSettings(**{"shots": 2} | options))


def log_likelihoods(out):
    return np.array([json.loads(line)["log_likelihoods"] for line in (out / "eval.jsonl").read_text().splitlines()])


def asking(model, mmlu, out, **more):
    """Passes are short, so that a subject takes several."""
    return on_text(model, mmlu, out=out, eval__shots=2, train__micro_batch=1, **more)


@torch.no_grad()
def one_by_one(path, mmlu):
    """From transformers, for tokens that are bytes."""
    model, rows = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32), []
    for prompt in (prompt for subject in subjects_in(mmlu) for prompt in subject.prompts()):
        tokens = torch.tensor([list(f"{prompt} ".encode())[-model.config.max_position_embeddings :]])
        space, letter = model(tokens).logits[0, -2:].log_softmax(1)
        rows.append(space[ord(" ")] + letter[list(b"ABCD")])
    return torch.stack(rows).numpy()


@pytest.mark.parametrize("kind", ["experts", "hybrid", "window", "short"])
def test_questions_that_share_examples_score_as_they_do_alone_in_transformers(kind, models, mmlu, tmp_path):
    changes = {"window": {"model_type": "mistral", "sliding_window": 150}, "short": {"max_position_embeddings": 330}}
    path = tmp_path / "model" if kind in changes else models / kind
    if kind in changes:
        save_reference(path, CONFIGS["llama"] | changes[kind])
    result = archspan.eval(None, asking(path, mmlu, tmp_path))
    if not (GPU and kind == "hybrid"):  # transformers 5.17 clamps Mamba's steps otherwise
        assert log_likelihoods(tmp_path) == pytest.approx(one_by_one(path, mmlu), abs=2e-4)
    answers = [question.answer for subject in subjects_in(mmlu) for question in subject.questions]
    right = log_likelihoods(tmp_path).argmax(1) == answers
    assert (result["count"], result["score"]) == (13, right.mean())
    assert result["stderr"] == pytest.approx(right.std(ddof=1) / math.sqrt(13))
    assert result["subjects"]["anatomy"]["score"] == right[:7].mean()
    assert json.loads((tmp_path / "eval.json").read_text()) == result


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("experts", {"ep": 4}),
        ("experts", {"ep": 2, "pp": 2, "vp": 2, "shard": "full"}),
        ("hybrid", {"ep": 4, "tp": 2, "cp": 2}),
        ("hybrid", {"ep": 2, "teacher": {"ranks": 2, "pp": 2}}),
        ("hybrid", {"tp": 4, "teacher": {"tp": 1}}),
    ],
)
def test_any_layout_counts_each_question_once_as_one_process_does(kind, layout, models, mmlu, pool, tmp_path):
    run = asking(models / kind, mmlu, tmp_path / "alone", eval__reference=models / "dense")
    alone = archspan.eval(None, run)
    for many in pool.run(4, archspan.eval, None, run | {"layout": layout, "out": tmp_path / "many"}):
        assert all(many[key] == alone[key] for key in ("score", "count", "subjects", "reference"))
        assert many["kl"] == pytest.approx(alone["kl"], rel=1e-4)
    assert log_likelihoods(tmp_path / "many") == pytest.approx(log_likelihoods(tmp_path / "alone"), abs=1e-4)


def test_in_bf16_shared_examples_change_no_more_than_rounding(models, mmlu, tmp_path):
    save_reference(tmp_path / "window", CONFIGS["llama"] | {"model_type": "mistral", "sliding_window": 150})
    for path in (models / "llama", tmp_path / "window"):
        archspan.eval(None, asking(path, mmlu, tmp_path, train__precision="bf16"))
        assert log_likelihoods(tmp_path) == pytest.approx(one_by_one(path, mmlu), abs=0.15)


def test_a_subjects_examples_are_computed_once(mmlu):
    (subject,) = subjects_in(mmlu, subjects=["anatomy"])
    samples = samples_of(trees_of([subject], load_tokenizer("bytes"), 4096), 1, 1, stems_stay=True)
    prompts = [f"{prompt} ".encode() for prompt in subject.prompts()]
    shared = prompts[0].rindex(b"\n\n") + 2
    assert len(samples) > 1
    assert sum(len(sample.tokens) for sample in samples) == shared + sum(len(own) - shared for own in prompts)


@pytest.mark.parametrize("scheme", ["fp8", "nvfp4-weights"])
def test_a_quantized_model_scores_the_same_on_any_layout(scheme, models, documents, pool, tmp_path):
    out = quantize(models / "experts", documents, tmp_path, scheme, quantize__method="rtn")
    run = on_text(out, documents, eval={"task": "perplexity", "limit": 23}, layout={"tp": 2, "ep": 4, "shard": "full"})
    many, alone = pool.run(4, archspan.eval, None, run)[0], perplexity(out, documents, eval__limit=23)
    assert many["score"] == pytest.approx(alone["score"], rel=2e-3 if scheme == "fp8" else 1e-5)


def test_perplexity_and_divergence_are_transformers_over_every_token(models, tmp_path):
    (tmp_path / "text.txt").write_text(text := "the quick brown fox jumps over a lazy dog " * 3)
    tokens = torch.tensor([*text.encode(), 256])
    ours, theirs = (
        torch.cat([model(own[None]).logits[0] for own in tokens[:-1].split(40)]).detach().log_softmax(1)
        for model in (
            AutoModelForCausalLM.from_pretrained(models / own, dtype=torch.float32) for own in ("stacked", "llama")
        )
    )
    result = perplexity(models / "stacked", tmp_path / "text.txt", eval__reference=models / "llama")
    expected = [torch.nn.functional.nll_loss(own, tokens[1:]).exp().item() for own in (ours, theirs)]
    assert [result["score"], result["reference"]["score"]] == pytest.approx(expected, rel=1e-5)
    assert result["recovery"] == pytest.approx(expected[1] / expected[0], rel=1e-5)
    assert result["kl"] == pytest.approx((theirs.exp() * (theirs - ours)).sum(1).mean().item(), rel=1e-5)
    assert result["count"] == len(text)


def test_a_missed_gate_exits_3_with_one_message_and_the_result_written(models, mmlu, tmp_path):
    run = {key: str(value) for key, value in asking(models / "dense", mmlu, tmp_path, eval__min_score=0.99).items()}
    finished = run_command("eval", run | {"ranks": 2})
    assert finished.returncode == 3
    assert finished.stderr.count("eval.min_score = 0.99 is missed") == 1
    assert "Traceback" not in finished.stderr
    assert "college_physics" in finished.stdout
    assert finished.stdout.count(f"Evaluating {models / 'dense'} on 13 question(s) of MMLU, in ") == 1
    assert json.loads((tmp_path / "eval.json").read_text())["gates"]["min_score"]["passed"] is False


def test_each_gate_compares_in_its_own_direction(models, documents):
    met = {"max_perplexity": 1e6, "min_recovery": 1.0, "max_kl": 1e-6, "reference": models / "dense"}
    assert all(gate["passed"] for gate in perplexity(models / "dense", documents, eval=met)["gates"].values())
    with pytest.raises(archspan.GateMissed) as caught:
        perplexity(models / "llama", documents, eval=met | {"max_perplexity": 2, "min_recovery": 2})
    assert [gate["passed"] for gate in caught.value.result["gates"].values()] == [False] * 3


def test_what_the_questions_cannot_show_is_unknown_and_misses_its_gate(models, mmlu, tmp_path):
    run = asking(models / "dense", mmlu, tmp_path, eval__subjects=["world_religions"], eval__reference=models / "dense")
    archspan.eval(None, run)
    wrong = "ABCD"[log_likelihoods(tmp_path).argmin()]
    (shutil.copytree(mmlu, tmp_path / "own") / "test/world_religions_test.csv").write_text(
        (mmlu / "test/world_religions_test.csv").read_text()[:-2] + wrong
    )
    with pytest.raises(archspan.GateMissed, match="unknown") as caught:
        archspan.eval(None, run | {"data.path": tmp_path / "own", "eval.min_recovery": 0.5})
    assert [caught.value.result[key] for key in ("score", "stderr", "recovery")] == [0, None, None]


def test_an_archive_parquet_and_files_saved_on_windows_read_like_the_originals(mmlu, tmp_path):
    expected = subjects_in(mmlu)
    with tarfile.open(tmp_path / "data.tar", "w") as archive:
        archive.add(mmlu, "data")
    for path in shutil.copytree(mmlu, tmp_path / "windows").rglob("*.csv"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    for split, field in (("dev", "examples"), ("test", "questions")):
        rows = [
            {"question": text, "subject": subject.name, "choices": choices, "answer": answer}
            for subject in expected
            for text, choices, answer in getattr(subject, field)
        ]
        for name in ("all", *(subject.name for subject in expected)):
            (tmp_path / "hub" / name).mkdir(parents=True, exist_ok=True)
            table = pyarrow.Table.from_pylist([row for row in rows if name in ("all", row["subject"])])
            pyarrow.parquet.write_table(table, tmp_path / "hub" / name / f"{split}-00000-of-00001.parquet")
    assert all(subjects_in(tmp_path / name) == expected for name in ("data.tar", "windows", "hub"))


def test_bad_questions_and_settings_are_named(models, mmlu, documents, tmp_path):
    assert "has 2 dev questions" in refusal(subjects_in, mmlu, shots=3)
    assert "no subject 'law'" in refusal(subjects_in, mmlu, subjects=["law"])
    assert "eval.task=perplexity" in refusal(subjects_in, documents.parent)
    assert "eval.task=perplexity" in refusal(subjects_in, documents)
    assert "needs a model in eval.reference" in refusal(perplexity, models / "dense", documents, eval__max_kl=1)
    assert "eval.reference" in refusal(perplexity, models / "dense", documents, eval__reference=tmp_path / "none")
    shutil.copytree(mmlu, shutil.copytree(mmlu, tmp_path / "twice") / "data")
    assert "both have anatomy" in refusal(subjects_in, tmp_path / "twice")
    (shutil.copytree(mmlu, tmp_path / "empty") / "test/anatomy_test.csv").write_text("")
    assert "dev questions for anatomy" in refusal(subjects_in, tmp_path / "empty")
    with (shutil.copytree(mmlu, tmp_path / "bad") / "test/anatomy_test.csv").open("a") as file:
        file.write("a question,with,three,choices,A\n")
    assert "anatomy_test.csv, line 15" in refusal(subjects_in, tmp_path / "bad")


@pytest.mark.skipif(GPU, reason="needs the hub")
def test_a_real_model_gives_lm_evals_log_likelihoods(assets, tmp_path):
    from benchmarks.eval_peer import lm_eval_scores

    (tmp_path / "mmlu").mkdir()
    subprocess.run(["tar", "-xf", archive := assets / "data/mmlu/mmlu.tar.gz", "-C", tmp_path / "mmlu"], check=True)
    everything = subjects_in(archive, shots=5)
    assert (len(everything), sum(len(subject.questions) for subject in everything)) == (57, 14042)
    subjects = ["abstract_algebra", "global_facts", "world_religions"]
    archspan.eval(None, on_text(SMOL, archive, out=tmp_path, eval={"subjects": subjects, "limit": 2}))
    expected = lm_eval_scores(SMOL, tmp_path / "mmlu", subjects, slice(2), dtype="float32", device="cpu")[0]
    assert log_likelihoods(tmp_path) == pytest.approx(np.array(expected), abs=1e-3)


@pytest.mark.skipif(GPU, reason="needs the hub")
def test_a_real_model_gives_transformers_perplexity(assets):
    import gzip

    path = assets / "data/wikitext2/test.txt.gz"
    tokens = torch.tensor(
        AutoTokenizer.from_pretrained(SMOL).encode(gzip.decompress(path.read_bytes()).decode()[:9000])
    )
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)(tokens[:512].view(2, 256)).logits
    expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[1:513]).exp().item()
    assert perplexity(SMOL, path, data__seq_len=256, eval__limit=2)["score"] == pytest.approx(expected, rel=1e-4)
