"""The d2-syncbn command. A command's module loads after parsing, so --help answers at once."""

import argparse
import logging
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from .. import _require_detectron2
from ..core.errors import InputError
from .arguments import parse_arguments


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_arguments(sys.argv[1:] if argv is None else argv)
    if args.command == "run":  # it needs neither detectron2 nor our launcher
        return _run(args)
    hide_library_warnings()
    try:
        _require_detectron2(f"d2-syncbn {args.command}")
    except ImportError as error:
        print(error, file=sys.stderr)
        return 1
    from ..launcher.failure import REQUEUE_STATUS, Failure, Preempted, RankError, message_of
    from .hints import with_hints

    try:
        return import_module(f".{args.command.replace('-', '_')}", __name__).run(args) or 0
    except Preempted as stop:
        text = stop.message
        status = REQUEUE_STATUS
    except KeyboardInterrupt:
        text = "Interrupted. Checkpoints already on disk are intact."
        status = 130
    except InputError as error:
        text = with_hints(f"Error: {message_of(error)}", args)
        status = 1
    except RankError as error:
        text = with_hints(str(error), args)
        status = 1
    except Exception as error:
        text = Failure.of(error, 0).text
        status = 1
    sys.stdout.flush()
    print(text, file=sys.stderr)
    return status


def _run(args: argparse.Namespace) -> int:
    from .run import run

    try:
        return run(args)
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1


_MESSAGES = (
    "torch.meshgrid: in an upcoming release",
    "`torch.jit.script` is deprecated",
    "`broadcast_buffers` is deprecated",  # its replacement would overwrite each rank's buffers
)


def hide_library_warnings() -> None:
    for message in _MESSAGES:
        warnings.filterwarnings("ignore", message)
    logging.getLogger("torch.fx._symbolic_trace").addFilter(
        lambda record: not str(record.msg).startswith("is_fx_tracing")
    )
