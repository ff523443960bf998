"""Every built-in method traces into one graph, forward and backward, and stays right."""

import pytest
import torch
from helpers import DEVICE, error

from sweeper.models.remixed import GPT, GPTConfig
from sweeper.models.s4_dplr import S4DPLR
from sweeper.models.sampling import sample


def compiled(fn):
    torch._dynamo.reset()
    return torch.compile(fn, fullgraph=True, backend="aot_eager")


def assert_same(module, *args):
    outputs = compiled(module)(*args), module(*args)
    assert error(*outputs) < 1e-5
    grads = (
        torch.autograd.grad(y.square().sum(), list(module.parameters()), allow_unused=True) for y in outputs
    )
    got, wanted = (torch.cat([g.flatten() for g in group if g is not None]) for group in grads)
    assert error(got, wanted) < 1e-4


@pytest.mark.parametrize("method", ["direct", "transfer", "chunked", "triton", "forward"])
def test_s4(method):
    assert_same(S4DPLR(3, 6).to(DEVICE), torch.randn(2, 37, 3, device=DEVICE), method)


@pytest.mark.parametrize("method", [None, "materialized", "all_templates", "triton"])
def test_gpt(method):
    model = GPT(GPTConfig(1, 1, 8, 50, remixed=method is not None, templates=2)).to(DEVICE)
    model.use_method(method)
    assert_same(model, torch.randint(50, (1, 70), device=DEVICE))


@pytest.mark.parametrize("method", ["multinomial", "gumbel", "triton"])
def test_sampler(method):
    weight, hidden = torch.randn(90, 16, device=DEVICE), torch.randn(3, 16, device=DEVICE)
    tokens = compiled(sample)(weight, hidden, torch.tensor(1e-4, device=DEVICE), method)
    assert torch.equal(tokens[:, 0], (hidden @ weight.T).argmax(1))
