import pytest

import archspan
from archspan.config.load import load_settings, parse_overrides
from archspan.config.nearest import check_layout
from archspan.config.rules import RULES, Placement, Sizes
from archspan.config.schema import LayoutSettings
from archspan.parallel.mesh import Mesh
from tests.jobs.running import refusal
from tests.small import ENCODER, NEMOTRON_H, QWEN3, QWEN3_MOE, run_settings

CONFIG = QWEN3 | {"num_hidden_layers": 3, "num_attention_heads": 12, "num_key_value_heads": 4, "intermediate_size": 50}
OPTIONS = {
    "fp8": {"config": QWEN3 | {"intermediate_size": 48}, "train__precision": "fp8"},
    "encoder": {
        "config": {
            "model_type": "llava",
            "image_token_index": 260,
            "text_config": QWEN3,
            "vision_config": ENCODER | {"model_type": "clip_vision_model"},
        }
    },
    "teacher": {"train__objective": "distill"},
    "scale": {"config": QWEN3 | {"intermediate_size": 48}, "quantize__method": "rtn", "quantize__samples": 2},
    "mamba": {"config": NEMOTRON_H | {"n_groups": 2}},
    "expert": {"config": QWEN3_MOE},
}

# The ranks, the layout, and the numbers that the message must give.
BROKEN = {
    "teacher_has_a_layout": (3, {"teacher": {"tp": 3}}, "3 x 1 does not divide the teacher's 8 attention heads"),
    "scale_groups_stay_whole": (2, {"tp": 2}, "layout.tp = 2 cuts 48 quantized columns within the 16"),
    "encoder_has_its_ranks": (2, {"vision": {"ranks": 2}}, "leaves the language model none of ranks = 2"),
    "encoder_splits_evenly": (3, {"vision": {"pp": 3}}, "3 stages are more than the 2 layers that the encoder runs"),
    "ranks_fill_the_layout": (3, {"tp": 2}, "2 x 1 x 1 = 2 does not divide ranks = 3"),
    "heads_split_evenly": (5, {"cp": 5}, "1 x 5 does not divide the model's 12 attention heads"),
    "kv_heads_split_evenly": (3, {"tp": 3}, "layout.tp = 3 can share out neither the 4 KV heads"),
    "mlp_splits_evenly": (4, {"tp": 4}, "layout.tp = 4 does not divide the model's intermediate_size of 50"),
    "mamba_splits_evenly": (4, {"tp": 4}, "layout.tp = 4 does not divide the 2 groups"),
    "experts_split_evenly": (3, {"ep": 3}, "layout.ep = 3 cannot share out the model's 8 experts"),
    "expert_groups_fill_a_stage": (2, {"pp": 2, "ep": 2}, "layout.ep = 2 does not divide dp x cp x tp = 1"),
    "stages_have_layers": (2, {"pp": 2, "vp": 2}, "2 x 2 stages are more than the model's 3 layers"),
    "interleaving_needs_a_pipeline": (2, {"vp": 2}, "layout.vp = 2"),
    "shards_make_whole_copies": (3, {"shard_within": 2}, "groups of 2 ranks, which does not divide dp x cp = 3"),
    "fp8_widths_are_aligned": (2, {"tp": 2}, "at layout.tp = 2 the intermediate_size is 24 wide"),
}


def offers(message):
    return [parse_overrides(line.split()) for line in message.splitlines()[1:]]


@pytest.mark.parametrize("rule", [rule.__name__ for rule in RULES])
def test_a_broken_rule_gives_its_numbers_and_layouts_that_really_train(rule, pool, documents, models, tmp_path):
    ranks, layout, numbers = BROKEN[rule]
    options = next((options for start, options in OPTIONS.items() if rule.startswith(start)), {"config": CONFIG})
    run = run_settings(tmp_path / "run", documents, ranks=ranks, layout=layout, train__steps=1, **options)
    run |= {"teacher.path": models / "dense"} if "train.objective" in run else {}
    message = refusal(archspan.train, None, run)
    assert numbers in message
    assert f"(rule {rule})" in message
    assert 1 <= len(offers(message)) <= 3
    for index, offer in enumerate(offers(message)):
        assert pool.run(ranks, archspan.train, None, run | offer | {"out": tmp_path / str(index)})[0]["step"] == 1


def test_the_nearest_layout_comes_first():
    qwen3_8b, layout = (
        Sizes(36, 4096, {"intermediate_size": 12288}, 32, 8, 128, 151936),
        load_settings(None, {"layout": {"tp": 4, "pp": 3}}),
    )
    message = refusal(check_layout, Placement(qwen3_8b, layout.layout, 16, 8))
    assert offers(message)[0] == {"layout.tp": 4, "layout.cp": 1, "layout.pp": 4}


def test_where_no_layout_works_the_message_says_what_does():
    placement = Placement(Sizes(2, 40, {}, 2, 2, 16, 100), load_settings().layout, 2, 2, fp8=True)
    assert "train.precision=bf16" in refusal(check_layout, placement)


@pytest.mark.parametrize(("ranks", "tp", "pp"), [(24, 1, 4), (24, 2, 2), (16, 2, 1), (16, 1, 4), (48, 4, 1), (8, 1, 1)])
def test_shards_within_a_node_never_straddle_two(ranks, tp, pp):
    layout = LayoutSettings(tp=tp, pp=pp, shard_within="node")
    placement = Placement(Sizes(8, 64, {}, 8, 8, 16, 100), layout, ranks, per_node=8)
    groups = Mesh(pp=pp, dp=placement.dp, tp=tp, shards=placement.shards).shard_groups()
    assert all(len({rank // 8 for rank in group}) == 1 < len(group) for group in groups)
