import pytest
import torch

from ritorno.kernels.dropout import dropout


@pytest.mark.parametrize("rate", [1e-6, 0.1, 0.5, 0.9])
def test_it_has_the_distribution_of_torchs(rate):
    ones = torch.ones(100_003, 4, requires_grad=True)
    ours, theirs = dropout(ones, rate), torch.nn.functional.dropout(ones, rate)
    torch.testing.assert_close(ours.max(), theirs.max(), rtol=1e-3, atol=0)
    assert torch.equal(torch.autograd.grad(ours.sum(), ones)[0], ours)

    dropped = (ours == 0).float()  # the four columns come from one draw, and must be independent
    torch.testing.assert_close(torch.cov(dropped.T), torch.eye(4) * rate * (1 - rate), atol=0.004, rtol=0)
    assert dropped.mean(0).tolist() == pytest.approx([rate] * 4, abs=0.005)


def test_odd_sizes_and_half_precision():
    for shape in (), (0, 3), (5,):
        result = dropout(torch.ones(shape, dtype=torch.bfloat16), 0.5)
        assert (result.shape, result.dtype) == (shape, torch.bfloat16)
