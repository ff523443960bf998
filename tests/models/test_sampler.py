import subprocess
import sys

import pytest
import torch
from helpers import DEVICE, KERNEL_DTYPES, TOLERANCE, error, use_dtype
from scipy.stats import chisquare

from sweeper.models.sampling import sample
from sweeper.models.sampling.goodness import p_value
from sweeper.models.sampling.workload import check

ON_GPU = DEVICE == "cuda"
METHODS = ["multinomial", "gumbel", pytest.param("triton", marks=pytest.mark.triton)]
SPECIALIZED = {"warp_specialize": True}


def problem(vocabulary, width, rows, dtype=torch.float32, temperature=0.8):
    weight = (torch.randn(vocabulary, width, device=DEVICE) * 2 / width**0.5).to(dtype)
    return weight, torch.randn(rows, width, device=DEVICE).to(dtype), torch.tensor(temperature, device=DEVICE)


def softmax(weight, hidden, temperature):
    return (hidden.double() @ weight.double().T / temperature).softmax(-1)


def scipy_p(tokens, probabilities):
    """Token by token, with rare ones pooled into bins of at least 20 expected draws."""
    order = probabilities.argsort()
    expected = (probabilities * len(tokens))[order].cpu()
    observed = torch.bincount(tokens, minlength=len(order))[order].double().cpu()
    bins = (expected.cumsum(0) // 40).clamp_min(1).unique(return_inverse=True)[1]
    return chisquare(torch.bincount(bins, observed), torch.bincount(bins, expected)).pvalue


@pytest.mark.parametrize(
    ("method", "tiling"), [("multinomial", None), ("gumbel", None), ("triton", None), ("triton", SPECIALIZED)]
)
def test_draws_follow_the_softmax(method, tiling):
    weight, hidden, temperature = problem(150, 16, 1, torch.float16)
    same = hidden.expand(128, -1)
    tokens = sample(weight, same, temperature, method, 512 if ON_GPU else 12, tiling=tiling)
    assert scipy_p(tokens.flatten(), softmax(weight, hidden, temperature)[0]) > 1e-4
    # Rows that shared a stream would be equal, and so would samples.
    assert len(tokens.unique(dim=0)) == 128 and tokens.unique(dim=1).shape == tokens.shape


@pytest.mark.triton
def test_single_draws_from_few_rows_follow_the_softmax():
    weight, hidden, temperature = problem(*((151_936, 64) if ON_GPU else (600, 16)), 1, torch.float16)
    probabilities, calls = softmax(weight, hidden, temperature)[0], 8000 if ON_GPU else 40
    tokens, biased = (
        torch.cat([sample(weight, hidden.expand(15, -1), tau) for _ in range(calls)], 1)
        for tau in (temperature, temperature * (1.03 if ON_GPU else 1.5))
    )
    assert scipy_p(tokens.flatten(), probabilities) > 1e-4 > scipy_p(biased.flatten(), probabilities)
    assert len(tokens.unique(dim=0)) == 15


@pytest.mark.triton
def test_few_rows_in_a_tile_fixed_smaller_still():
    weight, tiling = torch.randn(300, 256, device=DEVICE), {"block_h": 8}
    tokens = sample(weight, weight[:12], torch.tensor(1.0, device=DEVICE), tiling=tiling)
    assert tokens.flatten().tolist() == list(range(12))  # each row is most like itself


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "tiling"),
    [
        ("multinomial", None),
        ("gumbel", None),
        pytest.param("triton", None, marks=pytest.mark.gpu),
        pytest.param("triton", SPECIALIZED, marks=pytest.mark.gpu),
    ],
)
def test_a_real_vocabulary(method, tiling):
    weight, hidden, temperature = problem(151_936, 64, 2, torch.bfloat16)
    count = 50_000 if ON_GPU else 1000
    tokens = sample(weight, hidden, temperature, method, count, tiling=tiling)
    probabilities = softmax(weight, hidden, temperature)
    assert min(scipy_p(*row) for row in zip(tokens, probabilities, strict=True)) > 1e-4
    assert p_value(tokens, probabilities) > 1e-4
    # With only 50,000 draws, a bias of 3% escapes in one of the rows a fifth of the time.
    warmer, count = (1.03, 2 * count) if ON_GPU else (1.25, count)
    biased = sample(weight, hidden, temperature * warmer, method, count, tiling=tiling)
    assert max(scipy_p(*row) for row in zip(biased, probabilities, strict=True)) < 1e-4
    assert p_value(biased, probabilities) < 1e-6


def test_the_runners_test_is_calibrated():
    probabilities = softmax(*problem(700, 8, 1)).cpu()
    values = torch.tensor(
        [p_value(torch.multinomial(probabilities, 2000, True), probabilities) for _ in range(300)]
    )
    assert 0.01 < (values < 0.1).float().mean() < 0.15


def gumbel_in_bf16(logits, count):
    noise = (
        -torch.rand(len(logits), count, logits.shape[1], device=DEVICE).bfloat16().clamp(1e-9, 0.996).log()
    )
    return (logits[:, None] - noise.log()).argmax(-1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "broken",
    [
        lambda logits, count: torch.multinomial((logits / 1.1).softmax(-1), count, True),
        lambda logits, count: torch.multinomial(logits[:, :-128].softmax(-1), count, True),
        lambda logits, count: torch.multinomial(logits.softmax(-1), 1).expand(-1, count),
        lambda logits, count: torch.multinomial(
            logits.softmax(-1), count, True, generator=torch.Generator(DEVICE).manual_seed(1)
        ),
        lambda logits, count: torch.multinomial(logits.softmax(-1), count, True) + 1000,
        gumbel_in_bf16,
    ],
)
def test_the_runners_check_rejects_a_biased_sampler(broken):
    weight, hidden, _ = problem(4000, 32, 4)
    settings = {"num_samples": 1, "greedy": False, "return_logits": False}

    def verdict(draw):
        return check(
            weight, hidden, 1.0, settings, 1e-4, lambda num_samples=1: draw(hidden @ weight.T, num_samples)
        )

    assert verdict(lambda logits, count: torch.multinomial(logits.softmax(-1), count, True)) is None
    with pytest.raises(AssertionError):
        verdict(broken)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("sizes", [(1, 1, 1), (301, 37, 5), (257, 72, 131)], ids=str)
def test_greedy_and_logits_at_awkward_sizes(method, dtype, sizes):
    weight, hidden, temperature = problem(*sizes, use_dtype(dtype))
    # Every logit is negative, so a padding row's 0 would win.
    weight, hidden = -weight.abs(), hidden.abs()
    options = {"tiling": {"block_v": 128, "num_stages": 3, "num_warps": 8, "block_d": 32, "block_h": 64}}
    tokens, logits = sample(
        weight, hidden, temperature, method, 2, greedy=True, return_logits=True, **options
    )
    expected = hidden.double() @ weight.double().T
    assert logits.dtype == torch.float32 and error(logits, expected) < TOLERANCE[dtype]
    assert torch.equal(logits.gather(1, tokens), logits.amax(1, keepdim=True).expand(-1, 2))
    assert sample(weight, hidden, temperature, method, 3, **options).max() < len(weight)


@pytest.mark.triton
@pytest.mark.parametrize("tiling", [None, SPECIALIZED])
def test_a_cold_temperature_picks_the_largest_logit(tiling):
    weight, hidden, temperature = problem(333, 24, 70, torch.float16, temperature=1e-6)
    tokens, logits = sample(weight, hidden, temperature, return_logits=True, tiling=tiling)
    assert error(logits, hidden.double() @ weight.double().T) < 1e-5
    assert torch.equal(tokens[:, 0], logits.argmax(1))
    assert torch.equal(sample(weight, hidden, temperature, greedy=True, tiling=tiling), tokens)


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", [None, SPECIALIZED])
def test_many_tiles_for_each_program(tiling):
    weight, hidden, temperature = problem(40_001, 328, 201, torch.bfloat16, temperature=1e-6)
    tokens, logits = sample(weight, hidden, temperature, return_logits=True, tiling=tiling)
    assert error(logits, hidden.double() @ weight.double().T) < 1e-5
    assert (logits.amax(1, keepdim=True) - logits.gather(1, tokens)).max() < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("tiling", [None, SPECIALIZED])
def test_a_neighbour_on_the_card_does_not_change_the_logits(tiling):
    arguments = problem(151_936, 1024, 64, torch.bfloat16)
    alone = sample(*arguments, return_logits=True, tiling=tiling)[1]
    code = "import torch; x = torch.ones(2**24).cuda(); print(flush=True)\nwhile x.neg_().sum(): pass"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as neighbour:
        try:
            neighbour.stdout.readline()
            wrong = [
                (sample(*arguments, return_logits=True, tiling=tiling)[1] != alone).any() for _ in range(2000)
            ]
            assert not torch.stack(wrong).any() and neighbour.poll() is None
        finally:
            neighbour.kill()


@pytest.mark.slow
@pytest.mark.triton
@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("sizes", [(1, 1, 1), (301, 37, 5), (2113, 600, 3)], ids=str)
def test_greedy_and_cold_draws_without_the_logits(dtype, sizes):
    weight, hidden, temperature = problem(*sizes, use_dtype(dtype), temperature=1e-6)
    weight, hidden, tiling = -weight.abs(), hidden.abs(), {"warp_specialize": False}
    expected = hidden.double() @ weight.double().T
    for greedy in (True, False):
        tokens = sample(weight, hidden, temperature, greedy=greedy, tiling=tiling)
        slack = (3e-3 if dtype == "tf32" else 1e-5) * expected.abs().max()
        assert (expected.amax(1, keepdim=True) - expected.gather(1, tokens)).max() <= slack


@pytest.mark.parametrize("method", METHODS)
def test_seeds(method):
    arguments = (*problem(200, 16, 16), method, 4)
    first, again, next_seed = (sample(*arguments, seed=seed) for seed in (5, 5, 6))
    assert torch.equal(first, again) and not torch.equal(first[:, 1:], next_seed[:, :-1])
    assert not torch.equal(first, next_seed) and not torch.equal(sample(*arguments), sample(*arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
def test_a_graph_freezes_neither_the_draws_nor_the_temperature(method):
    weight, hidden, temperature = problem(5000, 64, 16, torch.float16, temperature=1.0)
    greedy = sample(weight, hidden, temperature, method, greedy=True)
    sample(weight, hidden, temperature, method)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tokens = sample(weight, hidden, temperature, method)
    draws = []
    for value in (1.0, 1.0, 1e-5):
        temperature.fill_(value)
        graph.replay()
        draws.append(tokens.clone())
    assert not torch.equal(draws[0], draws[1]) and (draws[2] == greedy).sum() >= 15


@pytest.mark.triton
def test_a_group_is_drawn_fairly_where_each_lane_holds_several():
    from sweeper.kernels.sampling.pick import sample_pick

    logits = 1.5 * torch.randn(1, 22, device=DEVICE)
    logits[0, 5] = -60
    scores, tokens = logits.view(11, 2).logsumexp(1), torch.empty(400, dtype=torch.int64, device=DEVICE)
    key, one = torch.tensor([7], device=DEVICE), torch.ones(1, device=DEVICE)
    sample_pick[(400,)](one, one, one, key, scores, logits, tokens, 400, V=22, D=1, GROUP=2, BG=4, BD=16)
    assert scipy_p(tokens, logits[0].double().softmax(0)) > 1e-4 and 5 not in tokens
