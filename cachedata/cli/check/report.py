"""The result of the checks as text."""

from typing import Any


def as_lines(result: dict[str, Any]) -> list[str]:
    devices = result["devices"]
    lines = [f"{name:15}{version or 'none'}" for name, version in result["versions"].items()]
    lines += ["", *(f"{one['device']:15}{one['name']}; kernels: {one['kernels']}" for one in devices), ""]
    cells = [{check["name"]: _cell(check) for check in one["checks"]} for one in devices]
    names = list(dict.fromkeys(name for column in cells for name in column))
    rows = [["", *(one["device"] for one in devices)]]
    rows += [[name, *(column.get(name, "") for column in cells)] for name in names]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    checks = [(one["device"], check) for one in devices for check in one["checks"]]
    failures = [
        f"{device}, {check['name']}: {check['problem']}" for device, check in checks if not check["passed"]
    ]
    total = len(checks)
    verdict = f"{len(failures)} of {total} checks failed." if failures else f"All {total} checks passed."
    return [*lines, "", *failures, verdict]


def _cell(check: dict[str, Any]) -> str:
    if not check["passed"]:
        return "FAIL"
    return "pass" if (rate := check["samples_per_second"]) is None else f"pass, {rate:,.0f} samples/s"
