"""An exported draft's logits by speculators, in the environment that `make .venv-peers/installed` builds.

    .venv-peers/bin/python benchmarks/draft_peer.py DRAFT TARGET TOKENS.npy STEPS OUT

OUT gets the draft in speculators' own format, and `drafted.npz` with `logits` [steps, tokens - 1, the draft's words]
and `words`, their numbers in the target. Row i starts from the states of token i, and in step s reads token i + 1 + s.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM


def converted(draft: Path, target: Path, out: Path):
    """The converter takes two of the config's fields only as arguments."""
    from speculators import Eagle3DraftModel, Eagle3SpeculatorConfig
    from speculators.convert.eagle.eagle3_converter import Eagle3Converter

    fields = json.loads((draft / "config.json").read_text())
    stated = {key: fields[key] for key in ("norm_before_residual", "eagle_aux_hidden_state_layer_ids")}
    Eagle3Converter().convert(draft, out, str(target), validate=False, **stated)
    config = Eagle3SpeculatorConfig.from_pretrained(out)
    config.transformer_layer_config._attn_implementation = "eager"
    model = Eagle3DraftModel.from_pretrained(out, config=config, dtype=torch.float32)
    # It takes the target's embedding only if its own has a NaN, which loading leaves to chance.
    torch.nn.init.constant_(model.embed_tokens.weight, torch.nan)
    model.load_verifier_weights()
    return model


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, kind in (("draft", Path), ("target", Path), ("tokens", Path), ("steps", int), ("out", Path)):
        parser.add_argument(name, type=kind)
    given = parser.parse_args()
    draft, tokens = converted(given.draft, given.target, given.out), torch.from_numpy(np.load(given.tokens))[None]
    target = AutoModelForCausalLM.from_pretrained(given.target, dtype=torch.float32)
    states, logits = target(tokens[:, :-1], output_hidden_states=True).hidden_states, []
    draft.lm_head.register_forward_hook(lambda module, inputs, output: logits.append(output[0]))
    joined = torch.cat([states[layer] for layer in draft.target_layer_ids], 2)
    draft(joined, tokens[:, 1:], document_ids=torch.zeros_like(tokens[:, 1:]), ttt_steps=given.steps)
    np.savez(given.out / "drafted.npz", logits=torch.stack(logits), words=draft.d2t + torch.arange(len(draft.d2t)))


if __name__ == "__main__":
    main()
