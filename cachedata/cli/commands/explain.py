"""`cachedata explain`: which steps are cached, for a dataset or for a built cache."""

import argparse
import os

from ...storage.locations import root_at
from ...storage.urls import is_url
from .. import source
from ..shared import Commands, add_command, add_compression, add_limits, show, users_code


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "explain",
        run,
        "show which steps are cached, and why",
        "For a dataset, probes a few samples and shows the route and the size that a build would have. "
        "Nothing is built. For a cache, shows which steps it holds.",
    )
    parser.add_argument("source", metavar="SOURCE", help=f"{source.HELP}; or a cache's folder")
    source.add_options(parser)
    add_compression(parser)
    add_limits(parser)


def run(arguments: argparse.Namespace) -> int:
    from ...builder.options import Options
    from ...dataset.explanation import explain_loads, explain_opened
    from ...dataset.opened import locate, open_pipeline
    from ...tracing.transformed_dataset import TransformedDataset
    from ..forecast import forecast

    with users_code():
        if is_url(arguments.source) or (os.path.isdir(arguments.source) and root_at(arguments.source).find()):
            transform = arguments.transform and source.load_transform(arguments.transform)
            if (stored := locate(arguments.source, whole=False))._manifest.loads:
                explanation = explain_loads(stored._folder, stored._manifest)
            else:
                pipeline = open_pipeline(stored, transform)
                explanation = explain_opened(pipeline.plan, pipeline.store)
        else:
            dataset, transform, _ = source.load_with_transform(arguments)
            dataset = dataset if transform is None else TransformedDataset(dataset, transform)
            options = Options.checked(
                None, None, arguments.compression, "raise", None, False, arguments.quality
            )
            explanation = forecast(dataset, options.limited(arguments.max_bytes, arguments.short_side))
    show(arguments, explanation.as_dict(), *str(explanation).splitlines())
    return 0
