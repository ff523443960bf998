"""The command line."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from rich.console import Console

from sweeper.errors import Refused
from sweeper.files import output_folder

_EXAMPLES = """\
examples:
  python -m sweeper -m dtype=bf16,fp32 seq_len=512,2048
  python -m sweeper model=s4_dplr model.rank=1,2 method=direct,triton phase=forward
  python -m sweeper --config-dir my_conf model=my_model
  python -m sweeper report outputs/example

keys:
  model, model.<name>, method, dtype, shape, batch_size, seq_len, d_model, sweep, phase, timer,
  compile, device, seed, timeout_s, ceilings, timing.*, profile.*, out, retry
"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refused(f"{message} (see --help)")


def main(argv: Sequence[str]) -> int:
    # Markup is off so that users' names and errors stay text. Logs and pipes get unbroken lines.
    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 200)
    try:
        if list(argv[:1]) == ["report"]:
            return _report(argv[1:], console)
        return _sweep(argv, console)
    except Refused as error:
        print(f"sweeper: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _sweep(argv: Sequence[str], console: Console) -> int:
    from sweeper.plan.grid import options
    from sweeper.run import sweep

    groups = "".join(f"  {g}: {', '.join(options(g, []))}\n" for g in ("model", "dtype", "shape", "sweep"))
    parser = _Parser(
        prog="python -m sweeper",
        description="Check, time and profile every point of a grid.",
        epilog=f"{_EXAMPLES}\nchoices:\n{groups}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value[,value...]")
    parser.add_argument(
        "-m", "--multirun", action="store_true", help="optional: a list of values always sweeps"
    )
    parser.add_argument(
        "-cd", "--config-dir", action="append", default=[], help="a folder of your own configs"
    )
    args = parser.parse_intermixed_args(argv)
    config_dirs = [Path(folder).expanduser().absolute() for folder in args.config_dir]
    for folder in config_dirs:
        if not folder.is_dir():
            raise Refused(f"--config-dir {folder} is not a folder")
    return sweep.run(args.overrides, config_dirs, console)


def _report(argv: Sequence[str], console: Console) -> int:
    from sweeper.analyze.results import Results
    from sweeper.report.summary import summarize

    parser = _Parser(
        prog="python -m sweeper report", description="Redraw tables and plots from stored results."
    )
    parser.add_argument("folders", nargs="+", metavar="DIR")
    parser.add_argument("--out", help="where to write; by default into DIR, or for several a new folder")
    args = parser.parse_intermixed_args(argv)
    folders = [Path(folder).expanduser() for folder in args.folders]
    results = Results(folders)
    summarize(results, folders[0] if len(folders) == 1 and not args.out else output_folder(args.out), console)
    return 0
