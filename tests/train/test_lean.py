"""The lean optimizers are torch's, bit for bit."""

import copy
import subprocess
import sys

import pytest
import torch

from ritorno.train.optim.lean import lean


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (torch.optim.Adam, {"fused": True, "weight_decay": 0.1}),
        (torch.optim.Adam, {"fused": True, "weight_decay": 0.1, "decoupled_weight_decay": True, "maximize": True}),
        (torch.optim.AdamW, {"fused": True, "betas": (0.5, 0.6), "eps": 0.1}),
        (torch.optim.AdamW, {"fused": True, "amsgrad": True}),
        (torch.optim.AdamW, {}),
        (torch.optim.RAdam, {}),
        (torch.optim.SGD, {"momentum": 0.9}),
    ],
)
@pytest.mark.parametrize("last_dtype", [torch.float32, torch.float64])
def test_updates_and_state_are_the_same(cls, options, last_dtype):
    def train(cls):
        torch.manual_seed(0)
        weights = [torch.randn(3, 5, dtype=dtype, requires_grad=True) for dtype in [torch.float32] * 3 + [last_dtype]]
        optimizer = cls([{"params": weights[:1], "lr": 0.5}, {"params": weights[1:]}], lr=0.1, **options)
        for step in range(8):
            for index, weight in enumerate(weights):
                weight.grad = torch.randn_like(weight) if (step + index) % 3 else None
            optimizer.step()
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        return weights, optimizer.state_dict()["state"]

    torch.testing.assert_close(train(lean(cls)), train(cls), rtol=0, atol=0)


def test_a_training_does_not_import_the_compiler(project):
    project.configure("gradient_clip_global_norm = 1.0")
    command = [sys.executable, "-X", "importtime", "-m", "ritorno", "config.py"]
    assert "torch._dynamo" not in subprocess.run(command, capture_output=True, text=True, check=True).stderr
