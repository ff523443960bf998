import json
import re
import shutil

import numpy as np
import pytest
import torch
from helpers import DEVICE, QUICK, TOLERANCE, error, sweep, use_dtype

from sweeper.models.remixed import GPT, CheckpointError, GPTConfig, load_checkpoint
from sweeper.models.remixed.attention import attend, dense


def golden_error(model, folder):
    data = np.load(folder / "expected.npz")
    return error(model.to(DEVICE)(torch.tensor(data["ids"], device=DEVICE)), torch.tensor(data["logits"]))


@pytest.mark.parametrize(
    ("kind", "method"),
    [("dense", "torch"), *(("remixed", m) for m in ("materialized", "all_templates", "triton"))],
)
def test_golden(golden, kind, method):
    model = load_checkpoint(golden / f"gpt_{kind}")
    model.use_method(method)
    with torch.no_grad():
        assert golden_error(model, golden / f"gpt_{kind}") < 1e-5


@pytest.mark.parametrize(("remixed", "count"), [(False, 286_262_424), (True, 791_881_056)])
def test_d12_parameter_counts(remixed, count):
    with torch.device("meta"):
        model = GPT(GPTConfig(12, 6, 768, 32768, remixed=remixed))
    assert sum(parameter.numel() for parameter in model.parameters()) == count


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("length", "window", "width"), [(1, 4, 8), (9, 8, 6), (10, 8, 8), (37, 8, 10), (37, None, 8)]
)
def test_attention_and_its_gradients_match_the_definition(dtype, length, window, width):
    inputs = [
        torch.randn(2, length, 3, width, device=DEVICE).to(use_dtype(dtype)).requires_grad_()
        for _ in range(3)
    ]
    outputs = attend(*inputs, window), dense(*(t.double() for t in inputs), window)
    assert error(*outputs) < TOLERANCE[dtype]
    grad = torch.randn_like(outputs[0])
    got, wanted = (torch.cat(torch.autograd.grad(y, inputs, grad.to(y))) for y in outputs)
    assert error(got, wanted) < 3 * TOLERANCE[dtype]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_windowed_attention_holds_no_scores(dtype):
    q = torch.randn(1, 32768, 2, 16, device="cuda").to(use_dtype(dtype))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    attend(q, q, q, 256)
    assert torch.cuda.max_memory_allocated() - before < 32768 * 2 * 257 * q.element_size()


class Folder:
    """A copy of the golden remixed checkpoint, to be changed."""

    def __init__(self, source, path):
        self.source, self.path = source, path
        self.weights, self.meta = path / "model_000100.pt", path / "meta_000100.json"
        for file in (self.weights, self.meta):
            shutil.copyfile(source / file.name, file)

    def edit_state(self, change):
        torch.save(change(torch.load(self.weights)), self.weights)

    def edit_config(self, name, value):
        meta = json.loads(self.meta.read_text())
        options = meta["model_config"]["remixed_linear_kwargs"]
        (options if name in options else meta["model_config"])[name] = value
        self.meta.write_text(json.dumps(meta))


@pytest.fixture
def folder(golden, tmp_path):
    return Folder(golden / "gpt_remixed", tmp_path)


def test_other_spellings_of_the_keys(folder):
    def respell(state):
        for name in list(state):
            if name.endswith("template_bank"):
                state |= {f"{name}.{k}": t.clone() for k, t in reversed(list(enumerate(state.pop(name))))}
            if name.endswith("template_route"):
                state[name.replace("template_route", "_qrouter.route_proj")] = state.pop(name).T
        return {f"module._orig_mod.{name}": tensor for name, tensor in state.items()}

    folder.edit_state(respell)
    assert golden_error(load_checkpoint(folder.path), folder.source) < 1e-5


def test_the_highest_step_goes_by_number(folder):
    shutil.copy(folder.weights, folder.path / "model_1000000.pt")
    shutil.copy(folder.meta, folder.path / "meta_1000000.json")
    shutil.copy(folder.meta, folder.path / "meta_999999.json")
    (folder.path / "model_999999.pt").write_bytes(b"")
    assert golden_error(load_checkpoint(folder.path), folder.source) < 1e-5
    with pytest.raises(CheckpointError, match="model_999999"):
        load_checkpoint(folder.path, step=999999)
    with pytest.raises(CheckpointError, match=r"model_000005\.pt: no such file"):
        load_checkpoint(folder.path, step=5)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("template_topk", 2),
        ("p28_chunk_routing_size", 0),
        ("use_basis_gate", True),
        ("operator_modulation", "lie"),
        ("n_kv_head", 1),
        ("window_pattern", "SX"),
    ],
)
def test_other_variants_are_refused_by_name(folder, name, value):
    folder.edit_config(name, value)
    with pytest.raises(CheckpointError, match=rf"meta_000100\.json.*{name}"):
        load_checkpoint(folder.path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: f.weights.write_bytes(f.weights.read_bytes()[:5000]), "model_000100.pt: cut off"),
        (lambda f: f.meta.write_bytes(f.meta.read_bytes()[:50]), "meta_000100.json: cut off"),
        (lambda f: f.meta.unlink(), "meta_000100.json: No such file"),
        (lambda f: f.meta.write_text("[]"), "meta_000100.json: model_config"),
        (lambda f: f.weights.unlink(), "holds no model_"),
        (lambda f: f.edit_state(lambda s: s | {"extra": torch.ones(1)}), "left over: extra"),
        (
            lambda f: f.edit_state(lambda s: {k: v for k, v in s.items() if k != "x0_lambdas"}),
            "missing: x0_lambdas",
        ),
        (lambda f: f.edit_state(lambda s: s | {"x0_lambdas": torch.ones(3)}), "x0_lambdas has shape [3]"),
        (lambda f: f.edit_state(lambda s: s | {"code": f.path}), "objects other than tensors"),
    ],
)
def test_a_bad_checkpoint_gets_one_line(folder, damage, message):
    damage(folder)
    with pytest.raises(CheckpointError, match=re.escape(message)) as caught:
        load_checkpoint(folder.path)
    assert "\n" not in str(caught.value)


def test_each_checkpoint_is_measured_once_at_its_own_sizes(golden, tmp_path):
    folders = f"model.checkpoint_dir={golden / 'gpt_dense'},{golden / 'gpt_remixed'}"
    rows, shown = sweep(
        tmp_path, "model=dense_gpt,remixed_gpt", folders, "phase=forward", "dtype=fp32", *QUICK
    )
    ok = rows[rows.status == "ok"]
    assert sorted(ok.method) == ["all_templates", "materialized", "torch"]
    assert set(rows.status) == {"ok", "skipped"} and len(rows) == 8
    sizes = ["d_model", "seq_len", "model.vocab_size", "model.step", "tokens"]
    assert ok[sizes].drop_duplicates().values.tolist() == [[32, 300, 50, 100, 600]]
    assert "transformer.h.*.attn" in shown
