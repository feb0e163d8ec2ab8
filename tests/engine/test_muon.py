"""Muon's updates are those of torch.optim.Muon on the layers' matrices, and of AdamW on the rest."""

import pytest
import torch

from archspan.engine.muon import orthogonalized
from tests.reference import joined, loss_and_gradients, open_engine, random_samples
from tests.small import GRANITE_MOE, NEMOTRON_H, QWEN3, distance


def test_the_iteration_is_its_polynomial_on_the_singular_values():
    for shape in ((24, 40), (40, 24)):
        matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        u, s, v = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
        for _ in range(5):
            s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
        assert distance(orthogonalized(torch.stack([matrix, 9 * matrix]))[0], u * s @ v) < 1e-5


def test_updates_agree_with_pytorch():
    """In bf16, which is the only precision of PyTorch's iteration."""
    engine = open_engine(
        {"model.config": QWEN3, "optimizer.name": "muon", "optimizer.clip": 0, "train.precision": "bf16"}
    )
    ours = {box.name: tensor.view(box.whole) for box, tensor in engine.state()["weights"]}
    start, theirs = ({name: tensor.clone() for name, tensor in ours.items()} for _ in range(2))
    matrices = [weight for name, weight in theirs.items() if name.endswith("proj.weight")]
    rest = [{"params": [w], "weight_decay": 0.1 * (w.ndim > 1)} for name, w in theirs.items() if "proj" not in name]
    optimizers = [
        torch.optim.Muon(matrices, lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, lr=0.01, betas=(0.9, 0.95)),
    ]
    for update in (1, 2, 3):
        _, gradients = loss_and_gradients(engine, random_samples([(100 + update,)] * 4))
        engine.optimizer.step(0.01, torch.ones((), device=start["model.norm.weight"].device), update)
        for name, weight in theirs.items():
            weight.grad = gradients[name]
        for optimizer in optimizers:
            optimizer.step()
    for name in ours:
        assert distance(ours[name] - start[name], theirs[name] - start[name]) < 1e-4
    assert {box.name for box, _ in engine.state()["square"]} == {name for name in ours if "proj" not in name}


@pytest.mark.parametrize(("config", "name"), [(GRANITE_MOE, "input_linear.weight"), (NEMOTRON_H, "in_proj.weight")])
def test_each_matrix_is_orthogonalized_alone_and_whole(config, name):
    """One of a stack of experts, and one that is held as five boxes."""
    engine = open_engine({"model.config": config, "optimizer.name": "muon", "optimizer.weight_decay": 0})
    before, (_, gradients) = joined(engine.state()["weights"]), loss_and_gradients(engine, random_samples([(200,)]))
    engine.optimizer.step(0.01, next(iter(before.values())).new_ones(()), 1)
    name = next(own for own in before if own.endswith(name))
    shape = before[name].shape
    expected = -0.01 * 0.2 * max(shape[-2:]) ** 0.5 * orthogonalized(gradients[name].view(-1, *shape[-2:])).view(shape)
    assert distance(joined(engine.state()["weights"])[name] - before[name], expected) < 1e-3


def test_a_non_finite_gradient_changes_nothing():
    engine = open_engine({"model.config": QWEN3, "optimizer.name": "muon", "optimizer.state": "bf16"})
    loss_and_gradients(engine, random_samples([(32,)]))
    tensors = [tensor for pieces in engine.state().values() for _, tensor in pieces]
    before = [tensor.clone() for tensor in tensors]
    engine.optimizer.step(0.01, tensors[0].new_full((), torch.inf, dtype=torch.float32), 1)
    assert all(map(torch.equal, tensors, before))
