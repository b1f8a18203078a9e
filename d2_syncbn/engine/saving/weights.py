"""Loading weights into a model, and refusing files that would leave it wrongly filled."""

import os
import zipfile
from typing import Any

from torch import nn

from ...compat import get_logger
from ...core.batch_norm.kinds import live_bn_layers, unwrap
from ...core.comm.collectives import failing_together
from ...core.errors import InputError, describe, format_list
from ...trust.pickles import Untrusted
from .checkpoint import SafeCheckpointer
from .search import archive_error, non_finite_tensors

logger = get_logger(__name__)


def check_weights(path: str, key: str, *, required: bool = False) -> None:
    if not path and required:
        raise InputError(f"{key} is empty, so there is nothing to evaluate. Give a checkpoint.")
    if path and "://" not in path and not os.path.isfile(path.partition("?")[0]):
        raise InputError(
            f"{key} is {path!r}, which is not a file. Give a checkpoint (convert-weights makes one "
            'from MoCo, torchvision or timm weights), or "" to train from scratch.'
        )


class _Loader(SafeCheckpointer):
    """Records the missing, unused and misshapen keys, which detectron2 would only log."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.unfilled: list[str] = []
        self.unused: list[str] = []
        self.misshapen: list[str] = []
        self.file_keys: list[str] = []
        self.file_faults: list[str] = []

    def _load_file(self, filename: str) -> dict[str, Any]:
        reason = archive_error(filename) if zipfile.is_zipfile(filename) else None
        if reason:
            raise zipfile.BadZipFile(reason)
        checkpoint = super()._load_file(filename)
        self.file_keys = list(checkpoint["model"])
        self.file_faults = non_finite_tensors(checkpoint["model"])
        for wrapper in ("state_dict", "model_state_dict"):  # only to name the right remedy
            self.file_keys += list(checkpoint["model"].get(wrapper, ()))
        return checkpoint

    def _log_incompatible_keys(self, incompatible: Any) -> None:
        tensors = self.model.state_dict(keep_vars=True)
        missing = set(incompatible.missing_keys)
        filled = {id(tensor) for key, tensor in tensors.items() if key not in missing}
        self.unfilled = [
            key
            for key, tensor in tensors.items()
            if id(tensor) not in filled and not key.endswith("num_batches_tracked")
        ]
        self.unused = [k for k in incompatible.unexpected_keys if "num_batches_tracked" not in k]
        self.misshapen = [f"{k} ({a}, not {b})" for k, a, b in incompatible.incorrect_shapes]

    def fill(self, checkpoint: dict[str, Any]) -> None:
        self._log_incompatible_keys(self._load_model(checkpoint))


def load_weights(
    model: nn.Module,
    path: str,
    key: str,
    *,
    complete: bool,
    needs_statistics: bool = True,
    trust: bool = False,
) -> dict[str, Any]:
    """Load ``path`` into the model, and return the file's other entries. Every rank must call this.

    Args:
        key: the config key or flag that gave the path, for messages.
        complete: the file must fill the entire model. Otherwise it must fill some of the backbone.
        needs_statistics: False lets the file lack the running statistics of trained BN layers.
        trust: let the file run code.
    """
    with failing_together():
        check_weights(path, key, required=complete)
        if not path:
            logger.info(f"{key} is empty, so training starts from scratch.")
            return {}
        loader = _Loader(model)
        loader.trust = trust
        try:
            rest = loader.load(path, checkpointables=[])
        except Untrusted:
            raise
        except Exception as error:
            raise InputError(_unreadable_message(path, error, loader.file_keys)) from error
        if not needs_statistics:
            computed = {
                f"{name}.running_{kind}"
                for name in live_bn_layers(model)
                for kind in ("mean", "var")
            }
            loader.unfilled = [name for name in loader.unfilled if name not in computed]
        if complete and loader.unfilled:
            raise InputError(
                f"{path} has no usable value for {format_list(loader.unfilled, 3)}, which would "
                f"stay untrained. Give a trained checkpoint as {key}, with the config that it was "
                "trained with."
            )
        _check_backbone(loader, path)
        _check_finite(loader.file_faults, path)
    _report(loader, path)
    return rest


def _is_backbone_file(loader: _Loader) -> bool:
    """Whether the file was of a backbone alone, and has filled all of it."""
    tensors = loader.model.state_dict(keep_vars=True)
    parts = {name.partition(".")[0] for name in tensors}
    is_of_whole_model = any(str(name).partition(".")[0] in parts for name in loader.file_keys)
    trunk = {id(tensor) for tensor in _bottom_up(loader.model).state_dict(keep_vars=True).values()}
    fills_trunk = not any(id(tensors[name]) in trunk for name in loader.unfilled)
    return fills_trunk and not is_of_whole_model and not loader.misshapen


def _report(loader: _Loader, path: str) -> None:
    """Log what did not match. A backbone's file is expected to lack the heads."""
    is_backbone = _is_backbone_file(loader)
    mismatches = {
        "of the model are not in the file and keep their initial values": loader.unfilled,
        "of the file have another shape than the model's": loader.misshapen,
        "of the file have no place in the model": loader.unused,
    }
    for what, keys in mismatches.items():
        if keys and not is_backbone:
            logger.warning(f"{path}: {len(keys)} tensors {what}: {format_list(keys, 3)}.")
        if keys:
            logger.debug(f"These tensors {what}: {', '.join(keys)}")
    logger.info(f"Loaded the {'backbone' if is_backbone else 'weights'} {path}.")


def load_saved_model(model: nn.Module, checkpoint: dict[str, Any], path: str) -> None:
    """Fill the model from the checkpoint of a run that is resumed, which must fit it exactly."""
    _check_finite(non_finite_tensors(checkpoint["model"]), path)
    loader = _Loader(model)
    loader.fill(checkpoint)
    differing = loader.misshapen or loader.unfilled or loader.unused
    if differing:
        raise InputError(
            f"Cannot resume from {path}, which holds a model of another shape: it differs in "
            f"{format_list(differing, 3)}. Restore the saved config, or give the file as "
            "MODEL.WEIGHTS and leave out --resume."
        )


def _check_finite(faults: list[str], path: str) -> None:
    if faults:
        raise InputError(
            f"In {path}, {format_list(faults, 3)} are not finite. Give an earlier checkpoint."
        )


def _conversion_advice(path: str, file_keys: list[str]) -> str | None:
    if path.endswith(".safetensors") or any("layer1.0.conv1" in str(key) for key in file_keys):
        return f"Convert it first, with `d2-syncbn convert-weights {path} converted.pth`."
    return None


def _unreadable_message(path: str, error: Exception, file_keys: list[str]) -> str:
    cause = describe(error).splitlines()[0][:120]
    damaged = "It may be empty, cut short, damaged or a web page. Get the file again."
    advice = _conversion_advice(path, file_keys) or damaged
    return f"{path} cannot be read as weights ({cause}). {advice}"


def _bottom_up(model: nn.Module) -> nn.Module:
    """The backbone without its feature pyramid."""
    part = unwrap(model)
    for name in ("backbone", "bottom_up"):
        part = getattr(part, name, part)
    return part


def _check_backbone(loader: _Loader, path: str) -> None:
    wanted = {id(parameter) for parameter in _bottom_up(loader.model).parameters()}
    filled = {id(p) for key, p in loader.model.named_parameters() if key not in loader.unfilled}
    if wanted and not wanted & filled:
        remedy = (
            _conversion_advice(path, loader.file_keys)
            or "Give weights that were made for this backbone."
        )
        raise InputError(
            f"{path} fills none of the backbone, so training would start from scratch. Its keys "
            f"are {format_list(loader.file_keys, 3) or 'none'}. {remedy}"
        )
