"""The work around the model, each part beside the tool that it replaces."""

import argparse
import logging
import tempfile
from pathlib import Path

from ..report import show
from . import coco, sampling, startup, training


def run(args: argparse.Namespace) -> None:
    logging.disable(logging.ERROR)  # a run that is ended on purpose logs one
    rows = []
    for module in (coco, training, startup, sampling):
        with tempfile.TemporaryDirectory() as folder:
            rows += module.rows(args, Path(folder))
    show("Beside the peers", ["work", "peer", "s: ours / peer", "speed", "MiB: ours / peer"], rows)
