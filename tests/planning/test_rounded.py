"""What quantization-aware training keeps for the backward pass, against the planner's count."""

import pytest
import torch

import archspan
from archspan.config.load import load_settings
from archspan.nn import recompute
from archspan.nn.layer import Layer
from archspan.planning.census import _row
from tests.quantized import on_text, quantize


@pytest.mark.parametrize("mode", ["none", "selective"])
@pytest.mark.parametrize("kind", ["dense", "stacked"])
def test_a_layer_in_nvfp4_keeps_what_is_counted(kind, mode, models, documents, tmp_path, monkeypatch):
    student = quantize(models / kind, documents, tmp_path / "student", quantize__method="rtn")
    run = on_text(student, documents, out=tmp_path / "run", train__recompute=mode, data__seq_len=256)
    run |= {"train.steps": 1, "train.global_batch": 4, "train.micro_batch": 4, "checkpoint.save": False}
    forward, shares = Layer.forward, []

    def measured(layer, rows, context):
        sizes = {}

        def pack(tensor):
            if isinstance(packed := context.recomputation._pack(tensor), torch.Tensor):
                sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return packed

        with torch.autograd.graph.saved_tensors_hooks(pack, recompute._unpack):
            outputs = forward(layer, rows, context)
        row = _row(layer, True, load_settings(None, run))
        shares.append(sum(sizes.values()) / len(rows["hidden"]) / (row.needed + row.recomputable * (mode == "none")))
        return outputs

    monkeypatch.setattr(Layer, "forward", measured)
    archspan.train(None, run)
    assert shares[0] == pytest.approx(1, abs=0.05)
