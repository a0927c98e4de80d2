import pytest
import torch

from ritorno.kernels.attention import attention, distances_to_positions, plain_attention


@pytest.mark.parametrize(
    ("query_batch", "key_batch"), [((), ()), ((3,), (3,)), ((3, 2), (3, 2)), ((2, 3, 2), (1, 3, 1))]
)
@pytest.mark.parametrize("extras", [(), ("mask",), ("bias",), ("mask", "bias"), ("causal",), ("causal", "bias")])
def test_fused_attention_equals_the_plain_one(query_batch, key_batch, extras):
    query, bias = torch.randn(*query_batch, 5, 4), torch.randn(*query_batch, 5, 5)
    keys, values = torch.randn(*key_batch, 5, 4), torch.randn(*key_batch, 5, 3)
    mask = torch.rand(*key_batch, 5, 5) < 0.7
    mask[..., 2, :] = False  # a query that sees nothing
    inputs = [x.requires_grad_() for x in (query, keys, values, bias)][: 3 + ("bias" in extras)]
    options = {name: {"mask": mask, "bias": bias, "causal": True}[name] for name in extras}

    results = [function(query, keys, values, scale=0.4, **options) for function in (attention, plain_attention)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(result.square().sum(), inputs) for result in results))


@pytest.mark.parametrize(("length", "keys"), [(1, 1), (2, 2), (5, 5), (3, 6), (4, 2)])
def test_distances_to_positions(length, keys):
    scores = torch.randn(2, length, length + keys - 1)
    expected = [[[row[j - i + length - 1] for j in range(keys)] for i, row in enumerate(x)] for x in scores.tolist()]
    assert distances_to_positions(scores).tolist() == expected
