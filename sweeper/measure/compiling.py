"""What torch.compile did, in a process that compiles one method."""

import torch._dynamo
from torch._dynamo.utils import counters

from sweeper.records import Row


def forbid_silent_fallback() -> None:
    """By default Dynamo gives up after 8 recompiles and runs eagerly, which would be timed as compiled."""
    torch._dynamo.config.recompile_limit = 128
    torch._dynamo.config.fail_on_recompile_limit_hit = True


def reset() -> None:
    counters["graph_break"].clear()


def has_compiled() -> bool:
    return counters["stats"]["unique_graphs"] > 0


def graph_breaks() -> Row:
    breaks = counters["graph_break"]
    reasons = "; ".join(dict.fromkeys(str(reason).strip().splitlines()[0] for reason in breaks))
    return {"graph_breaks": sum(breaks.values()), "graph_break_reasons": reasons or None}
