"""`cachedata preview`: a picture of what is cached, and of what each epoch makes of it."""

import argparse
from pathlib import Path

from ...errors import CacheError
from .. import source
from ..shared import Commands, add_command, at_least, show, users_code


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "preview",
        run,
        "draw samples as cached, beside augmented draws",
        "Draws a row for each of a few samples: as it is cached, and then as several epochs would give it, "
        "with Normalize undone. Nothing is built.",
    )
    parser.add_argument("source", metavar="SOURCE", help=source.HELP)
    parser.add_argument("-o", "--output", metavar="FILE", default="preview.png", help="default: preview.png")
    source.add_options(parser)
    parser.add_argument("--samples", metavar="N", type=at_least(1), default=8, help="rows (default: 8)")
    parser.add_argument("--draws", metavar="N", type=at_least(1), default=5, help="for each (default: 5)")
    parser.add_argument("--seed", metavar="N", type=at_least(0), default=0, help="of the draws (default: 0)")


def run(arguments: argparse.Namespace) -> int:
    from ...tracing.transformed_dataset import TransformedDataset
    from ..preview import grid
    from ..preview.rows import preview_rows

    path = Path(arguments.output)
    grid.check_target(path)
    with users_code():
        dataset, transform, _ = source.load_with_transform(arguments)
        dataset = dataset if transform is None else TransformedDataset(dataset, transform)
        rows, declined = preview_rows(dataset, arguments.samples, arguments.draws, arguments.seed)
    if not any(any(row.draws) for row in rows):
        raise CacheError(
            f"{arguments.source} has nothing to draw. That takes samples with PIL images, or with arrays or "
            "tensors of two to four dimensions. `cachedata explain` shows the split of any dataset."
        )
    grid.save(grid.draw_grid(rows), path)
    lines = [f"{path}: {len(rows)} samples, each as cached and in {arguments.draws} draws"]
    if arguments.draws > 1 and all(row.draws[0] == draw for row in rows for draw in row.draws):
        lines.append("All draws of a sample are equal: nothing random changes these images.")
    if declined:
        lines.append(f"This dataset would run uncached: {declined}")
    result = {"path": str(path), "samples": [row.index for row in rows], "draws": arguments.draws}
    show(arguments, {**result, "uncached_because": declined}, *lines)
    return 0
