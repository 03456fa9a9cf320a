"""Print result files as one Markdown table: python -m bench.report FILE...

Where a server has measured a workload in several launches, the last one counts.
"""

import itertools
import json
import math
import statistics
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

PEERS = ("vLLM", "CTranslate2", "transformers")
_UNITS = {
    "tokens_per_s": "tokens/s",
    "requests_per_s": "requests/s",
    "latency_p50_ms": "ms",
    "gap_p99_ms": "99th-percentile gap, ms",
    "seconds": "s",
}

Record = dict[str, Any]


def read(paths: Iterable[Path]) -> list[Record]:
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def table(records: Iterable[Record]) -> str:
    """Medians, with the least and the most of the runs. A ratio above 1 is always in Tercet's favour."""
    rows: dict[tuple[str, str], dict[str, list[Record]]] = {}
    for record in sorted(records, key=lambda record: record["launch"]):
        runs = rows.setdefault((record["workload"], record["headline"]), {}).setdefault(record["server"], [])
        runs[:] = [*(run for run in runs if run["launch"] == record["launch"]), record]
    servers = list(dict.fromkeys(server for row in rows.values() for server in row))
    ours, peers = [server for server in servers if server not in PEERS], [peer for peer in PEERS if peer in servers]
    compared = list(itertools.product(ours, peers))
    lines = [["Workload", *ours, *peers, *(f"{server} / {peer}" for server, peer in compared)]]
    lines.append(["---"] * len(lines[0]))
    for (workload, figure), row in rows.items():
        cells = [_cell(row.get(server, []), figure) for server in ours + peers]
        ratios = [_ratio(row.get(server, []), row.get(peer, []), figure) for server, peer in compared]
        lines.append([f"`{workload}`, {_UNITS[figure]}", *cells, *ratios])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _values(runs: list[Record], figure: str) -> list[float]:
    return [run[figure] for run in runs if figure in run]


def _number(value: float) -> str:
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value)))}f}" if value else "0"


def _cell(runs: list[Record], figure: str) -> str:
    values = _values(runs, figure)
    if not values:
        if ceilings := _values(runs, "ceiling"):
            return f"under {_number(ceilings[0])}"
        return "failed" if _values(runs, "error") else ""
    text = _number(statistics.median(values))
    if len(values) > 1:
        text += f" ({_number(min(values))} to {_number(max(values))})"
    if min(_values(runs, "grammar_held"), default=1) < 1:
        text += ", grammar dropped"
    return text + ", then failed" * bool(_values(runs, "error"))


def _ratio(ours: list[Record], theirs: list[Record], figure: str) -> str:
    mine, measured = _values(ours, figure), _values(theirs, figure)
    peers = measured or _values(theirs, "ceiling")
    if not mine or not peers:
        return ""
    ratio = statistics.median(mine) / statistics.median(peers)
    return f"{'' if measured else 'over '}{ratio if figure.endswith('_per_s') else 1 / ratio:.2f}x"


if __name__ == "__main__":
    print(table(read(map(Path, sys.argv[1:]))))
