"""What `cachedata run` says of the loaders when the script has ended."""

import json
import sys
from dataclasses import dataclass, field
from typing import Any

from ...loader.stats import Stats
from ...loader.torch_iterator import length_of
from ...runtime.progress import say

_ROWS = 20


@dataclass
class _Row:
    """The loaders that one line has made over like datasets, as in a function that is called each epoch."""

    reason: str | None
    stats: dict[int, Stats] = field(default_factory=dict)


class Report:
    def __init__(self) -> None:
        self._rows: dict[tuple[str, str, int | None, str | None], _Row] = {}

    def add(
        self, line: str, dataset: Any, reason: str | None, route: str | None, stats: Stats | None = None
    ) -> None:
        """Note a loader. One that was left as it is has no route."""
        row = self._rows.setdefault((line, type(dataset).__name__, length_of(dataset), route), _Row(reason))
        if stats is not None:
            row.stats[id(stats)] = stats

    def show(self, as_json: bool) -> None:
        entries = self._entries()
        if as_json:
            print(json.dumps(entries, indent=2), file=sys.__stdout__, flush=True)
        elif entries:
            say("the script's loaders", *_as_lines(entries))
        else:
            say("the script iterated over no DataLoader in its first process")

    def _entries(self) -> list[dict[str, Any]]:
        entries = []
        for key, row in self._rows.items():
            all_stats = list(row.stats.values())
            records = [record for stats in all_stats for record in stats.epochs]
            entries.append(
                dict(zip(("loader", "dataset", "samples", "route"), key, strict=True))
                | {
                    "build_seconds": max((stats.build_seconds for stats in all_stats), default=0.0),
                    "epochs": len(records),
                    "seconds": sum(record.seconds for record in records),
                    "wait_seconds": sum(record.wait_seconds for record in records),
                    "uncached_because": row.reason,
                    # The first epoch loads the kernels.
                    "verdict": all_stats[-1]._verdict(records[1:] or records) if records else None,
                }
            )
        return entries


def _as_lines(entries: list[dict[str, Any]]) -> list[str]:
    rows: list[tuple[str, ...]] = [
        ("Loader", "Dataset", "Samples", "Route", "Build", "Epochs", "Time", "Waiting")
    ]
    notes = []
    for entry in entries[:_ROWS]:
        samples = "" if entry["samples"] is None else f"{entry['samples']:,}"
        share = entry["wait_seconds"] / (entry["seconds"] or 1)
        times = (
            f"{entry['build_seconds']:.1f} s",
            str(entry["epochs"]),
            f"{entry['seconds']:.1f} s",
            f"{entry['wait_seconds']:.1f} s ({share:.0%})",
        )
        route = (entry["route"], *times) if entry["route"] else ("not swapped", "", "", "", "")
        rows.append((entry["loader"], entry["dataset"], samples, *route))
        if entry["uncached_because"]:
            notes.append(f"{entry['loader']}: {entry['uncached_because'].rstrip('.')}.")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if len(entries) > _ROWS:
        table.append(f"and {len(entries) - _ROWS:,} more, which --json lists")
    longest = max(entries, key=lambda entry: entry["seconds"])
    when = ", after its first epoch" if longest["epochs"] > 1 else ""
    name = f"{longest['dataset']} of {longest['loader']}"
    verdict = f"{name}{when}: {longest['verdict']}".splitlines() if longest["verdict"] else []
    return [*table, *dict.fromkeys(notes), *verdict]
