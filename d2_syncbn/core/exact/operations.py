"""The collectives of a process group, as work for its transport."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.distributed import ReduceOp

from ..errors import InputError
from .transport import Transport, fill
from .tree import COMBINE


def _op_of(options: Any) -> str:
    given = getattr(options, "reduceOp", options)
    for name in COMBINE:
        if given == getattr(ReduceOp, name):
            return name
    raise InputError("The exact backend has no PREMUL_SUM. Multiply the tensor, and then use SUM.")


def _for_each(function: Callable[..., object], *columns: Sequence[Any]) -> Callable[[], None]:
    def work() -> None:
        for arguments in zip(*columns):
            function(*arguments)

    return work


class Collectives:
    """The methods of ``ProcessGroup`` that torch calls. ``opts`` are its option objects."""

    transport: Transport
    # It takes the work, the options, the outputs and the other tensors, and gives torch's handle.
    _start: Callable[..., Any]

    def barrier(self, opts: Any = None) -> Any:
        return self._start(self.transport.host_barrier, opts)

    def allreduce(self, tensors: list[Tensor] | Tensor, opts: Any = ReduceOp.SUM) -> Any:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        all_reduce = partial(self.transport.all_reduce, op=_op_of(opts))
        return self._start(_for_each(all_reduce, tensors), opts, tensors)

    def reduce(self, tensors: list[Tensor], opts: Any) -> Any:
        is_root = self.transport.rank() == opts.rootRank
        op = _op_of(opts)

        def work() -> None:
            self.transport.all_reduce(tensors[0] if is_root else tensors[0].detach().clone(), op)

        return self._start(work, opts, tensors)

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Any:
        work = partial(self.transport.broadcast, tensors[0], opts.rootRank)
        return self._start(work, opts, tensors)

    def allgather(self, outputs: list[Any], tensors: list[Tensor], opts: Any = None) -> Any:
        work = partial(self.transport.all_gather, outputs[0], tensors[0])
        return self._start(work, opts, outputs[0], tensors)

    def allgather_coalesced(self, outputs: Any, tensors: Any, opts: Any = None) -> Any:
        work = _for_each(self.transport.all_gather, list(zip(*outputs)), tensors)
        return self._start(work, opts, [output for row in outputs for output in row], tensors)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Any:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(self, outputs: Any, tensors: Any, opts: Any = None) -> Any:
        def gather(output: Tensor, tensor: Tensor) -> None:
            fill(output, self.transport.stack(tensor))

        return self._start(_for_each(gather, outputs, tensors), opts, outputs, tensors)

    def _only_at(self, root: int, tensor: Tensor) -> list[Tensor]:
        """A tensor for each rank, which is empty for all but ``root``."""
        nothing = tensor.new_empty(0)
        return [tensor if rank == root else nothing for rank in range(self.transport.size)]

    def gather(self, outputs: list[Any], tensors: list[Tensor], opts: Any) -> Any:
        wanted = outputs[0] if outputs else self._only_at(-1, tensors[0])
        return self.alltoall(wanted, self._only_at(opts.rootRank, tensors[0]), opts)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Any:
        is_root = self.transport.rank() == opts.rootRank
        rows = [list(output.detach().view(self.transport.size, -1))] if is_root else []
        return self.gather(rows, [tensor], opts)

    def scatter(self, outputs: list[Tensor], inputs: list[Any], opts: Any) -> Any:
        parts = inputs[0] if inputs else self._only_at(-1, outputs[0])
        work = partial(self.transport.all_to_all, self._only_at(opts.rootRank, outputs[0]), parts)
        return self._start(work, opts, outputs, parts)

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[Any], opts: Any) -> Any:
        work = partial(self.transport.reduce_scatter, outputs[0], inputs[0], _op_of(opts))
        return self._start(work, opts, outputs, inputs[0])

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Any:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(self, outputs: Any, tensors: Any, opts: Any) -> Any:
        op = _op_of(opts)

        def scatter(output: Tensor, tensor: Tensor) -> None:
            parts = list(tensor.detach().reshape(self.transport.size, output.numel()))
            self.transport.reduce_scatter(output, parts, op)

        return self._start(_for_each(scatter, outputs, tensors), opts, outputs, tensors)

    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        work = partial(self.transport.all_to_all, outputs, inputs)
        return self._start(work, opts, outputs, inputs)

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, received: Any, sent: Any, opts: Any = None
    ) -> Any:
        size = self.transport.size
        outputs = output.detach().split(received or [len(output) // size] * size)
        parts = tensor.detach().split(sent or [len(tensor) // size] * size)
        work = partial(self.transport.all_to_all, outputs, parts)
        return self._start(work, opts, [output], [tensor])

    allreduce_coalesced = allreduce
    # The names before torch 2.14.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
