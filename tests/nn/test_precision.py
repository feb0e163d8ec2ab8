"""bf16 and FP8 give fp32's gradients to within their rounding, and choices of memory change nothing."""

import pytest
import torch

from archspan.nn import head
from tests.reference import loss_and_gradients, open_engine, random_samples, reference_loss, save_reference
from tests.small import GPU, QWEN3, distance, worst

WHOLE, PACKED = [(128,)] * 3, [(50, 1, 77), (128,), (9,)]
WINDOWED = QWEN3 | {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 3}


def outcome(lengths, config=QWEN3, **settings):
    overrides = {key.replace("__", "."): value for key, value in settings.items()}
    engine = open_engine({"model.config": config, "train.micro_batch": 2} | overrides)
    return loss_and_gradients(engine, random_samples(lengths))


def in_fp8(x):
    scale = x.abs().max().float().clamp(min=1e-30) / 448
    return ((x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale).to(x.dtype)


class TextbookFp8(torch.autograd.Function):
    """Each operand of each of the three products is rounded to E4M3, with one scale."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.operands = in_fp8(x[0]), in_fp8(weight)
        return (ctx.operands[0] @ ctx.operands[1].t())[None]

    @staticmethod
    def backward(ctx, grad):
        (x, weight), grad = ctx.operands, in_fp8(grad[0])
        return (grad @ weight)[None], grad.t() @ x


def reference_gradient(model, lengths):
    model.zero_grad()
    reference_loss(model, random_samples(lengths)).backward()
    return {name: weight.grad.clone() for name, weight in model.named_parameters()}


@pytest.mark.parametrize(("lengths", "config"), [(WHOLE, QWEN3), (PACKED, WINDOWED)], ids=["whole", "packed"])
@pytest.mark.parametrize("state", ["fp32", "bf16"])
@pytest.mark.parametrize(("precision", "fp8_head"), [("bf16", False), ("fp8", False), ("fp8", True)])
def test_low_precision_is_as_near_fp32_as_the_textbook_form(lengths, config, state, precision, fp8_head, tmp_path):
    model = save_reference(tmp_path, config)
    exact = reference_gradient(model, lengths)
    for name, module in model.bfloat16().named_modules():
        if isinstance(module, torch.nn.Linear) and precision == "fp8" and (fp8_head or name != "lm_head"):
            module.forward = lambda x, weight=module.weight: TextbookFp8.apply(x, weight)
    textbook = reference_gradient(model, lengths)
    _, ours = outcome(
        lengths, {}, model__path=tmp_path, train__precision=precision, train__fp8_head=fp8_head, optimizer__state=state
    )

    ratios = torch.tensor([distance(ours[name], exact[name]) / distance(textbook[name], exact[name]) for name in exact])
    print(ratios.mean().item(), ratios.max().item())
    assert 0.5 < ratios.mean() < 1.2
    assert ratios.max() < 2.5


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp8"])
@pytest.mark.parametrize(
    "choice",
    [
        {"train__recompute": "selective"},
        {"train__recompute": "full"},
        {"train__fp8_copies": 0},
        {"train__fp8_copies": 1},
    ],
    ids=str,
)
def test_choices_of_memory_change_nothing(precision, choice):
    (loss, gradients), (plain_loss, plain) = (outcome(WHOLE, train__precision=precision, **own) for own in (choice, {}))
    assert loss == plain_loss
    assert (
        worst(gradients, plain) <= (0.1 if precision == "fp8" else 1e-2) * GPU
    )  # attention's sums are unordered there


def test_the_loss_is_the_same_in_chunks_and_never_has_all_logits(monkeypatch):
    expected_loss, expected = outcome(PACKED)
    rows, normalizer = [], head.log_normalizer
    monkeypatch.setattr(head, "CHUNK_LOGITS", dict.fromkeys(head.CHUNK_LOGITS, 48 * 272))
    monkeypatch.setattr(
        head, "log_normalizer", lambda logits, words: rows.append(len(logits)) or normalizer(logits, words)
    )
    loss, gradients = outcome(PACKED)
    assert max(rows) == 48
    assert distance(loss, expected_loss) < 1e-6
    assert worst(gradients, expected) < 1e-5


def test_recomputation_keeps_less():
    def kept_bytes(recompute):
        engine = open_engine({"model.config": QWEN3, "train.recompute": recompute})
        profile = torch.profiler.profile(profile_memory=True)
        _, first, *_, last = engine.stages.all[0].blocks
        first.register_forward_pre_hook(lambda *_: profile.start() if profile.profiler is None else None)
        last.register_forward_pre_hook(lambda *_: profile.stop())
        loss_and_gradients(engine, random_samples([(256,)]))
        return sum(event.self_cpu_memory_usage + event.self_device_memory_usage for event in profile.events())

    none, selective, full = map(kept_bytes, ("none", "selective", "full"))
    assert full < 0.2 * none < selective < 0.75 * none


def test_bf16_state_keeps_the_gradient_of_a_thousand_micro_batches():
    small, lengths = QWEN3 | {"num_hidden_layers": 1}, [(16,)] * 1024
    settings = {"train__precision": "bf16", "optimizer__state": "bf16", "train__global_batch": 1024}
    (_, many), (_, one) = (outcome(lengths, small, train__micro_batch=size, **settings) for size in (1, 1024))
    assert worst(many, one) < 0.01
