"""The demo's first part over several seeds, to tell a difference in AP from noise."""

import argparse
import statistics
import tempfile

from d2_syncbn.cli.arguments import build_parser
from d2_syncbn.cli.demo import demo_config
from d2_syncbn.cli.demo.hooks import HOOKS, measure_hooks

from .common import changed, on_ranks, show

SEEDS = 24


def run(args: argparse.Namespace) -> None:
    runs = []
    for seed in range(SEEDS):
        with tempfile.TemporaryDirectory() as folder:
            cfg = demo_config(build_parser().parse_args(["demo", "--output-dir", folder]))
            runs.append(on_ranks(2, "cpu", measure_hooks, changed(cfg, "SEED", seed)))
    rows = []
    for metric in ("AP50", "AP"):
        stock, ours = ([[s[metric] for s in run[name].scores] for run in runs] for name in HOOKS)
        gains = [mine[0] - statistics.fmean(theirs) for mine, theirs in zip(ours, stock)]
        rows.append(
            [
                metric,
                f"{statistics.fmean(map(statistics.fmean, stock)):.1f}",
                f"{statistics.fmean(own[0] for own in ours):.1f}",
                f"{statistics.fmean(gains):+.2f} ± {statistics.stdev(gains) / SEEDS**0.5:.2f}",
                " ".join(f"{gain:+.1f}" for gain in gains),
                f"{max(abs(first - second) for first, second in stock):.1f}",
            ]
        )
    headers = ["metric", "detectron2's hook", "ours", "difference ± its standard error", "by seed"]
    show(f"The demo over {SEEDS} seeds", [*headers, "largest gap between stock's ranks"], rows)
