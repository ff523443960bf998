"""The remixed and dense layers and GPTs as sweeper workloads."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from sweeper.models.remixed import checkpoint
from sweeper.models.remixed.gpt import GPT, GPTConfig
from sweeper.models.remixed.layer import DenseLinear, RemixedLinear
from sweeper.models.support import require_flags, require_whole, skip_without_triton
from sweeper.workload import Case, Skip, Workload

CHECKED_NUMBERS = 2**24  # the widest float64 tensor of a reference
DEFAULT_LENGTH = 512


def validate_linear(in_ratio: float, out_ratio: float, context: bool = True, **sizes: int) -> None:
    require_whole(**sizes)
    require_flags(context=context)
    for name, ratio in (("in_ratio", in_ratio), ("out_ratio", out_ratio)):
        if type(ratio) not in (int, float) or not 0 < ratio < math.inf:
            raise ValueError(f"{name} must be a number above 0; got {ratio!r}")


def _features(case: Case, ratio: float) -> int:
    if abs(case.d_model * ratio - round(case.d_model * ratio)) > 1e-9:
        raise ValueError(f"d_model={case.d_model} times the ratio {ratio} is not a whole number")
    return round(case.d_model * ratio)


def _activations(case: Case, width: int) -> Tensor:
    return torch.randn(case.batch_size, case.seq_len, width, dtype=case.dtype, device=case.device)


def _rows(length: int, widest: int) -> int:
    return max(1, CHECKED_NUMBERS // (length * widest))


def remixed_linear(case: Case, in_ratio: float, out_ratio: float, context: bool, **sizes: int) -> Workload:
    skip_without_triton(case)
    I, O, d = _features(case, in_ratio), _features(case, out_ratio), case.d_model
    with case.device:
        layer = RemixedLinear(I, O, d, d, method=case.method, **sizes)
        layer.randomize()
    inputs = [_activations(case, width) for width in ((I, d) if context else (I,))]
    return Workload(layer, inputs, layer.reference, check_rows=_rows(case.seq_len, max(I, O, d)))


def dense_linear(case: Case, in_ratio: float, out_ratio: float) -> Workload:
    I, O = _features(case, in_ratio), _features(case, out_ratio)
    layer = DenseLinear(I, O, bias=False, device=case.device)
    return Workload(
        fn=layer,
        inputs=(_activations(case, I),),
        reference=lambda x: x.double() @ layer.weight.double().T,
        check_rows=_rows(case.seq_len, max(I, O)),
    )


def validate_gpt(checkpoint_dir: Any, step: Any, **sizes: Any) -> None:
    require_whole(n_head=sizes["n_head"])
    GPTConfig(n_embd=2 * sizes["n_head"], **sizes)
    if step is not None and (type(step) is not int or step < 0):
        raise ValueError(f"step must be a whole number; got {step!r}")
    if step is not None and checkpoint_dir is None:
        raise ValueError("step needs a checkpoint_dir")


def dense_gpt(case: Case, checkpoint_dir: str | None, step: int | None, **sizes: Any) -> Workload:
    return _gpt(case, False, checkpoint_dir, step, sizes)


def remixed_gpt(case: Case, checkpoint_dir: str | None, step: int | None, **sizes: Any) -> Workload:
    return _gpt(case, True, checkpoint_dir, step, sizes)


def _gpt(case: Case, remixed: bool, folder: str | None, step: int | None, sizes: dict[str, Any]) -> Workload:
    skip_without_triton(case)
    if folder is None:
        with case.device:
            model = GPT(GPTConfig(n_embd=case.d_model, sequence_len=DEFAULT_LENGTH, remixed=remixed, **sizes))
            for layer in model.remixed_layers():
                layer.randomize()
    else:
        weights, meta = checkpoint.locate(str(folder), step)
        step = int(weights.stem.removeprefix("model_"))
        if checkpoint.read_config(meta).remixed != remixed:
            raise Skip(f"{folder} holds a {'dense' if remixed else 'remixed'} checkpoint")
        model = checkpoint.load_checkpoint(str(folder), step).to(case.device)
    config, length = model.config, case.seq_len or model.config.sequence_len
    model.use_method(case.method)

    def reference(ids: Tensor, dtype: torch.dtype) -> Tensor:
        model.use_method("all_templates")
        try:
            return model(ids, torch.float64)
        finally:
            model.use_method(case.method)

    widest = max(config.vocab_size, config.n_head * length, 4 * config.n_embd * config.templates)
    return Workload(
        fn=model,
        inputs=(torch.randint(config.vocab_size, (case.batch_size, length), device=case.device),),
        kwargs={"dtype": case.dtype},
        reference=reference,
        check_rows=_rows(length, widest),
        sizes={"d_model": config.n_embd, "seq_len": length, "step": step}
        | {k: getattr(config, k) for k in sizes},
        metrics=lambda: {"parameters": sum(parameter.numel() for parameter in model.parameters())},
    )
