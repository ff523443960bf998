"""The whole grid, expanded and validated before Hydra starts its first job."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_module
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, flag_override
from omegaconf.errors import OmegaConfBaseException

from sweeper import conf
from sweeper.errors import Refused, unknown
from sweeper.plan.job import Job, make_job, resolve
from sweeper.plan.overrides import Setting, literal, parse

CONF = Path(conf.__file__).parent
MAX_JOBS = 100_000


@dataclass(frozen=True)
class Grid:
    jobs: list[Job]
    overrides: list[str]  # what to hand to Hydra's multirun
    out: str | None


def options(group: str, config_dirs: Sequence[Path]) -> list[str]:
    folders = [folder / group for folder in (CONF, *config_dirs)]
    return sorted({p.relative_to(f).with_suffix("").as_posix() for f in folders for p in f.rglob("*.yaml")})


def flatten(tree: Any, prefix: str = "") -> dict[str, Any]:
    """Every key of a nested mapping, inner ones too, by its dotted name."""
    flat = {}
    for key, value in tree.items():
        flat[f"{prefix}{key}"] = value
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
    return flat


def plan(words: Sequence[str], config_dirs: Sequence[Path]) -> Grid:
    settings = [parse(word) for word in words]
    keys = [setting.key for setting in settings]
    for key in keys:
        if keys.count(key) > 1:
            raise Refused(f"{key} is given twice: give it once, with commas between its values")
    with initialize_config_module("sweeper.conf", version_base="1.3"):
        return _Planner(config_dirs).plan(settings)


class _Planner:
    """Composes once per choice of config files, and applies plain values itself: composing is slow."""

    def __init__(self, config_dirs: Sequence[Path]) -> None:
        self.config_dirs = config_dirs
        paths = literal([f"file://{folder}" for folder in config_dirs])
        self.search = [f"hydra.searchpath={paths}"] if config_dirs else []
        self.composed: dict[tuple[str, ...], DictConfig] = {}

    def plan(self, settings: list[Setting]) -> Grid:
        settings = self._with_named_grid(settings)
        if math.prod(len(setting.values) for setting in settings) > MAX_JOBS:
            raise Refused(f"the grid has more than {MAX_JOBS:,} jobs: split it")
        groups = [s for s in settings if self._is_composed(s)]
        bases = [self._compose([s.text(i) for s, i in picks]) for picks in _product(groups)]
        known = [flatten(OmegaConf.to_container(base)) for base in bases]
        settings = [s if s in groups else _routed(s, known) for s in settings]
        plain = [s for s in settings if s not in groups]
        jobs, outs = [], set()
        for base, picks in itertools.product(bases, _product(plain)):
            config = _applied(base, picks)
            jobs.append(make_job(resolve(config), base.hydra.runtime.choices.model))
            outs.add(config.out)
        if len(outs) > 1:
            raise Refused("out must be one folder: put quotes round a name that has a comma")
        methods = {method for job in jobs for method in job.known_methods}
        for method in {method for job in jobs for method in job.methods} - methods:
            raise unknown("method", method, methods | {"all"})
        # Hydra first composes with the default of every swept group, which may lack a key that the jobs have.
        swept = tuple(f"{s.key}." for s in groups if len(s.values) > 1)
        settings = [replace(s, prefix=s.prefix or "++") if s.key.startswith(swept) else s for s in settings]
        words = [s.text() for s in settings if s.key not in ("out", "hydra.sweeper.params")]
        out = outs.pop()
        return Grid(jobs, [*self.search, *words, "++hydra.sweeper.params=null"], out and str(out))

    def _is_composed(self, setting: Setting) -> bool:
        group = setting.key.partition("@")[0]
        return group.startswith(("hydra.", "hydra/")) or bool(options(group, self.config_dirs))

    def _with_named_grid(self, settings: list[Setting]) -> list[Setting]:
        """Spell out `hydra.sweeper.params`, so that they get the same checks. The command line wins."""
        groups = [s for s in settings if self._is_composed(s)]
        for setting in groups:
            if setting.key == "sweep" and len(setting.values) > 1:
                raise Refused("give one named sweep at a time; several can share one `out`")
            self._require_options(setting)
        params = self._compose([s.text(0) for s in groups]).hydra.sweeper.get("params") or {}
        named = [parse(f"{key}={v if isinstance(v, str) else literal(v)}") for key, v in params.items()]
        named = [s for s in named if s.key not in {given.key for given in settings}]
        for setting in named:
            self._require_options(setting)
        return named + settings

    def _require_options(self, setting: Setting) -> None:
        if not setting.prefix and (known := options(setting.key, self.config_dirs)):
            for value in setting.values:
                if str(value) not in known:
                    raise unknown(setting.key, value, known)

    def _compose(self, words: list[str]) -> DictConfig:
        key = tuple(words)
        if key not in self.composed:
            try:
                self.composed[key] = compose("config", self.search + words, return_hydra_config=True)
            except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
                text = " ".join(str(error).split("\n\n")[0].split()) or str(error.__cause__)
                raise Refused(f"cannot compose the config: {text}") from error
        return self.composed[key]


def _product(settings: list[Setting]) -> Iterator[tuple[tuple[Setting, int], ...]]:
    return itertools.product(*([(s, index) for index in range(len(s.values))] for s in settings))


def _routed(setting: Setting, known: list[dict[str, Any]]) -> Setting:
    """Refuse a key that no job has, and divert one that only some models have."""
    present = [setting.key in keys for keys in known]
    if setting.prefix == "+" and any(present):
        return replace(setting, prefix="++")
    if setting.prefix.startswith("+") or all(present):
        return setting
    if any(present) and setting.key.startswith("model.") and not setting.prefix:
        return replace(setting, prefix="++", key=setting.key.replace("model.", "model_overrides.", 1))
    public = {key for keys in known for key in keys if not key.startswith(("hydra", "model_overrides"))}
    raise unknown("key", setting.key, public | {"shape", "sweep"})


def _applied(base: DictConfig, picks: Sequence[tuple[Setting, int]]) -> DictConfig:
    config = copy.deepcopy(OmegaConf.masked_copy(base, [str(key) for key in base if key != "hydra"]))
    for setting, index in picks:
        try:
            with flag_override(config, "struct", not setting.prefix):
                if setting.prefix == "~":
                    parent, _, leaf = setting.key.rpartition(".")
                    if not parent:
                        raise Refused(f"{leaf} cannot be deleted")
                    del OmegaConf.select(config, parent)[leaf]
                else:
                    OmegaConf.update(config, setting.key, setting.values[index])
        except OmegaConfBaseException as error:
            raise Refused(f"cannot apply {setting.text(index)}: {str(error).splitlines()[0]}") from error
    return config
