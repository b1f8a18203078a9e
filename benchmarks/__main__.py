"""./run bench: measure everything side by side, and print the tables of docs/benchmarks.md."""

import argparse
import importlib
from pathlib import Path

import torch

NAMES = ("sync_bn", "precise_bn", "c4_head", "peers", "evaluation", "virtual", "sums", "fit")
NAMES += ("recompute", "gpu_cost", "shared_card")
ON_REQUEST = ("soak", "gpu_layer")


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    choices = f"{', '.join(NAMES)} (default: these), {' or '.join(ON_REQUEST)}"
    parser.add_argument("names", nargs="*", help=choices)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--ranks", type=int, default=2, help="for the speed tables")
    parser.add_argument(
        "--data",
        type=Path,
        default="../shared/data",
        help="a folder that holds voc-sample/VOC2007 (default: %(default)s)",
    )
    parser.add_argument("--output-dir", type=Path, default="output/bench")
    args = parser.parse_args()
    unknown = set(args.names) - {*NAMES, *ON_REQUEST}
    if unknown:
        parser.error(f"unknown benchmarks: {', '.join(sorted(unknown))}")
    if "gpu_layer" in args.names and not torch.cuda.is_available():
        parser.error("that benchmark needs a GPU; gpu_cost and fit count its work without one")
    if args.device == "cuda" and (gpus := torch.cuda.device_count()) < args.ranks:
        parser.error(f"found {gpus} GPUs for {args.ranks} ranks; change --ranks or --device")
    args.output_dir.mkdir(parents=True, exist_ok=True)
    for name in args.names or NAMES:
        try:
            importlib.import_module(f"benchmarks.{name}").run(args)
        except NotADirectoryError as missing:
            print(f"\nSkipped {name}: {missing}")


if __name__ == "__main__":
    main()
