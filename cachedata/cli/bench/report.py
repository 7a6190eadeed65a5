"""A comparison's figures as text."""

from typing import Any

from ...runtime.sizes import format_bytes


def as_text(result: dict[str, Any]) -> str:
    lines = [
        f"{result['source']}: {result['samples']:,} samples in batches of {result['batch_size']}, "
        f"to {result['device']}, on {result['cores']} cores",
        "",
        f"{'':12}{'samples/s':>12}{'slowest - fastest':>24}{'workers':>9}{'peak memory':>13}",
    ]
    for name in ("stock", "cachedata"):
        figures = result[name]
        spread = f"{min(figures['runs']):,.0f} - {max(figures['runs']):,.0f}"
        lines.append(
            f"{name:12}{figures['samples_per_second']:>12,.0f}{spread:>24}"
            f"{figures['num_workers']:>9}{format_bytes(figures['peak_memory_bytes']):>13}"
        )
    epoch = result["break_even_epoch"]
    lines += [
        "",
        f"ratio       {result['ratio']:.1f}x (medians of {len(result['stock']['runs'])} warm runs each)",
        f"build time  {result['build_seconds']:.1f} s ({result['build_in_stock_epochs']:.2f} stock epochs)",
        f"cache size  {format_bytes(result['cache_bytes'])} ({result['backend']})",
        f"paid off    {f'in epoch {epoch}' if epoch else 'never: caching does not help this dataset'}",
    ]
    return "\n".join(lines)
