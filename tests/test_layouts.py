"""The main test: on any layout a run has the losses, gradient norms and weights of one process.

Each layout of a ring resumes the checkpoint of the one before it. With a GPU the same rings run on NCCL, without the
layouts of more than four ranks.
"""

import json
import random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import archspan
from archspan.config.load import load_settings
from archspan.data.tokenizer import load_tokenizer
from archspan.jobs.inputs import open_inputs
from tests.pictures import save_halves, write_captions
from tests.quantized import quantize
from tests.small import (
    GPU,
    GRANITE_MOE,
    LLAMA,
    NEMOTRON_H,
    QWEN3,
    QWEN3_MOE,
    TEMPLATE,
    column,
    distance,
    run_settings,
    sentence,
    stored,
    worst,
)

STEPS_EACH = 2
MOST_RANKS = 4 if GPU else 8

# The largest relative difference of a step's loss, of its gradient norm, and of a final tensor. See docs/layouts.md.
EXACT = (1e-5, 1e-4, 1e-4)
BF16 = (1e-3, 1e-2, 2e-2)
FP8 = (5e-3, 4e-2, 4e-2)
ROUTED_BF16 = (3e-3, *BF16[1:])  # rounding sends a few tokens to other experts
FROM_ZERO = 3e-1  # of a tensor that starts at zero, so this is a share of the update, not of the weight
START_AT_ZERO = ("conv1d.bias", "correction_bias", "linear_1.bias", "linear_2.bias")
FP8_ADAPTER = (*FP8[:2], FROM_ZERO)
ROUNDED = FP8
FP8_DRAFT = (1.5e-2, *FP8[1:])  # its loss is a fortieth of the others', so less rounding is a larger share

EVERY_KIND = """
    2
    2 shard=full
    2 tp=2 shard=full
    2 pp=2
    2 cp=2
    2 pp=2 vp=2 recompute=full
    3 shard=full micro_batch=1
    3 pp=3 micro_batch=4
    4 tp=4 recompute=selective
    4 cp=4 shard=full
    4 pp=4 micro_batch=1
    4 tp=2 pp=2 vp=2 micro_batch=1
    4 tp=2 cp=2 recompute=full
    4 pp=2 cp=2 shard=full recompute=selective
    4 shard_within=2
    4 shard_within=node per_node=2 shard=full micro_batch=1
    4 pp=2 vp=2 shard=full micro_batch=1
    6 tp=2 shard=full
    6 pp=3 cp=2 micro_batch=1
    6 pp=2 shard_within=1
    8 micro_batch=1
    8 tp=8
    8 tp=2 pp=2 cp=2 vp=2 shard=full recompute=selective micro_batch=1
    8 tp=4 cp=2 shard_within=1
    8 tp=2 cp=2 shard_within=node per_node=4 shard=full
    8 pp=4 micro_batch=8
"""
THIRDS = """
    3 tp=3
    3 cp=3 recompute=selective
    3 pp=3 vp=2 micro_batch=1
    6 tp=6
    6 tp=3 cp=2 shard=full
    6 cp=6
    6 tp=3 pp=2 vp=3 recompute=full
    4 cp=2 pp=2
"""
MIXED = """
    4 tp=4 recompute=selective
    4 pp=2 vp=2 shard=full micro_batch=1
    4 tp=2 cp=2 recompute=full
    4 shard_within=2 fp8_copies=0
    4 tp=2 pp=2 fp8_copies=1
    8 tp=2 pp=2 cp=2 vp=2 shard=full recompute=selective micro_batch=1
"""
EXPERTS = """
    2 ep=2
    2 tp=2
    3 shard=full micro_batch=1
    4 ep=4
    4 pp=4 micro_batch=1
    1
    4 ep=2 shard=full micro_batch=1 recompute=full
    4 ep=4 shard=full micro_batch=1
    4 ep=2 pp=2 vp=2 micro_batch=1
    4 ep=4 tp=2 cp=2 recompute=selective
    6 ep=2 shard_within=3 shard=full
    8 ep=8 micro_batch=1
    8 ep=4 tp=2 pp=2 cp=2 vp=2 shard=full recompute=selective micro_batch=1
"""
SCANS = """
    2 ep=2 tp=2 recompute=selective
    2 ep=2 cp=2 shard=full
    4 ep=4 micro_batch=1
    4 pp=4 micro_batch=1
    1
    4 ep=2 tp=4
    4 ep=2 cp=4 shard_within=1 recompute=full
    4 ep=4 tp=2 cp=2 recompute=selective
    6 ep=2 pp=3 vp=2 micro_batch=1
    8 ep=4 cp=8
"""
MIXED_EXPERTS = """
    4 ep=4 tp=2 recompute=selective
    4 ep=2 pp=2 shard=full micro_batch=1 fp8_copies=1
    4 ep=2 cp=2 shard=full recompute=full fp8_copies=0
"""
# Three samples leave a fourth replica without any. 48 experts for at most 120 tokens leave some without a token.
SPARSE = {
    "config": QWEN3_MOE | {"num_experts": 48, "num_hidden_layers": 4, "mlp_only_layers": [0, 2]},
    "train__global_batch": 3,
}
WIDE_HEADS = QWEN3 | {"head_dim": 64}  # which Hopper's own attention takes
HYBRID, STACKED = {"config": NEMOTRON_H, "train__balance_loss": 0.1}, {"config": GRANITE_MOE}
# Ranks of the encoder's own first, then shared ones; every ring ends in one process.
PICTURES = """
    2 vision.ranks=1
    4 vision.ranks=2
    4 vision.ranks=2 vision.tp=2 pp=2 micro_batch=1
    4 vision.ranks=2 vision.pp=2 tp=2 micro_batch=1
    4 vision.ranks=3 shard=full
    5 vision.ranks=3
    8 vision.ranks=4
    8 vision.ranks=2 tp=2
    8 vision.ranks=2 pp=2 micro_batch=1
    8 vision.ranks=4 vision.tp=2 vision.pp=2 cp=2 shard=full recompute=full
    2
    2 vision.pp=2 pp=2 micro_batch=1
    4 tp=4 vision.tp=2 recompute=selective
    4 cp=2 vision.tp=4
    4 pp=2 vp=2 shard=full micro_batch=1
    4 vision.pp=2 micro_batch=1
    8 tp=2 pp=2 cp=2 vision.pp=2 micro_batch=1
"""
SOME_PICTURES = """
    4 vision.ranks=2 vision.pp=2 pp=2 micro_batch=1
    4 tp=2 vision.tp=4 shard=full
"""
EXPERT_PICTURES = """
    4 vision.ranks=2 ep=2
    4 ep=4 cp=2 vision.tp=2
"""
# The teacher follows the student's layout, has another on the same ranks, or has ranks of its own.
TAUGHT = """
    2 tp=2 recompute=selective
    2 teacher.ranks=1
    4 pp=2 cp=2 shard=full micro_batch=1
    4 tp=2 teacher.ep=4 teacher.cp=2
    4 teacher.ranks=2 teacher.pp=2 pp=2 vp=2 micro_batch=1
    4 teacher.ranks=3 recompute=full
    7 teacher.ranks=4 teacher.tp=2 teacher.ep=2 shard=full
"""
SOME_DRAFTS = """
    4 tp=2 cp=2 recompute=selective
    4 teacher.ranks=2 teacher.pp=2 shard=full recompute=full micro_batch=1
"""
DRAFTS = f"""{SOME_DRAFTS}    4 teacher.pp=4 micro_batch=1
    4 tp=4 teacher.ep=4
    5 teacher.ranks=2 teacher.tp=2
"""
EAGLE3 = {"config": {}, "train__objective": "eagle3", "draft": {"unroll": 3, "vocab_size": 40}}
TAUGHT_PICTURES = """
    4 vision.ranks=1 teacher.ranks=1 pp=2 micro_batch=1
    4 tp=2 pp=2 vision.tp=2 shard=full micro_batch=1
"""
FREEZES = [
    ("vision",),
    ("projector",),
    ("language",),
    ("vision", "projector"),
    ("vision", "language"),
    ("projector", "language"),
]
RINGS = {
    "fp32": (EVERY_KIND, {}, EXACT),
    "fp32-thirds": (THIRDS, {"config": LLAMA, "data__isolate_documents": False}, EXACT),
    "fp32-lora-chat": (MIXED, {"lora__rank": 4, "chat": True}, EXACT),
    "fp32-muon": (MIXED, {"optimizer__name": "muon"}, EXACT),
    "fp32-bf16state": (MIXED, {"optimizer__state": "bf16"}, BF16),
    "bf16": (MIXED, {"config": WIDE_HEADS, "train__precision": "bf16"}, BF16),
    "bf16-bf16state-muon": (
        MIXED,
        {"train__precision": "bf16", "optimizer__state": "bf16", "optimizer__name": "muon"},
        BF16,
    ),
    "fp8": (MIXED, {"train__precision": "fp8"}, FP8),
    "fp8-bf16state": (
        MIXED,
        {"config": WIDE_HEADS, "train__precision": "fp8", "optimizer__state": "bf16", "train__fp8_head": True},
        FP8,
    ),
    "fp8-lora-chat": (MIXED, {"train__precision": "fp8", "lora__rank": 4, "chat": True}, FP8_ADAPTER),
    "experts-fp32": (EXPERTS, SPARSE, EXACT),
    # Rounding decides a tie between experts. Under this seed none is nearer than 1e-5; the default has an exact one.
    "hybrid-fp32-chat": (SCANS, HYBRID | {"chat": True, "seed": 5}, EXACT),
    "hybrid-fp32-lora": (MIXED_EXPERTS, HYBRID | {"lora__rank": 4}, EXACT),
    "hybrid-fp32-muon": (MIXED_EXPERTS, HYBRID | {"optimizer__name": "muon"}, EXACT),
    "stacked-fp32-lora": (MIXED_EXPERTS, STACKED | {"lora__rank": 4}, EXACT),
    "stacked-fp32-muon": (MIXED_EXPERTS, STACKED | {"optimizer__name": "muon"}, EXACT),
    "hybrid-bf16": (MIXED_EXPERTS, HYBRID | {"train__precision": "bf16", "optimizer__state": "bf16"}, ROUTED_BF16),
    "hybrid-fp8": (MIXED_EXPERTS, HYBRID | {"train__precision": "fp8"}, FP8),
    "stacked-fp8-lora": (MIXED_EXPERTS, STACKED | {"train__precision": "fp8", "lora__rank": 4}, FP8_ADAPTER),
    "distill-fp32-chat": (TAUGHT, {"teacher": "experts", "chat": True}, EXACT),
    "distill-fp8": (MIXED, {"teacher": "llama", "train__precision": "fp8", "train__fp8_head": True}, FP8),
    "distill-pictures": (TAUGHT_PICTURES, {"teacher": None, "pictures": (QWEN3, 0.6)}, EXACT),
    "eagle3-fp32-chat": (DRAFTS, EAGLE3 | {"teacher": "hybrid", "chat": True}, EXACT),
    "eagle3-fp8": (
        SOME_DRAFTS,
        EAGLE3 | {"teacher": "deep", "train__precision": "fp8", "train__fp8_head": True},
        FP8_DRAFT,
    ),
    # Not distilled from its own original, since that loss is nothing but rounding, and one other code redraws it.
    "aware-nvfp4": (MIXED, {"student": ("deep", "nvfp4")}, ROUNDED),
    "aware-fp8-experts": (MIXED_EXPERTS, {"student": ("hybrid", "fp8")}, ROUNDED),
    "aware-weights-stacked": (MIXED_EXPERTS, {"student": ("stacked", "nvfp4-weights")}, ROUNDED),
    "pictures-fp32": (PICTURES, {"pictures": (QWEN3, 0.6)}, EXACT),
    "pictures-fp32-rare": (SOME_PICTURES, {"pictures": (QWEN3, 0.04), "train__global_batch": 3}, EXACT),
    "pictures-fp32-experts-muon": (EXPERT_PICTURES, {"pictures": (QWEN3_MOE, 0.6), "optimizer__name": "muon"}, EXACT),
    "pictures-fp8": (SOME_PICTURES, {"pictures": (QWEN3, 0.6), "train__precision": "fp8"}, FP8),
    "pictures-fp32-lora": (SOME_PICTURES, {"pictures": (QWEN3, 0.6), "lora__rank": 4}, EXACT),
    **{
        f"pictures-fp32-frozen-{'-'.join(frozen)}": (
            SOME_PICTURES,
            {"pictures": (QWEN3, 0.6), "model__freeze": frozen},
            EXACT,
        )
        for frozen in FREEZES
    },
}


def parse(line):
    """The ranks, the ranks of a node, and the settings."""
    ranks, *words = line.split()
    values = {key: int(value) if value.isdigit() else value for key, value in (word.split("=") for word in words)}
    per_node = values.pop("per_node", None)
    section = dict.fromkeys(("recompute", "micro_batch", "fp8_copies"), "train")
    return int(ranks), per_node, {f"{section.get(key, 'layout')}.{key}": value for key, value in values.items()}


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    """Conversations, so that samples differ in their rows and in their targets."""
    folder, draw = tmp_path_factory.mktemp("chat"), random.Random(0)
    tokenizer = load_tokenizer("bytes")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder / "tokenizer")
    turns = ([{"role": role, "content": sentence(draw, 2)} for role in ("user", "assistant")] for _ in range(200))
    (folder / "chat.jsonl").write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in turns))
    return {"data__path": str(folder / "chat.jsonl"), "model__tokenizer": str(folder / "tokenizer")}


def assert_same_run(out, reference, tolerances):
    gaps = [
        max(abs(a / b - 1) for a, b in zip(column(out, key), column(reference, key), strict=True))
        for key in ("loss", "grad_norm", "val_loss")
    ]
    weights = stored(out), stored(reference)
    if tolerances is not EXACT:
        for name in [name for name in weights[0] if name.endswith(START_AT_ZERO)]:
            assert distance(*(own.pop(name) for own in weights)) < FROM_ZERO
    gaps = max(gaps[0], gaps[2]), gaps[1], worst(*weights)
    print("differences of loss, gradient norm and weights:", *(f"{gap:.1e}" for gap in gaps))
    for key in ("balance_loss", "expert_load_max", "expert_load_std") if tolerances is EXACT else ():
        assert column(out, key) == pytest.approx(column(reference, key), rel=EXACT[1])
    assert column(out, "tokens") == column(reference, "tokens")
    assert all(gap <= tolerance for gap, tolerance in zip(gaps, tolerances, strict=True)), gaps


def measured_run(out, documents, steps, **options):
    return run_settings(
        out, documents, train__steps=steps, train__validate_every=2, data__validation=0.1, timeout_minutes=2,
        **{"data__isolate_documents": True} | options,
    )  # fmt: skip


@pytest.mark.any_worker
@pytest.mark.parametrize("ring", RINGS)
def test_every_layout_of_a_ring_matches_one_process(ring, pool, documents, chat, models, tmp_path):
    table, options, tolerances = RINGS[ring]
    options = {key: value for key, value in options.items() if key != "chat"} | (chat if "chat" in options else {})
    if "pictures" in options:
        language, share = options.pop("pictures")
        captions = {"config": {}, "data__path": str(write_captions(tmp_path, share)), "data__seq_len": 96}
        options |= save_halves(tmp_path, language) | captions
    if "student" in options:
        kind, scheme = options.pop("student")
        student = quantize(models / kind, documents, tmp_path / "student", scheme, quantize__kv_cache=True)
        options |= {"config": {}, "model__path": str(student)}
    if "teacher" in options:
        teacher = models / name if (name := options.pop("teacher")) else tmp_path / "teacher"
        if not teacher.exists():
            archspan.train(None, run_settings(teacher, documents, **options, optimizer__lr=0.01))
        options = {"train__objective": "distill", "teacher__path": str(teacher)} | options
    layouts = [layout for layout in map(parse, table.strip().splitlines()) if layout[0] <= MOST_RANKS]
    steps = STEPS_EACH * (len(layouts) + 1)
    pool.run(1, archspan.train, None, measured_run(tmp_path / "alone", documents, steps, **options))

    run = measured_run(tmp_path / "ring", documents, steps, **options)
    for index, (ranks, per_node, layout) in enumerate([*layouts, (1, None, {})], 1):
        part = run | layout | {"train.stop_at": index * STEPS_EACH}
        assert pool.run(ranks, archspan.train, None, part, per_node=per_node)[0]["step"] == index * STEPS_EACH
        if "lora.rank" not in run and "student" not in RINGS[ring][1]:
            archspan.export(None, {"model.path": run["out"], "out": tmp_path / "model", "export.dtype": "fp32"})
            exported = load_file(tmp_path / "model/model.safetensors")
            assert all(exported[name].equal(tensor.float()) for name, tensor in stored(run["out"]).items())
    assert_same_run(tmp_path / "ring", tmp_path / "alone", tolerances)
    if ring.endswith("rare"):
        stream = open_inputs(load_settings(None, run)).data.stream()
        assert {any(stream[3 * step + i].images for i in range(3)) for step in range(steps)} == {False, True}
    if options.get("config") is SPARSE["config"]:
        assert max(column(tmp_path / "ring", "expert_load_min")) == 0


@st.composite
def jobs(draw):
    def pick(*choices):
        return draw(st.sampled_from(choices))

    kv_heads = pick(1, 2, 3, 4)
    config = {
        "model_type": pick("qwen3", "qwen2", "llama", "mistral"),
        "vocab_size": draw(st.integers(257, 300)),
        "hidden_size": 24 * kv_heads,
        "intermediate_size": pick(48, 36, 50),
        "num_hidden_layers": pick(4, 7, 2),
        "num_attention_heads": kv_heads * pick(4, 2, 3),
        "num_key_value_heads": kv_heads,
        "head_dim": pick(8, 12),
        "tie_word_embeddings": draw(st.booleans()),
    }
    config |= {"sliding_window": 9} if config["model_type"] == "mistral" else {}
    tp, cp, pp, dp = draw(
        st.tuples(*[st.integers(1, 4)] * 4).filter(lambda s: 1 < s[0] * s[1] * s[2] * s[3] <= MOST_RANKS)
    )
    layout = {"tp": tp, "cp": cp, "pp": pp, "vp": pick(1, 2) if pp > 1 else 1, "shard": pick("optimizer", "full")}
    train = {"micro_batch": draw(st.integers(1, 3)), "recompute": pick("none", "selective", "full")}
    options = {"config": config, "train__global_batch": draw(st.integers(1, 9)), "data__seq_len": pick(33, 16, 64)}
    return tp * cp * pp * dp, {"layout": layout | {"shard_within": pick("job", 1, 2)}, "train": train}, options


def train_or_refusal(run):
    try:
        archspan.train(None, run)
    except archspan.InputError as error:
        return str(error)


@pytest.mark.skipif(GPU, reason="each new shape would compile kernels")
@settings(max_examples=30, suppress_health_check=list(HealthCheck), phases=["generate"])
@given(job=jobs())
def test_a_drawn_layout_matches_one_process_or_is_refused_by_a_rule(job, pool, documents, tmp_path_factory):
    (ranks, layout, options), folder = job, tmp_path_factory.mktemp("drawn")
    refusal = pool.run(ranks, train_or_refusal, measured_run(folder / "many", documents, 2, **options) | layout)[0]
    if refusal:
        print(refusal)
        assert "(rule " in refusal
        assert not (folder / "many").exists()
    else:
        pool.run(1, archspan.train, None, measured_run(folder / "alone", documents, 2, **options))
        assert_same_run(folder / "many", folder / "alone", EXACT)
