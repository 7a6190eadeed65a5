"""A comparison's figures as text."""

from typing import Any

from ...runtime.sizes import format_bytes
from .advice import NAMES


def as_lines(result: dict[str, Any]) -> list[str]:
    lines = [
        f"{result['source']}: {result['samples']:,} samples in batches of {result['batch_size']}, "
        f"to {result['device']}, on {result['cores']} cores",
        "",
        f"{'':20}{'samples/s':>12}{'slowest - fastest':>24}{'workers':>9}{'peak memory':>13}",
    ]
    for name, figures in (("PyTorch's DataLoader", result["stock"]), ("cachedata", result["cachedata"])):
        spread = f"{min(figures['runs']):,.0f} - {max(figures['runs']):,.0f}"
        lines.append(
            f"{name:20}{figures['samples_per_second']:>12,.0f}{spread:>24}"
            f"{figures['num_workers']:>9}{format_bytes(figures['peak_memory_bytes']):>13}"
        )
    epoch, build_epochs = result["break_even_epoch"], result["build_in_stock_epochs"]
    build = f"{result['build_seconds']:.1f} s ({build_epochs:.2f} epochs of PyTorch's DataLoader)"
    stages = (f"{share:.0%} {NAMES[stage]}" for stage, share in result["stages"].items() if share >= 0.01)
    lines += [
        "",
        f"ratio       {result['ratio']:.1f}x (medians of {len(result['stock']['runs'])} warm runs each)",
        f"build time  {build}{'' if result['built'] else ', to find a cache that was built before'}",
        f"cache size  {format_bytes(result['cache_bytes'])} ({result['backend'] or 'nothing is cached'})",
        f"paid off    {f'in epoch {epoch}' if epoch else 'never: caching does not help this dataset'}",
        f"route       {result['route']}",
        f"time left   {', '.join(stages)}",
        *(f"to change   {change}" for change in result["advice"]),
    ]
    return lines
