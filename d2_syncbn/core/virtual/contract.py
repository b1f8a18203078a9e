"""Refusing the models and steps for which threads would not compute what processes do."""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..batch_norm.kinds import group_of, is_sharded, is_synced, unwrap
from ..batch_norm.layer import SyncBatchNorm
from ..comm.context import USE_PROCESSES
from ..errors import InputError, some
from ..state.snapshot import Snapshot
from ..state.values import as_bytes, is_plain, unequal
from .read_only import ReadOnlyData

_MAKE_IT_A_PARAMETER = "Assign it to an attribute of the model as an nn.Parameter."


def refuse(cause: str) -> NoReturn:
    raise InputError(f"{cause} {USE_PROCESSES}")


def _is_tied_to_processes(layer: nn.Module) -> bool:
    if isinstance(layer, SyncBatchNorm):
        return bool(layer._group.ranks or layer._monitor)
    group = group_of(layer) if is_synced(layer) else None
    return isinstance(group, dist.ProcessGroup) and group.name() != "virtual"


def check_model(model: nn.Module) -> None:
    if unwrap(model) is not model or is_sharded(model):
        refuse("VirtualRanks takes the place of DDP and FSDP. Pass the plain model.")
    tied = [name for name, layer in model.named_modules() if _is_tied_to_processes(layer)]
    if tied:
        refuse(
            f"{some(tied, 3)} use a process group or debug_sync_batchnorm, which work between "
            "processes, not virtual ranks. Build the layers without either, or use "
            "MODEL.SYNC_BN.GROUP."
        )
    parameters = {id(parameter) for parameter in model.parameters()}
    for part in Snapshot(model, is_read_only=ReadOnlyData().adopt).parts:
        tensor = part.value
        is_trained = isinstance(tensor, Tensor) and tensor.requires_grad and tensor.is_leaf
        if is_trained and id(tensor) not in parameters:
            refuse(
                f"The model holds a trainable tensor of the shape {list(tensor.shape)} that is not "
                f"among its parameters, so its gradient would not be averaged. "
                f"{_MAKE_IT_A_PARAMETER} Put a list of modules in an nn.ModuleList."
            )


def _names(model: nn.Module, parameters: Iterable[nn.Parameter]) -> str:
    ids = {id(parameter) for parameter in parameters}
    return some((name for name, p in model.named_parameters() if id(p) in ids), 3)


def check_parameter_hooks(model: nn.Module, parameters: Sequence[nn.Parameter]) -> None:
    """Call this while each parameter has the one hook that collects its gradients."""
    hooked = [
        parameter
        for parameter in parameters
        if parameter._backward_hooks or len(parameter._post_accumulate_grad_hooks) > 1
    ]
    if hooked:
        refuse(
            f"There are hooks on the parameters {_names(model, hooked)}. All threads would share "
            "them, and they would not see DDP's gradients. Change the gradients after the backward."
        )


def check_leaves(loss: Tensor, used_by: dict[int, tuple[Tensor, int | None]], slot: int) -> None:
    """Refuse a trained tensor outside the model, whose gradient would be the hosted ranks' sum.

    Args:
        used_by: each leaf so far, and the slot that used it. The model's parameters have none.
    """
    nodes: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = {None, *nodes}
    for node in nodes:
        edges = node.next_functions
        for child, _ in edges:
            if child not in seen:
                seen.add(child)
                nodes.append(child)
        leaf = None if edges else getattr(node, "variable", None)
        if leaf is None:
            continue
        user = used_by.setdefault(id(leaf), (leaf, slot))[1]
        # A rank's input may want a gradient. One that has a gradient already outlives the step.
        is_kept = isinstance(leaf, nn.Parameter) or leaf.grad is not None
        if user is not None and (user != slot or is_kept):
            refuse(
                f"The loss uses a trainable tensor of the shape {list(leaf.shape)} that is not a "
                f"parameter of the model, so its gradient would not be averaged. "
                f"{_MAKE_IT_A_PARAMETER}"
            )


class ParameterWatch:
    """Finds writes to the trainable parameters, which the ranks of a process share."""

    def __init__(self, model: nn.Module, parameters: Sequence[nn.Parameter]) -> None:
        self._model = model
        self._parameters = [parameter for parameter in parameters if is_plain(parameter)]
        self._versions = [parameter._version for parameter in self._parameters]
        self._sums = self._checksums()

    def _checksums(self) -> list[Tensor]:
        """Integer sums of the bits, which stay on the device. They also see writes to ``data``."""
        sums = []
        for parameter in self._parameters:
            word = torch.int32 if parameter.nbytes % 4 == 0 else torch.uint8
            is_aligned = parameter.storage_offset() * parameter.element_size() % 4 == 0
            words = as_bytes(parameter).view(word if is_aligned else torch.uint8)
            sums.append(words.sum(dtype=torch.int32))
        return sums

    def check(self) -> None:
        """This costs one host sync."""
        changed = unequal(list(zip(self._sums, self._checksums())))
        self._refuse([p for p, has_changed in zip(self._parameters, changed) if has_changed])

    def check_versions(self) -> None:
        """Explain the error that autograd raises when a tensor that it saved has been written."""
        self._refuse([p for p, old in zip(self._parameters, self._versions) if p._version != old])

    def _refuse(self, written: list[nn.Parameter]) -> None:
        if written:
            refuse(
                f"A virtual rank writes to {_names(self._model, written)}. The ranks share their "
                "trainable parameters, so that would happen once for each hosted rank. Set "
                "requires_grad to False on them, or write to them between steps."
            )
