import numpy as np
import pytest
import torch
from helpers import DEVICE, KERNEL_DTYPES, TOLERANCE, error, use_dtype

from sweeper.models.s4_dplr import S4DPLR

pytestmark = pytest.mark.triton
SIZES = [(1, 1, 1, 2, 1), (2, 333, 40, 34, 3), (3, 450, 5, 18, 17), (1, 37, 130, 6, 2)]
BACKWARD = [(2, 131, 5, 10, 2), (3, 690, 33, 18, 3)]
LARGE = [(5, 8191, 64, 256, 1), (7, 3001, 257, 130, 4), (1, 100_003, 24, 512, 70)]


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize(
    "size", SIZES + [pytest.param(size, marks=pytest.mark.gpu) for size in LARGE], ids=str
)
@torch.no_grad()
def test_forward_at_awkward_sizes(dtype, size):
    batch, length, d, n, rank = size
    layer = S4DPLR(d, n, rank, ternary=rank != 2).to(DEVICE)
    u = torch.randn(length, batch, d, device=DEVICE).to(use_dtype(dtype)).transpose(0, 1)
    y = layer(u, "triton")
    assert y.dtype == u.dtype and error(y, layer.reference(u)) < TOLERANCE[dtype]


@pytest.mark.parametrize("name", ["hippo", "ternary_rank2"])
def test_golden(golden, name):
    data = {key: torch.tensor(value) for key, value in np.load(golden / f"s4_dplr_{name}.npz").items()}
    layer = S4DPLR(len(data["D"]), *data["P"].shape, bool(data["ternary"]))
    layer.load_state_dict({key: data[key] for key in layer.state_dict()})
    assert error(layer.to(DEVICE)(data["x"].float().to(DEVICE), "triton"), data["y"]) < 1e-5


@pytest.mark.parametrize("chunks", range(2, 20))
def test_the_scan_for_every_count_of_chunks(chunks):
    from sweeper.kernels.s4.scan import scan

    carry, states = torch.randn(6, 6, device=DEVICE) / 3, torch.randn(2, chunks, 6, device=DEVICE)
    expected = states.double()
    for j in range(1, chunks):
        expected[:, j] += expected[:, j - 1] @ carry.double().T
    scan(states, carry, tensor_cores=False)
    assert error(states[:, :-1], expected[:, :-1]) < 1e-5


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize(
    "size", BACKWARD + [pytest.param(size, marks=pytest.mark.gpu) for size in LARGE[:2]], ids=str
)
def test_gradients(dtype, size):
    batch, length, d, n, rank = size
    layer = S4DPLR(d, n, rank, ternary=rank != 2).to(DEVICE)
    u = torch.randn(length, batch, d, device=DEVICE).to(use_dtype(dtype)).transpose(0, 1).requires_grad_()
    leaves, outputs = [u, *layer.parameters()], (layer(u, "triton"), layer.reference(u))
    # Four output gradients at once, since a scalar's gradient can land near 0 for any one.
    grads = [torch.randn_like(u) for _ in range(4 if DEVICE == "cuda" else 1)]
    got, wanted = (
        [torch.autograd.grad(y, leaves, grad.to(y), retain_graph=True) for grad in grads] for y in outputs
    )
    for place, name in enumerate(["u", *dict(layer.named_parameters())]):
        ours, theirs = (torch.stack([each[place] for each in side]) for side in (got, wanted))
        assert error(ours, theirs) < 3 * TOLERANCE[dtype], name


@torch.no_grad()
def test_cached_operators_give_the_same_result():
    layer, u = S4DPLR(5, 10, inference=True).to(DEVICE), torch.randn(2, 70, 5, device=DEVICE)
    for _ in range(2):
        assert error(layer(u, "triton"), layer.reference(u)) < 1e-5


@pytest.mark.gpu
@torch.no_grad()
def test_past_two_to_the_31_elements():
    layer, u = S4DPLR(64).cuda(), torch.randn(8200, 4099, 64, device="cuda", dtype=torch.bfloat16)
    assert error(layer(u, "triton")[-2:], layer.reference(u[-2:])) < 1e-2
