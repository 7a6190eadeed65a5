"""Figures as Markdown, for docs/benchmarks.md."""

import json
import statistics
from pathlib import Path


def table(head, rows):
    lines = [f"| {' | '.join(map(str, cells))} |" for cells in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def spread(values, spec=",.0f", centre=statistics.median):
    """Format the centre, then the least and the most."""
    middle, least, most = (format(pick(values), spec) for pick in (centre, min, max))
    return f"{middle} ({least}\N{EN DASH}{most})"


def times(ratio):
    return f"{ratio:.{0 if ratio >= 20 else 1 if ratio >= 2 else 2}f}\N{MULTIPLICATION SIGN}"


def save(results, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(results, indent=1) + "\n")
