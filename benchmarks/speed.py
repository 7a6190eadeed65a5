"""Warm epochs and build time against PyTorch's DataLoader at its best, on the standard workloads."""

import json
import tempfile

import workloads

from cachedata.cli.bench.compare import compare
from cachedata.cli.bench.report import as_lines


def main():
    parser = workloads.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        workloads.write_folder(folder, options)
        for name in options.workloads:
            dataset = workloads.dataset(name, folder)
            result = compare(dataset, name, workloads.BATCH_SIZES[name], "cpu", rounds=options.rounds)
            print(json.dumps(result) if options.json else "\n".join([*as_lines(result), ""]), flush=True)


if __name__ == "__main__":
    main()
