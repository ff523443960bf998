import numpy as np
import pytest
import torch
from helpers import DEVICE, TOLERANCE, error, use_dtype

from sweeper.models.s4_dplr import S4DPLR
from sweeper.models.s4_dplr.layer import MOST_GRIDS

METHODS = ["recurrent", "direct", "transfer", "chunked", "forward"]


@pytest.mark.parametrize("name", ["hippo", "ternary_rank2"])
@pytest.mark.parametrize("method", [*METHODS, "reference"])
def test_golden(golden, name, method):
    data = {key: torch.tensor(value) for key, value in np.load(golden / f"s4_dplr_{name}.npz").items()}
    layer = S4DPLR(len(data["D"]), *data["P"].shape, bool(data["ternary"])).double()
    layer.load_state_dict({key: data[key] for key in layer.state_dict()})
    y = layer.reference(data["x"]) if method == "reference" else layer(data["x"], method=method)
    assert error(y, data["y"]) < 1e-10


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("length", "d", "n", "rank"), [(1, 1, 2, 1), (16, 3, 6, 9), (33, 5, 10, 3), (257, 2, 4, 2)]
)
def test_outputs_and_gradients_at_awkward_sizes(method, length, d, n, rank):
    layer = S4DPLR(d, n, rank).double()
    u = torch.randn(d, length, 2, dtype=torch.float64).permute(2, 1, 0).requires_grad_()
    y, expected, grad = layer(u, method), layer.reference(u), torch.randn_like(u)
    assert error(y, expected) < 1e-10
    leaves = [u, *layer.parameters()]
    for got, wanted in zip(*(torch.autograd.grad(out, leaves, grad) for out in (y, expected)), strict=True):
        assert error(got, wanted) < 1e-8


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("method", METHODS)
def test_every_dtype_is_within_its_tolerance(dtype, method):
    layer, u = S4DPLR(8, rank=2).to(DEVICE), torch.randn(2, 600, 8, device=DEVICE).to(use_dtype(dtype))
    y = layer(u, method)
    assert y.dtype == u.dtype and error(y, layer.reference(u)) < TOLERANCE[dtype]


def test_the_ternary_gradient_passes_straight_through():
    ternary, plain = S4DPLR(3, 8, 2).double(), S4DPLR(3, 8, 2, ternary=False).double()
    P = ternary.P.detach()
    scale = P.abs().mean(0)
    plain.load_state_dict(ternary.state_dict() | {"P": scale * (P / scale).round().clamp(-1, 1)})
    u = torch.randn(1, 20, 3, dtype=torch.float64)
    for layer in (ternary, plain):
        layer(u).square().sum().backward()
    assert error(ternary.P.grad, plain.P.grad) < 1e-12


def test_a_zero_factor_is_no_division_by_zero():
    layer, u = S4DPLR(2, 4), torch.randn(1, 9, 2)
    layer.P.data.zero_()
    assert error(layer(u, "direct"), layer.reference(u)) < 1e-5


def test_the_grid_cache_is_bounded():
    layer = S4DPLR(2, 4)
    for length in range(1, 2 * MOST_GRIDS):
        layer(torch.randn(1, length, 2), "direct")
    assert len(layer.grids) == MOST_GRIDS


@pytest.mark.parametrize("method", METHODS)
@torch.no_grad()
def test_inference_caches_until_a_parameter_changes(method):
    layer, u = S4DPLR(3, 8, inference=True), torch.randn(2, 30, 3)
    first = layer(u, method)
    layer.B.data.mul_(2)  # unnoticed, which shows that the cache is in use
    assert torch.equal(layer(u, method), first)
    layer.B.mul_(2)
    assert error(layer(u, method), layer.reference(u)) < 1e-5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: S4DPLR(4, 7), "even"),
        (lambda: S4DPLR(4, 8, 0), "rank"),
        (lambda: S4DPLR(4, 8)(torch.randn(1, 5, 3)), "shape"),
        (lambda: S4DPLR(4, 8)(torch.randn(1, 5, 4), "fast"), "unknown method"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
