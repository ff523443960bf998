"""Eager calls go round the custom operators. Both ways must give the same."""

import pytest
import torch
from helpers import DEVICE
from torch.utils._python_dispatch import TorchDispatchMode

from sweeper.models.remixed import RemixedLinear
from sweeper.models.s4_dplr import S4DPLR

pytestmark = pytest.mark.triton


class Names(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.add(func.name())
        return func(*args, **kwargs or {})


def layer_of(name):
    if name == "s4_dplr":
        layer = S4DPLR(4, 6).to(DEVICE)
        return layer, lambda x: layer(x, "triton")
    layer = RemixedLinear(4, 5, 6, 4, templates=3, chunk_size=8, gate_rank=2, method="triton").to(DEVICE)
    layer.randomize()
    return layer, lambda x: layer(x, x)


@pytest.mark.parametrize("name", ["s4_dplr", "remixed"])
def test_a_dispatch_mode_sees_the_operators_and_changes_nothing(name):
    (layer, call), x = layer_of(name), torch.randn(2, 19, 4, device=DEVICE, requires_grad=True)

    def step():
        y = call(x)
        return y, *torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])

    with Names() as names:
        watched = step()
    assert {f"sweeper::{name}", f"sweeper::{name}_backward"} <= names.seen
    assert all(map(torch.equal, watched, step()))


@pytest.mark.parametrize("name", ["s4_dplr", "remixed"])
def test_a_second_derivative_is_refused_and_not_taken_as_zero(name):
    (_, call), x = layer_of(name), torch.randn(1, 9, 4, device=DEVICE, requires_grad=True)
    (d_x,) = torch.autograd.grad(call(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        (d_x.square().sum() + x.sum()).backward()


@pytest.mark.parametrize("name", ["s4_dplr", "remixed"])
def test_a_parameter_that_changes_before_the_backward_pass_is_noticed(name):
    layer, call = layer_of(name)
    y = call(torch.randn(1, 9, 4, device=DEVICE))
    with torch.no_grad():
        next(layer.parameters()).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.slow
@pytest.mark.parametrize("gated", [False, True])
def test_the_remixed_operator_describes_itself_truly(gated):
    shapes = [(2, 19, 6), (2, 3, 4), (6,), (6,), (4, 3), (3, 5, 6), (5,)] + [(2, 19, 2), (2, 5), (1,)] * gated
    operands = [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in shapes]
    outcomes = torch.library.opcheck(
        torch.ops.sweeper.remixed, (operands, 1e-5, 8, True), test_utils=("test_schema", "test_faketensor")
    )
    y, *kept = (t.detach() for t in torch.ops.sweeper.remixed(operands, 1e-5, 8, True))
    arguments = y, [t.detach() for t in operands], kept, 1e-5, 8
    backward = torch.library.opcheck(torch.ops.sweeper.remixed_backward, arguments)
    assert set(outcomes.values()) == set(backward.values()) == {"SUCCESS"}
