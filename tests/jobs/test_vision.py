"""Vision-language jobs, from joining two models to a folder that transformers loads."""

import json
import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor

import archspan
from archspan.checkpoint.model import open_model
from archspan.config.load import load_settings
from archspan.config.schema import ModelSettings
from archspan.hub import model_folder
from archspan.jobs.inputs import open_inputs
from tests.jobs.running import refusal
from tests.pictures import save_halves, write_captions
from tests.reference import open_engine
from tests.small import LLAMA, QWEN3, TEMPLATE, column, distance, run_settings, stored, whole

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def job(folder, language=QWEN3, kind="clip", **more):
    options = save_halves(folder, language, kind) | {"data__seq_len": 96, "train__steps": 2} | more
    return run_settings(folder / "run", write_captions(folder), {}, **options)


def weights_of(path):
    return whole(open_model(ModelSettings(path=str(path)), 0).weights())


@pytest.mark.parametrize(
    ("language", "kind"), [(QWEN3, "clip"), (LLAMA | {"vocab_size": 257}, "siglip")], ids=["clip", "grown"]
)
def test_a_joined_models_export_answers_in_transformers_as_it_does_here(language, kind, tmp_path):
    archspan.train(None, job(tmp_path, language, kind, model__freeze=["vision", "language"]))
    out = archspan.export(None, {"model.path": tmp_path / "run", "out": tmp_path / "model"})
    model, loading = AutoModelForImageTextToText.from_pretrained(out, output_loading_info=True)
    assert type(model).__name__ == "LlavaForConditionalGeneration"
    assert not any(loading.values())

    processor, picture = AutoProcessor.from_pretrained(out, backend="pil"), str(tmp_path / "3.png")
    turn = [{"role": "user", "content": [{"type": "image", "path": picture}, {"type": "text", "text": "what"}]}]
    given = processor.apply_chat_template(
        turn, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )
    new = model.generate(**given, max_new_tokens=12, do_sample=False)[0, given["input_ids"].shape[1] :]
    asked = {"generate.prompt": "what", "generate.chat": True, "generate.images": [picture], "generate.max_tokens": 12}
    for path in (out, tmp_path / "run"):
        assert archspan.generate(None, asked | {"model.path": path, "train.precision": "fp32"}) == [
            processor.decode(new)
        ]

    exported, encoder = load_file(out / "model.safetensors"), load_file(tmp_path / "encoder/model.safetensors")
    for name, tensor in load_file(tmp_path / "language/model.safetensors").items():
        assert exported[f"language_model.{name}"][: len(tensor)].equal(tensor)
    for name in (name for name in exported if name.startswith("vision_tower.")):
        assert exported[name].equal(encoder[name.removeprefix("vision_tower.")])


def test_full_training_starts_from_the_projectors_run_with_a_rate_for_each_module(tmp_path):
    run = job(tmp_path, model__freeze=["vision", "language"])
    archspan.train(None, run)
    assert all(name.startswith("multi_modal_projector.") for name in stored(tmp_path / "run"))

    then = {
        "model.path": run["out"],
        "model.vision": None,
        "model.freeze": None,
        "out": tmp_path / "full",
        "train.steps": 1,
    }
    rates = {
        "optimizer.module_lr": {"vision": 1e-4, "projector": 1e-2},
        "optimizer.warmup_steps": 1,
        "optimizer.weight_decay": 0,
    }
    archspan.train(None, run | then | rates)
    before = weights_of(tmp_path / "run")
    for half in ("language", "encoder", "run"):
        shutil.rmtree(tmp_path / half)
    after = weights_of(tmp_path / "full")
    for start, rate in (("vision_tower.", 1e-4), ("multi_modal_projector.", 1e-2), ("language_model.", 1e-3)):
        largest = max((after[name] - before[name]).abs().max().item() for name in before if name.startswith(start))
        assert largest == pytest.approx(rate, rel=0.01)  # AdamW's first step


def test_a_frozen_module_has_no_gradient_no_state_and_no_backward_pass_of_its_own(tmp_path):
    settings = {key: value for key, value in job(tmp_path).items() if key.startswith("model.")}
    engine = open_engine(settings | {"model.freeze": ["vision", "language"]})
    assert {weight.module for buffer in engine.optimizer.state for weight in buffer.weights} == {"projector"}
    assert all(hasattr(buffer, "gradient") == (buffer in engine.optimizer.state) for buffer in engine.stages.buffers)
    engine = open_engine(settings | {"model.freeze": ["vision", "projector"]})
    assert [node.learns for node in engine.stages.graph.nodes] == [False, True]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ranks": 2, "layout.vision.ranks": 2}, "leaves the language model none of ranks = 2"),
        ({"ranks": 4, "layout.vision.ranks": 1, "layout.tp": 2}, "does not divide ranks - layout.vision.ranks = 3"),
        ({"ranks": 4, "layout.vision": {"ranks": 3, "tp": 2}}, "does not divide the encoder's 3 ranks"),
        ({"ranks": 3, "layout.vision.tp": 3}, "does not divide each of the encoder's 4 heads"),
        ({"model.freeze": ["vision", "language", "projector"]}, "nothing to learn"),
        ({"model.vision": None, "model.freeze": ["vision"]}, "has no image encoder"),
        ({"model.vision": None, "ranks": 2, "layout.vision.ranks": 1}, "has no image encoder"),
    ],
)
def test_a_job_that_cannot_work_is_refused_before_it_starts(change, message, tmp_path):
    assert message in refusal(archspan.train, None, job(tmp_path) | change)
    assert not (tmp_path / "run").exists()


def test_a_run_does_not_resume_with_other_modules_frozen_or_another_encoder(tmp_path):
    run = job(tmp_path, model__freeze=["vision"], train__stop_at=1)
    archspan.train(None, run)
    assert "model.freeze is [], but was ['vision']" in refusal(archspan.train, None, run | {"model.freeze": None})
    (tmp_path / "other").mkdir()
    other = save_halves(tmp_path / "other", QWEN3, "siglip")["model__vision"]
    assert "model.vision is" in refusal(archspan.train, None, run | {"model.vision": other})


def test_the_real_smolvlm_has_the_loss_of_transformers_and_learns(assets, tmp_path):
    folder = tmp_path / "smolvlm"
    shutil.copytree(model_folder(SMOLVLM, key="model.path"), folder)
    sizes = json.loads((folder / "preprocessor_config.json").read_text()) | {"size": {"longest_edge": 512}}
    (folder / "preprocessor_config.json").write_text(json.dumps(sizes))  # one tile an image, rather than up to 17
    # An image before the words, one after them, none, and two. test_images.py compares every picture's pixels.
    photos, shapes = assets / "data/images", ("astronaut", "brick", "text_only_2", "two_images_2")
    rows = {row["id"]: row for row in json.loads((photos / "llava.json").read_text())}
    (tmp_path / "rows.json").write_text(json.dumps([rows[name] for name in shapes]))
    data = {"data.path": tmp_path / "rows.json", "data.image_root": photos, "data.seq_len": 288}
    run = {"model.path": folder, "ranks": 1} | data
    stream = open_inputs(load_settings(None, run)).data
    samples = [stream.stream()[number] for number in range(stream.epoch)]
    assert len(shapes) > len(samples) > 1

    model, total = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32), 0
    for sample in samples:
        start = 0
        for length in sample.lengths:
            own = [image.pixels() for image in sample.images if start <= image.spans[0].start < start + length]
            pixels = torch.cat(list(map(torch.from_numpy, own)))[None] if own else None
            tokens, targets = (torch.from_numpy(x[start : start + length]) for x in (sample.tokens, sample.targets))
            with torch.no_grad():
                logits = model(input_ids=tokens[None], pixel_values=pixels).logits[0].double()  # fp32 drops terms
            total, start = total + torch.nn.functional.cross_entropy(logits, targets, reduction="sum"), start + length
    expected = total / sum((sample.targets >= 0).sum() for sample in samples)

    whole_set = {
        "train.global_batch": len(samples),
        "train.steps": 2,
        "train.precision": "fp32",
        "checkpoint.save": False,
    }
    learning = {"model.freeze": ["vision"], "optimizer.lr": 1e-4, "optimizer.warmup_steps": 1, "out": tmp_path / "run"}
    archspan.train(None, run | whole_set | learning)
    first, second = column(tmp_path / "run", "loss")
    print(f"{first:.6f} against {expected:.6f}, and then {second:.6f}")
    assert distance(first, expected) < 1e-5
    assert second < first - 0.1
    shutil.rmtree(tmp_path)


def test_overrides_and_another_template_reach_the_exported_processor(tmp_path):
    (tmp_path / "own.jinja").write_text(TEMPLATE.replace(":", ">"))
    archspan.train(None, job(tmp_path, data__chat_template=str(tmp_path / "own.jinja")))
    whole_tiles = {"model.config.vision_feature_select_strategy": "full"}
    out = archspan.export(None, {"model.path": tmp_path / "run", "out": tmp_path / "model"} | whole_tiles)
    turn = {
        "role": "user",
        "content": [{"type": "image", "path": str(tmp_path / "3.png")}, {"type": "text", "text": "a"}],
    }
    processor = AutoProcessor.from_pretrained(out, backend="pil")
    tokens = processor.apply_chat_template([turn], tokenize=True, return_dict=True)["input_ids"][0]
    assert processor.decode(tokens).startswith("u>" + 17 * "<image>" + "\na")


def test_a_run_resumes_and_forks_with_its_encoder_moved_but_not_with_another_or_other_rates(tmp_path):
    run = job(tmp_path, model__freeze=["vision"], train__steps=3, train__stop_at=1) | {
        "model.config": {"rms_norm_eps": 1e-5}
    }
    archspan.train(None, run)
    assert "optimizer.module_lr is" in refusal(archspan.train, None, run | {"optimizer.module_lr.projector": 0.1})
    (tmp_path / "encoder").rename(tmp_path / "moved")
    assert "model.vision: the run needs its base model" in refusal(archspan.train, None, run)
    run |= {"model.vision": str(tmp_path / "moved"), "train.stop_at": 2}
    assert archspan.train(None, run)["step"] == 2

    fork = run | {"out": tmp_path / "fork", "train.fork": run["out"], "train.stop_at": None}
    (tmp_path / "other").mkdir()
    other = save_halves(tmp_path / "other", QWEN3, "siglip")["model__vision"]
    assert "model.vision is" in refusal(archspan.train, None, fork | {"model.vision": other})
    assert archspan.train(None, fork)["step"] == 3


def test_what_would_silently_lose_the_images_is_refused(tmp_path):
    run = job(tmp_path, model__freeze=["vision", "language"])
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "a", "completion": "b", "picture": "3.png"}))
    assert "no image in its first samples" in refusal(
        archspan.train, None, run | {"data.path": tmp_path / "rows.jsonl"}
    )
    halves = {key: run[key] for key in ("model.path", "model.vision")}
    for blind in ({"model.path": run["model.path"]}, {"generate.server": "http://127.0.0.1:1"}):
        assert ".png" in refusal(archspan.generate, None, blind | {"data.path": run["data.path"]})
    assert "is empty" in refusal(archspan.generate, None, halves | {"generate.prompt": ""})
    Image.new("I;16", (20, 20), 30000).save(tmp_path / "3.png")
    assert "3.png cannot be read (it has more than 8 bits" in refusal(archspan.train, None, run)
