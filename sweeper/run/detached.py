"""`sweeper.sweep`: the command in a fresh interpreter, as the caller's may have CUDA open."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from sweeper.errors import Refused

if TYPE_CHECKING:
    import pandas as pd

_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from sweeper.run.detached import main; sys.exit(main(sys.argv[2], sys.argv[3:]))"
)


def main(answer: str, argv: list[str]) -> int:
    from sweeper import cli

    def tell(news: dict[str, object]) -> None:
        Path(answer).write_text(json.dumps(news))

    return cli.main(argv, tell)


def sweep(argv: Sequence[str], quiet: bool) -> pd.DataFrame:
    import pandas as pd

    from sweeper.store import Store

    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder) / "answer.json"
        paths = json.dumps([os.path.abspath(entry) for entry in sys.path])
        status, last = _relay([sys.executable, "-u", "-P", "-c", _BOOT, paths, str(answer), *argv], quiet)
        news = json.loads(answer.read_text()) if answer.exists() else {}
    if "refused" in news:
        raise Refused(news["refused"])
    if "cases" in news:
        return pd.DataFrame(news["cases"])
    if status not in (0, 1) or "out" not in news:
        raise RuntimeError(f"the sweep stopped with status {status}: {last}")
    frame = Store(news["out"]).frame("results")
    frame.attrs.update(out=news["out"], status=status)
    return frame


def _relay(command: list[str], quiet: bool) -> tuple[int, str]:
    """Through `sys.stdout`, which is all that a notebook shows. Returns the status and the last lines."""
    last = ["", ""]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdin": subprocess.DEVNULL}
    with subprocess.Popen(command, text=True, errors="replace", **options) as process:  # type: ignore[call-overload]
        try:
            for line in process.stdout:
                last = [last[1], line.strip()]
                if not quiet:
                    print(line, end="", flush=True)
        except BaseException:
            process.send_signal(signal.SIGINT)
            print(process.communicate()[0], end="")
            raise
    return process.returncode, " ".join(last).strip()
