"""`cachedata check`: whether this installation gives torchvision's results on this machine's devices."""

import argparse
import sys

from ..shared import Commands, add_command, show


def register(commands: Commands) -> None:
    parser = add_command(
        commands,
        "check",
        run,
        "try the kernels and the loader on this machine",
        "Runs every primitive and the loader on made-up images, on each device, and compares them with "
        "torchvision. Prints versions, pass or fail, and samples a second, to paste into a bug report.",
    )
    parser.add_argument("--device", help="check only this one, such as cpu or cuda:1 (default: all)")


def run(arguments: argparse.Namespace) -> int:
    from ...kernels.cpu import background
    from ...loader.device import check_device, pick_device
    from ..check.report import as_lines
    from ..check.run import check, found_devices

    check_device(arguments.device)
    devices = found_devices() if arguments.device is None else [pick_device(arguments.device)]
    background.decline()
    result = check(devices, progress=sys.stderr.isatty())
    show(arguments, result, *as_lines(result))
    return 0 if result["passed"] else 1
