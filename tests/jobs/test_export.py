import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import archspan
from archspan.jobs import model_folder
from tests.jobs.running import refusal, train
from tests.quantized import perplexity
from tests.reference import save_reference
from tests.small import LLAMA, QWEN3, stored, worst

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}<assistant>{% endif %}"


def export(source, out, **more):
    return archspan.export(None, {"model.path": source, "out": out, "export": more})


def tensors(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    save_reference(folder, LLAMA).bfloat16().save_pretrained(folder)
    (folder / "generation_config.json").write_text('{"do_sample": true, "temperature": 0.6}')
    (folder / "run.json").write_text('{"by": "another program"}')
    return folder


def test_an_untrained_model_comes_out_as_it_went_in(original, documents, tmp_path):
    train(tmp_path / "run", documents, config={}, model__path=original, model__tokenizer=None, train__steps=0)
    for source in (original, tmp_path / "run"):
        out = export(source, tmp_path / f"from-{source.name}")
        assert (out / "model.safetensors").read_bytes() == (original / "model.safetensors").read_bytes()
        assert json.loads((out / "config.json").read_text()) == json.loads((original / "config.json").read_text())
        for name in ("generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
            assert (out / name).read_bytes() == (original / name).read_bytes()


@pytest.mark.parametrize("ranks", [1, 3])
def test_shards_load_in_transformers_as_the_runs_weights(ranks, pool, unbroken, tmp_path):
    settings = {"model.path": unbroken, "out": tmp_path, "export.shard_gib": 2e-4}
    pool.run(ranks, archspan.export, None, settings)
    sizes = [path.stat().st_size for path in tmp_path.glob("model-*.safetensors")]
    assert len(sizes) > 3
    assert max(sizes) < 2e-4 * 2**30 + 4096
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert worst(dict(model.named_parameters()), stored(unbroken)) == 0
    assert model.lm_head.weight.shape == (QWEN3["vocab_size"], QWEN3["hidden_size"])
    assert AutoTokenizer.from_pretrained(tmp_path).encode("hé") == list("hé".encode())


def test_several_ranks_share_even_a_model_that_would_fit_one_file(pool, unbroken, tmp_path):
    pool.run(3, archspan.export, None, {"model.path": unbroken, "out": tmp_path})
    sizes = [path.stat().st_size for path in tmp_path.glob("*.safetensors")]
    assert max(sizes) < 0.4 * sum(sizes)
    assert worst(dict(AutoModelForCausalLM.from_pretrained(tmp_path).named_parameters()), stored(unbroken)) == 0


def test_a_run_gives_its_newest_checkpoint_and_a_checkpoint_itself(documents, tmp_path):
    train(tmp_path, documents, checkpoint__every=2)
    for source, step in ((tmp_path, 4), (tmp_path / "checkpoints/step-2", 2)):
        out = export(source, tmp_path / "model", dtype="bf16")
        expected = stored(tmp_path / f"checkpoints/step-{step}")
        assert worst(tensors(out), {name: tensor.bfloat16() for name, tensor in expected.items()}) == 0
        assert AutoModelForCausalLM.from_pretrained(out).dtype == torch.bfloat16


def test_a_merged_lora_run_equals_pefts_merge_of_its_adapter(original, documents, tmp_path):
    from peft import PeftModel

    base = export(original, tmp_path / "base", dtype="fp32")
    train(tmp_path / "run", documents, config={}, model__path=base, lora__rank=4, lora__alpha=12, optimizer__lr=1e-2)
    adapter = export(tmp_path / "run", tmp_path / "adapter", adapter=True)
    expected = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter).merge_and_unload()
    merged = tensors(export(tmp_path / "run", tmp_path / "merged"))
    assert worst(merged, expected.state_dict()) < 1e-6 < 1e-2 < worst(merged, tensors(base))
    assert "holds the model" in refusal(export, tmp_path / "run", base)
    assert "not a LoRA run" in refusal(export, base, tmp_path / "none", adapter=True)


@pytest.mark.parametrize("tokenizer", ["bytes", "in tokenizer_config.json"])
def test_the_template_that_a_run_was_trained_with_is_the_one_exported(tokenizer, original, tmp_path):
    if tokenizer != "bytes":
        tokenizer = shutil.copytree(original, tmp_path / "tokenizer")
        config = json.loads((tokenizer / "tokenizer_config.json").read_text()) | {"chat_template": "the old one"}
        (tokenizer / "tokenizer_config.json").write_text(json.dumps(config))
        (tokenizer / "chat_template.jinja").unlink()
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": turns}))
    (tmp_path / "own.jinja").write_text(TEMPLATE)
    options = {"model__tokenizer": tokenizer, "data__chat_template": tmp_path / "own.jinja"}
    train(tmp_path / "run", tmp_path / "chat.jsonl", train__stop_at=1, **options)
    train(tmp_path / "run", tmp_path / "chat.jsonl", **options)
    (tmp_path / "own.jinja").unlink()
    out = export(tmp_path / "run", tmp_path / "model")
    for folder in (out, tmp_path / "run/checkpoints/step-4"):
        rendered = AutoTokenizer.from_pretrained(folder).apply_chat_template(turns, tokenize=False)
        assert rendered == "<user>a<|endoftext|><assistant>b<|endoftext|>"
        assert not any(b"the old one" in content for content in contents(folder).values())


def test_exporting_again_replaces_only_the_earlier_exports_files(original, unbroken, tmp_path):
    export(original, tmp_path, shard_gib=1e-4)
    (tmp_path / "README.md").write_text("mine")
    export(unbroken, tmp_path)
    assert worst(tensors(tmp_path), stored(unbroken)) == 0
    assert not (tmp_path / "model.safetensors.index.json").exists()
    assert not (tmp_path / "generation_config.json").exists()
    assert (tmp_path / "README.md").read_text() == "mine"
    (tmp_path / "generation_config.json").write_text("mine")
    assert "generation_config.json" in refusal(export, original, tmp_path)
    assert (tmp_path / "generation_config.json").read_text() == "mine"


@pytest.mark.parametrize("name", ["notes.txt", "model.safetensors", "export.json", ".partial/notes.txt"])
def test_a_folder_with_a_users_files_is_refused_and_untouched(name, original, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(json.dumps({"files": [name]}))
    before = contents(tmp_path)
    assert "has other files" in refusal(export, original, tmp_path)
    assert "cannot write" in refusal(export, original, tmp_path / name)
    assert contents(tmp_path) == before


def test_a_model_is_not_exported_over_itself(original, unbroken, tmp_path):
    for source in (export(original, tmp_path), unbroken):
        assert "holds the model" in refusal(export, source, source)


def test_an_export_that_fails_its_checks_leaves_the_earlier_one(original, tmp_path, monkeypatch):
    out = export(original, tmp_path / "out")
    before, model = contents(out), save_reference(tmp_path / "huge", LLAMA)
    model.model.norm.weight.data[0] = 1e6
    model.save_pretrained(tmp_path / "huge")
    with pytest.raises(archspan.RunError, match=r"model\.norm\.weight is not finite in torch\.float16"):
        export(tmp_path / "huge", out, dtype="fp16")

    write = model_folder.write_tensors
    monkeypatch.setattr(model_folder, "write_tensors", lambda own, path: write({k: -v for k, v in own.items()}, path))
    with pytest.raises(archspan.RunError, match="reads back"):
        export(original, out)
    assert contents(out) == before


def test_a_second_export_to_a_folder_is_refused_and_the_first_goes_on(original, unbroken, tmp_path, monkeypatch):
    publish = model_folder._publish

    def publish_beside_another_job(*arguments):
        assert "is in use by process" in refusal(export, original, tmp_path)
        publish(*arguments)

    monkeypatch.setattr(model_folder, "_publish", publish_beside_another_job)
    export(unbroken, tmp_path)
    assert worst(tensors(tmp_path), stored(unbroken)) == 0
    assert not list(tmp_path.glob(".*"))


def test_scores_stay_with_their_own_weights_only(original, unbroken, documents, tmp_path):
    perplexity(export(unbroken, tmp_path), documents, out=tmp_path)
    scores = (tmp_path / "eval.json").read_bytes()
    export(unbroken, tmp_path)
    assert (tmp_path / "eval.json").read_bytes() == scores
    export(original, tmp_path)
    assert not (tmp_path / "eval.json").exists()
    assert (tmp_path / "eval.json.earlier-1").read_bytes() == scores


def test_an_adapter_is_refused_where_peft_would_give_it_another_base(original, documents, tmp_path):
    train(tmp_path / "run", documents, config={"rms_norm_eps": 0.1}, model__path=original, lora__rank=2)
    assert "model.config.rms_norm_eps" in refusal(export, tmp_path / "run", tmp_path / "adapter", adapter=True)
    train(tmp_path / "same", documents, config={"vocab_size": LLAMA["vocab_size"]}, model__path=original, lora__rank=2)
    assert (export(tmp_path / "same", tmp_path / "adapter", adapter=True) / "adapter_config.json").exists()
