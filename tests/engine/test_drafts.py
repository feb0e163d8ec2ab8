"""EAGLE3 drafts: training them, exporting them, and decoding with them."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.models.llama import modeling_llama as llama

import archspan
from archspan.config.load import load_settings
from archspan.engine.engine import Engine
from archspan.engine.placing import towers_of
from archspan.jobs.drafts import with_drafts_words
from archspan.jobs.inputs import open_inputs
from archspan.jobs.rendezvous import choose_device
from archspan.parallel.world import World
from tests.generating import opened
from tests.jobs.running import refusal
from tests.quantized import config_of, files_of
from tests.reference import loss_and_gradients, random_samples
from tests.small import column, run_settings, stored, worst

PROMPTS = ["a", "the quick brown", "fox", "jumps over a lazy dog and then", "green trees"]


def drafting(out, data, target, **more):
    options = {"train__objective": "eagle3", "teacher__path": target, "draft": {"unroll": 3, "vocab_size": 40}}
    return run_settings(out, data, {}, model__tokenizer=None, **options | more)


@pytest.fixture(scope="module")
def trained(models, documents, tmp_path_factory):
    """For each kind of target that knows a little, a draft trained on that."""
    folder, found = tmp_path_factory.mktemp("drafts"), {}

    def of(kind):
        if kind not in found:
            target, draft = found[kind] = folder / kind, folder / f"{kind}-draft"
            learning = {"train__steps": 30, "optimizer__lr": 0.01, "train__micro_batch": 7}
            archspan.train(None, run_settings(target, documents, {}, model__path=models / kind, **learning))
            archspan.train(None, drafting(draft, documents, target, **learning | {"train__steps": 60}))
        return found[kind]

    return of


def step_by_step(weights, config, target, tokens, row, steps):
    """The logits of drafting from one row on, with transformers' Llama layers. Each step runs on the whole prefix."""
    with torch.no_grad():
        states = target(tokens[None], output_hidden_states=True).hidden_states
    config, width = LlamaConfig(**config | {"architectures": None}, attn_implementation="eager"), config["hidden_size"]
    attention = llama.LlamaAttention(config, 0)
    for name in "qkv":
        setattr(
            attention,
            f"{name}_proj",
            torch.nn.Linear(2 * width, getattr(attention, f"{name}_proj").out_features, False),
        )

    def run(module, name, *inputs, **options):
        own = {key: weights[f"{name}.{key}"] for key, _ in module.named_parameters()}
        return torch.func.functional_call(module, own, inputs, options)

    def norm(name, x):
        return run(llama.LlamaRMSNorm(width, config.rms_norm_eps), name, x)

    hidden = torch.cat([states[own][:, : row + 1] for own in config.eagle_aux_hidden_state_layer_ids], 2)
    hidden, logits = hidden @ weights["fc.weight"].t(), []
    for length in range(row + 1, row + 1 + steps):
        embedded = target.get_input_embeddings()(tokens[None, 1 : length + 1]).detach()
        both = torch.cat([norm("midlayer.input_layernorm", embedded), norm("midlayer.hidden_norm", hidden)], 2)
        turns = llama.LlamaRotaryEmbedding(config)(both, torch.arange(length)[None])
        mask = torch.full((length, length), -torch.inf).triu(1)
        out = hidden + run(attention, "midlayer.self_attn", both, position_embeddings=turns, attention_mask=mask)[0]
        out = out + run(llama.LlamaMLP(config), "midlayer.mlp", norm("midlayer.post_attention_layernorm", out))
        logits.append(norm("norm", out[0, -1]) @ weights["lm_head.weight"].t())
        hidden = torch.cat([hidden, out[:, -1:]], 1)
    return logits


def test_the_unrolled_pass_has_the_loss_and_gradients_of_drafting_step_by_step(models, documents, tmp_path):
    run = drafting(tmp_path / "run", documents, models / "deep", optimizer__lr=0.01)
    archspan.train(None, run)
    folder = archspan.export(None, {"model.path": tmp_path / "run", "out": tmp_path / "draft", "export.dtype": "fp32"})
    again = run | {"out": tmp_path / "again", "model.path": folder, "draft": {"unroll": 3}}
    inputs, world = open_inputs(settings := load_settings(None, again)), World(choose_device(0))
    engine = Engine(
        towers_of(inputs.model.decoder, settings, inputs.placement, world.device, inputs.teaching), settings, world
    )
    base, teacher = with_drafts_words(inputs, inputs.base(), inputs.teacher.weights())
    engine.load(base, None, teacher)
    samples = random_samples([(6, 3), (5,)])
    samples[1].targets[2] = -100
    loss, gradients = loss_and_gradients(engine, samples)

    target, weights = AutoModelForCausalLM.from_pretrained(models / "deep", dtype=torch.float32), files_of(folder)
    words = torch.arange(40) + weights.pop("d2t")
    assert weights.pop("t2d").nonzero()[:, 0].equal(words)
    weights, total = {name: own.clone().requires_grad_() for name, own in weights.items()}, 0
    for sample in samples:
        documents = (torch.from_numpy(own).split(list(sample.lengths)) for own in (sample.tokens, sample.targets))
        for tokens, targets in zip(*documents, strict=True):
            expected = target(tokens[None]).logits[0, :, words].detach().softmax(1)
            for row in range(len(tokens) - 1):
                drafted = step_by_step(weights, config_of(folder), target, tokens, row, min(3, len(tokens) - 1 - row))
                for step, logits in enumerate(drafted):
                    divergence = torch.nn.functional.kl_div(
                        logits.log_softmax(0), expected[row + 1 + step], reduction="sum"
                    )
                    total += divergence * 0.8**step * (targets[row + 1 + step] >= 0) / 13
    total.backward()
    assert loss == pytest.approx(total.item(), rel=1e-5)
    assert worst(gradients, {name: own.grad for name, own in weights.items()}) < 1e-4


def test_an_export_has_the_config_and_tensors_that_servers_read(trained, assets, tmp_path):
    folder = archspan.export(None, {"model.path": trained("experts")[1], "out": tmp_path})
    config, tensors = config_of(folder), files_of(folder)
    published = json.loads((assets / "data/configs/Qwen3-8B-eagle3.json").read_text())
    assert config["architectures"] == published["architectures"]
    assert config["eagle_aux_hidden_state_layer_ids"] == [1, 2, 3]
    assert config["eagle_config"]["eagle_aux_hidden_state_layer_ids"] == [0, 1, 2]
    assert (config["draft_vocab_size"], config["norm_before_residual"]) == (40, False)
    assert (tensors["d2t"].dtype, tensors["t2d"].dtype, tensors["fc.weight"].shape) == (
        torch.int64,
        torch.bool,
        (64, 192),
    )
    assert tensors["t2d"][list(b"the quick")].all()
    assert not any("embed" in name for name in tensors)


@pytest.mark.parametrize("kind", ["experts", "hybrid"])
def test_online_and_offline_give_the_same_losses_and_states_are_written_once(kind, models, documents, pool, tmp_path):
    more = {"data__validation": 0.1, "data__isolate_documents": True, "train__steps": 6}
    archspan.train(None, drafting(tmp_path / "online", documents, models / kind, **more))
    run = drafting(tmp_path / "offline", documents, models / kind, teacher__states=tmp_path / "states", **more)
    pool.run(4, archspan.train, None, run | {"layout": {"tp": 2, "teacher": {"pp": 2, "ep": 2}}, "train.stop_at": 3})
    written = {path: path.stat().st_mtime_ns for path in (tmp_path / "states").rglob("*.safetensors")}
    pool.run(2, archspan.train, None, run | {"layout.cp": 2})
    assert written == {path: path.stat().st_mtime_ns for path in (tmp_path / "states").rglob("*.safetensors")}
    for key in ("loss", "val_loss", "accuracy_1", "accuracy_3"):
        assert column(tmp_path / "offline", key) == pytest.approx(column(tmp_path / "online", key), rel=1e-5)
    assert worst(stored(tmp_path / "offline"), stored(tmp_path / "online")) < 1e-4
    assert "another target" in refusal(
        archspan.train, None, run | {"out": tmp_path / "b", "teacher.path": models / "deep"}
    )
    for path in written:
        path.write_bytes(path.read_bytes()[:-16] + bytes(16))
    assert "does not match its checksum" in refusal(archspan.train, None, run | {"out": tmp_path / "c"})
    (tmp_path / "states/states.json").write_text("")
    assert "states.json is damaged" in refusal(archspan.train, None, run | {"out": tmp_path / "d"})


def generate(model, prompts, out, **options):
    path = out.with_suffix(".jsonl")
    path.write_text("".join(json.dumps({"text": own, "category": "ab"[i % 2]}) + "\n" for i, own in enumerate(prompts)))
    settings = {"model.path": model, "data.path": path, "out": out, "ranks": 1, "train.precision": "fp32"}
    texts = archspan.generate(None, settings | {"generate": {"max_tokens": 20, "batch": 2} | options})
    return texts, json.loads((out / "generate.json").read_text())


@pytest.mark.parametrize("temperature", [0, 0.7])
@pytest.mark.parametrize("kind", ["deep", "experts", "hybrid"])
def test_a_draft_saves_passes_and_leaves_the_text_as_it_is(kind, temperature, trained, tmp_path):
    target, draft = trained(kind)
    assert column(draft, "accuracy_1")[-1] > 0.5
    plain, before = generate(target, PROMPTS, tmp_path / "plain", temperature=temperature)
    texts, summary = generate(target, PROMPTS, tmp_path / "drafted", temperature=temperature, draft=draft)
    assert (texts, summary["tokens"]) == (plain, before["tokens"])
    assert (1.1 if temperature else 1.5) < summary["acceptance_length"] <= 4
    assert [own["speed_up"] > 0 for own in summary["categories"].values()] == [True, True]


def test_decoding_drafts_what_the_reference_drafts(trained, tmp_path):
    target, run = trained("deep")
    folders = [
        archspan.export(None, {"model.path": own, "out": tmp_path / own.name, "export.dtype": "fp32"})
        for own in (target, run)
    ]
    model, weights = AutoModelForCausalLM.from_pretrained(folders[0]), files_of(folders[1])
    tokens, passes, words = list(b"the quick"), 0, torch.arange(40) + weights["d2t"]
    whole = model.generate(torch.tensor([tokens]), max_new_tokens=24, do_sample=False, eos_token_id=256)[0]
    while len(tokens) < len(whole):
        logits = step_by_step(
            weights, config_of(folders[1]), model, whole, len(tokens) - 2, min(3, len(whole) - len(tokens))
        )
        right = [words[own.argmax()] == whole[len(tokens) + i] for i, own in enumerate(logits)]
        tokens, passes = whole[: len(tokens) + 1 + [*right, False].index(False)].tolist(), passes + 1
    summary = generate(folders[0], ["the quick"], tmp_path / "out", draft=folders[1], max_tokens=24)[1]
    assert summary["acceptance_length"] == (len(whole) - 9) / passes


def test_sampling_with_a_draft_has_the_targets_distribution(trained, tmp_path):
    target, draft = trained("deep")
    folder = archspan.export(None, {"model.path": target, "out": tmp_path / "model", "export.dtype": "fp32"})
    model, count = AutoModelForCausalLM.from_pretrained(folder), 1500
    with torch.no_grad():
        first = model(torch.tensor([list(b"the ")])).logits[0, -1].softmax(0)
        second = model(torch.tensor([[*b"the ", token] for token in range(128)])).logits[:, -1].softmax(1)
    texts = generate(folder, ["the "] * count, tmp_path / "out", draft=draft, temperature=1.0, max_tokens=2, batch=250)[
        0
    ]
    chances = {chr(a) + chr(b): own for (a, b), own in np.ndenumerate((first[:128, None] * second[:, :128]).numpy())}
    common = {text: count * own for text, own in chances.items() if count * own >= 8}
    seen = [*(texts.count(text) for text in common), sum(text not in common for text in texts)]
    expected = np.array([*common.values(), count - sum(common.values())])
    chi_square, freedom = ((seen - expected) ** 2 / expected).sum(), len(common)
    assert freedom > 10
    assert chi_square < freedom + 4 * (2 * freedom) ** 0.5


@pytest.mark.parametrize("recipe", ["eagle3-online", "eagle3-offline"])
def test_a_recipe_trains_on_generated_answers_and_a_full_vocabulary_needs_no_map(
    recipe, trained, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    target = trained("deep")[0]
    plain = generate(target, PROMPTS, tmp_path / "answers")[0]
    data = {"data": {"path": "answers/generations.jsonl", "seq_len": 128}, "train.precision": "fp32", "ranks": 1}
    run = archspan.train(recipe, {"teacher.path": target} | data)["out"]
    folder = archspan.export(None, {"model.path": run, "out": tmp_path / "draft"})
    assert not {"d2t", "t2d"} & files_of(folder).keys()
    assert generate(target, PROMPTS, tmp_path / "drafted", draft=folder)[0] == plain


def test_a_missed_gate_and_misplaced_models_are_named(trained, models, documents, tmp_path):
    target, draft = trained("deep")
    with pytest.raises(archspan.GateMissed, match="min_acceptance = 4"):
        generate(target, PROMPTS, tmp_path / "out", draft=draft, min_acceptance=4)
    assert "generate.draft is not an EAGLE3 draft" in refusal(generate, target, PROMPTS, tmp_path / "a", draft=target)
    assert "a draft for a model 64 wide" in refusal(generate, models / "llama", PROMPTS, tmp_path / "a", draft=draft)
    assert "model.path is a draft" in refusal(generate, draft, PROMPTS, tmp_path / "a")
    run = drafting(tmp_path / "run", documents, models / "deep")
    assert "only 2 layers" in refusal(archspan.train, None, run | {"teacher.path": models / "dense"})
    assert "from 1 to 4, in order" in refusal(archspan.train, None, run | {"draft.layers": [1, 3, 5]})
    assert "teacher.path" in refusal(archspan.train, None, run | {"model.path": target, "draft": {}})
    assert opened(draft).decoder.words == 40
