"""The flags of every command. Nothing slow may be imported here."""

import argparse
from collections.abc import Sequence
from contextlib import suppress

from .. import __version__


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer of 1 or more")
    return int(text)


def _score(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a score from 0 to 1")


def _add_run(parser: argparse.ArgumentParser, output_help: str) -> None:
    add = parser.add_argument
    add("run", metavar="RUN", help="the OUTPUT_DIR of a training run")
    add("--output", required=True, metavar="DIR", help=output_help)
    add("--checkpoint", metavar="FILE", help="default: the run's best checkpoint, else its last")
    _add_import(parser)


def _add_trust(parser: argparse.ArgumentParser) -> None:
    text = "run code that is stored in a config, a checkpoint or a run's folder"
    parser.add_argument("--trust", action="store_true", help=text)


def _add_import(parser: argparse.ArgumentParser) -> None:
    _add_trust(parser)
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module or .py file that registers data sets, models or config keys; repeatable",
    )


def _add_config(parser: argparse.ArgumentParser, *, required: bool = True) -> None:
    _add_import(parser)
    parser.add_argument(
        "--config-file",
        default="",
        required=required,
        metavar="FILE",
        help="a path, or the file name of a shipped config such as pascal_voc_R_50_C4_24k.yaml",
    )
    parser.add_argument(
        "opts",
        nargs=argparse.REMAINDER,
        help="config overrides, last: KEY VALUE pairs for YAML, key=value for a .py config",
    )


def _add_launch(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--num-gpus", type=_positive, default=1, help="on each machine; on the CPU, ranks")
    add("--num-ranks", type=_positive, help="ranks that share those GPUs (default: one a GPU)")
    add("--num-machines", type=_positive, default=1, help="machines in the job")
    add("--machine-rank", type=int, default=0, help="this machine's number, from 0")
    add("--dist-url", default="auto", help="tcp://HOST:PORT of machine 0, for several machines")
    add(
        "--timeout",
        type=_positive,
        default=1800,
        metavar="SECONDS",
        help="how long ranks wait for a frozen one before the job fails (default: %(default)s)",
    )


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    words = list(argv)
    # All words after a positional one count as overrides, so recalibrate's RUN becomes a flag.
    if words[:1] == ["recalibrate"] and words[1:] and not words[1].startswith("-"):
        words.insert(1, "--run")
    return build_parser().parse_args(words)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="d2-syncbn", description="Detection training that does not depend on the rank count."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text)

    train = command("train", "Train or evaluate a detector, with detectron2's flags.")
    train.add_argument("--resume", action="store_true", help="continue from OUTPUT_DIR")
    train.add_argument("--resume-from", metavar="FILE", help="continue from this checkpoint")
    train.add_argument("--eval-only", action="store_true", help="evaluate without training")
    _add_launch(train)
    _add_config(train)

    add = command("run", "Run an unchanged command as if this machine had other GPUs.").add_argument
    add("--num-ranks", type=_positive, required=True, metavar="R", help="the GPUs that it sees")
    add("--seed", type=int, metavar="S", help="seed all that the command does not seed itself")
    add("--deterministic", action="store_true", help="use only kernels whose bits repeat")
    add("--precise-bn", action="store_true", help="give detectron2's PreciseBN our statistics")
    add("--steps", type=_positive, metavar="N", help="end after N optimizer steps, and report")
    add("words", nargs=argparse.REMAINDER, metavar="-- COMMAND")

    add = command("demo", "Reproduce the PreciseBN bug on CPU ranks and show the fix.").add_argument
    add("--ranks", type=_positive, default=2, help="CPU ranks, 2 or more (default: %(default)s)")
    add("--voc-root", default="", metavar="DIR", help="a VOC-format folder in place of drawn data")
    add("--train-split", default="trainval", help="its split to train on (default: %(default)s)")
    add("--test-split", default="test", help="its split to evaluate (default: %(default)s)")
    add("--iterations", type=_positive, default=100, help="training steps (default: %(default)s)")
    add("--output-dir", default="output/demo", metavar="DIR", help="default: %(default)s")

    recalibrate = command("recalibrate", "Give a checkpoint precise BN statistics, in a new file.")
    add = recalibrate.add_argument
    add("--run", metavar="RUN", help="a run's OUTPUT_DIR, which may also be the first argument")
    add("--checkpoint", metavar="FILE", help="it is never changed (default: RUN's best or last)")
    add("--output", required=True, metavar="FILE", help="the new .pth; a plot is saved beside it")
    add("--dataset", action="append", metavar="NAME", help="default: DATASETS.TRAIN; repeatable")
    add("--evaluate", action="store_true", help="evaluate on DATASETS.TEST before and after")
    add = recalibrate.add_mutually_exclusive_group().add_argument
    add("--num-images", type=_positive, help="the budget (default: that of TEST.PRECISE_BN)")
    add("--exact", action="store_true", help="use every image of the data set exactly once")
    _add_launch(recalibrate)
    _add_config(recalibrate, required=False)

    predict = command("predict", "Run a trained model on images, and draw what it finds.")
    _add_run(predict, "where to write the drawn images and predictions.json")
    add = predict.add_argument
    add("images", nargs="+", metavar="IMAGE", help="an image, or a folder of images")
    add("--threshold", type=_score, default=0.5, help="the lowest score drawn (default: 0.5)")
    add("--device", help="default: the run's device if this machine has it, else cpu")

    export = command("export", "Write a trained model as files that stock detectron2 loads.")
    _add_run(export, "where to write config.yaml, model.pth and classes.json")

    compare = command("compare", "Tell whether two runs computed the same bits.")
    compare.add_argument("runs", nargs=2, metavar="RUN", help="the OUTPUT_DIR of a training run")
    _add_trust(compare)

    add = command("report", "Make the table and the curves of runs over their seeds.").add_argument
    add("runs", nargs="+", metavar="RUN", help="the OUTPUT_DIR of a run, ours or detectron2's")
    add("--output", required=True, metavar="FOLDER", help="for Markdown, CSV, LaTeX and a picture")

    verify = command(
        "verify", "Take a few steps twice, and tell whether a config repeats its bits."
    )
    verify.add_argument("--steps", type=_positive, default=3, help="default: %(default)s")
    text = "of the first run; with virtual ranks the second gets half (default: all that fit)"
    verify.add_argument("--num-gpus", type=_positive, help=text)
    _add_config(verify)

    convert = command(
        "convert-weights", "Convert a MoCo, torchvision, timm or Hugging Face ResNet."
    )
    _add_trust(convert)
    add = convert.add_argument
    add("source", help="a .pth, .pth.tar or .safetensors file, or a Hugging Face name")
    add("output", help="the .pth or .pkl file to write")
    add("--prefix", help="the keys' prefix, if the file holds several ResNets")

    check = command("check-data", "Check VOC and COCO data sets without training.")
    add = check.add_argument
    add("--voc-root", default="", metavar="DIR", help="a folder to check in place of a config's")
    add("--split", action="append", help="a split of it; repeatable (default: all that it has)")
    add("--coco-json", action="append", metavar="FILE", help="a COCO file to check; repeatable")
    add("--image-root", default="", metavar="DIR", help="its images (default: beside the file)")
    add("--draw", metavar="FOLDER", help="write contact sheets of the labels on the images")
    add("--decode", action="store_true", help="also decode every image")
    _add_config(check, required=False)
    return parser
