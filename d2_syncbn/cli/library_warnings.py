"""Hiding torch's warnings about detectron2's own calls, which a command's user cannot act on."""

import logging
import warnings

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
