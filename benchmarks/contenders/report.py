"""The results of peers.py as Markdown."""

import statistics

import figures

from . import CONTENDERS

_NONE = "\N{EN DASH}"


def medians(workload):
    return {key: statistics.median(entry["runs"]) for key, entry in workload.items() if entry.get("runs")}


def as_markdown(results):
    workloads = results["workloads"]
    keys = [key for key in CONTENDERS if any(key in each for each in workloads.values())]

    def by_contender(cell):
        return [[CONTENDERS[key].title, *(cell(each[key]) for each in workloads.values())] for key in keys]

    def rate(entry):
        return "failed" if "failed" in entry else figures.spread(entry["runs"]) if "runs" in entry else _NONE

    columns = [ratios(medians(each)) for each in workloads.values()]
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    parts = [
        f"{results['cores']} cores of {results['processor']}; {versions}.",
        f"Samples a second: the median of {results['rounds']} rounds, then the slowest and the fastest.",
        figures.table(["", *workloads], by_contender(rate)),
        figures.table(
            ["cachedata in memory", *workloads],
            [[name, *(each[name] for each in columns)] for name in columns[0]],
        ),
        figures.table(["Fastest setting", *workloads], by_contender(lambda each: each.get("setting", _NONE))),
        "\n".join(_notes(workloads, keys)),
        "\n".join(
            f"{CONTENDERS[key].title} is not installed: {CONTENDERS[key].install}"
            for key in results["absent"]
        ),
    ]
    return "\n\n".join(filter(None, parts))


def ratios(rates):
    def against(key, formatter=figures.times):
        return formatter(rates["memory"] / rates[key]) if {"memory", key} <= rates.keys() else _NONE

    peer = max((key for key in rates if CONTENDERS[key].package), key=rates.get, default=None)
    return {
        "Against PyTorch's DataLoader": against("stock"),
        "Against the fastest peer library": against(peer) + (f" ({CONTENDERS[peer].title})" if peer else ""),
        "Against torch ops by hand": against("hand"),
        "Share of only reading and writing": against("limit", "{:.0%}".format),
    }


def _notes(workloads, keys):
    for key in keys:
        where = {}
        for name, each in workloads.items():
            if note := each[key].get("failed") or each[key].get("unsupported") or each[key].get("differs"):
                where.setdefault(note, []).append(name)
        yield from (
            f"- {CONTENDERS[key].title} ({', '.join(names)}): {note}" for note, names in where.items()
        )
