"""Trains speculators' EAGLE3 model as its trainer does: compiled, with flex attention and its KL loss.

    python benchmarks/draft_speed_peer.py [CONFIG] [key=value ...]

It takes the sizes from archspan's settings, and writes `out/metrics.jsonl`. Its states are random and lie in pinned
memory, so it reads no disk. Weights and optimizer state are in bf16, and its head stays frozen, which is its default.
The loss is the one for Inductor to fuse, since torch 2.11 cannot compile the other.
"""

import json
import sys
import time

import torch
from transformers import AutoConfig, LlamaConfig

from archspan.config.load import load_settings, parse_overrides
from archspan.models.eagle3 import WORDS
from archspan.nn.draft import DECAY

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def build(settings):
    from speculators import Eagle3DraftModel, Eagle3SpeculatorConfig

    target = AutoConfig.from_pretrained(settings.teacher.path)
    layer = LlamaConfig(num_hidden_layers=1, **{name: getattr(target, name) for name in SIZES})
    layer._attn_implementation = "simple_flex_attention" if DEVICE == "cuda" else "eager"
    config = Eagle3SpeculatorConfig(transformer_layer_config=layer, draft_vocab_size=settings.draft.vocab_size or WORDS)
    with torch.device(DEVICE):
        model = Eagle3DraftModel(config).bfloat16()
    for table in (model.embed_tokens, model.lm_head, model.verifier_lm_head):
        torch.nn.init.normal_(table.weight, std=0.02)
    return model.train()


def train(settings):
    from speculators.losses import resolve_loss_config

    model, run, length = build(settings), settings.train, settings.data.seq_len
    learning, rows = [weight for weight in model.parameters() if weight.requires_grad], run.micro_batch * length
    optimizer = torch.optim.AdamW(learning, lr=settings.optimizer.lr, fused=True)
    batch = {
        "hidden_states": torch.randn(1, rows, 3 * model.hidden_size, device=DEVICE).bfloat16(),
        "verifier_last_hidden_states": torch.randn(1, rows, model.hidden_size, device=DEVICE).bfloat16(),
        "input_ids": torch.randint(model.verifier_vocab_size, (1, rows)),
        "document_ids": torch.arange(rows)[None] // length,
        "position_ids": torch.arange(rows)[None] % length,
        "loss_mask": torch.ones(1, rows, dtype=torch.bool),
    }
    batch = {name: own.cpu().pin_memory() if DEVICE == "cuda" else own for name, own in batch.items()}
    losses = resolve_loss_config("kl_div", "eager")
    passes, clock = run.global_batch // run.micro_batch, time.perf_counter()
    settings.out_folder.mkdir(parents=True, exist_ok=True)
    with (settings.out_folder / "metrics.jsonl").open("w") as metrics:
        for step in range(1, run.steps + 1):
            for _ in range(passes):
                given = {name: own.to(DEVICE, non_blocking=True) for name, own in batch.items()}
                with torch.autocast(DEVICE, torch.bfloat16):
                    loss = model(
                        **given, ttt_steps=settings.draft.unroll, ttt_step_loss_decay=DECAY, loss_config=losses
                    )
                (loss[1] / passes).backward()
            torch.nn.utils.clip_grad_norm_(learning, settings.optimizer.clip)
            optimizer.step()
            optimizer.zero_grad()
            line = {"step": step, "loss": loss[1].item(), "peak_memory_gib": torch.cuda.max_memory_allocated() / 2**30}
            start, clock = clock, time.perf_counter()
            line |= {"step_time": clock - start, "tokens_per_s": passes * rows / (clock - start)}
            print(json.dumps(line), file=metrics, flush=True)


if __name__ == "__main__":
    train(load_settings(sys.argv[1], parse_overrides(sys.argv[2:])))
