"""d2-syncbn convert-weights."""

import argparse
import pickle
from pathlib import Path

import torch

from ..core.errors import InputError
from ..core.files import write_atomically
from ..modeling.weights import AUTHOR, SETTINGS_KEY, convert_weights
from .common import check_other_file, check_replaceable, note_written


def run(args: argparse.Namespace) -> None:
    if not args.output.endswith((".pth", ".pkl")):
        raise InputError(f"The output is {args.output}. Give a name that ends in .pth or .pkl.")
    check_other_file(args.source, args.output)
    output = Path(args.output)
    check_replaceable(output.parent, [output.name])
    weights = convert_weights(args.source, args.prefix, trust=args.trust)
    # With this flag detectron2 matches names by suffix, so one file serves both C4 and FPN models.
    checkpoint = {"model": weights.tensors, "__author__": AUTHOR, "matching_heuristics": True}
    checkpoint[SETTINGS_KEY] = weights.settings
    if args.output.endswith(".pkl"):
        checkpoint["model"] = {name: tensor.numpy() for name, tensor in weights.tensors.items()}
        write_atomically(output, lambda file: pickle.dump(checkpoint, file))
    else:
        write_atomically(output, lambda file: torch.save(checkpoint, file))
    note_written(output)
    print(f"Wrote {len(weights.tensors)} tensors, found under the prefix {weights.prefix!r}.")
    if weights.assumed:
        print(
            f"The source names no architecture, so a plain {weights.assumed} was assumed. An "
            "anti-aliased one has the same tensors, and would give wrong features."
        )
    print("These weights need the config settings:")
    for key, value in {"MODEL.WEIGHTS": args.output, **weights.settings}.items():
        print(f"  {key} {str(value).replace(', ', ',')}")
