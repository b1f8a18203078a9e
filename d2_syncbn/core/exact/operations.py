"""Every collective, written on top of the transport. It has finished when its call returns."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ReduceOp

from ..errors import InputError
from .transport import Transport, fill
from .tree import COMBINE, reduced


def _op_of(options: Any) -> str:
    given = getattr(options, "reduceOp", options)
    for name in COMBINE:
        if given == getattr(ReduceOp, name):
            return name
    raise InputError("The exact backend has no PREMUL_SUM. Multiply the tensor, and then use SUM.")


class Done(dist.Work):
    """The handle of a collective whose work has been given to the caller's stream."""

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._outputs = list(outputs)
        gpus = {output.device for output in outputs if output.is_cuda}
        self._streams = [torch.cuda.current_stream(gpu) for gpu in gpus]

    def wait(self, timeout: Any = None) -> bool:
        for stream in self._streams:
            waiting = torch.cuda.current_stream(stream.device)
            if waiting != stream:
                waiting.wait_stream(stream)
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> list[Tensor]:
        return self._outputs

    def get_future(self) -> Any:
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        future.set_result(self._outputs)
        return future


class Collectives:
    """The methods of ``ProcessGroup`` that torch calls. ``opts`` are its option objects."""

    transport: Transport

    def _done(self, outputs: Sequence[Tensor] = (), values: Any = ()) -> Any:
        for output, value in zip(outputs, values):
            fill(output, value)
        return Done(outputs)

    def barrier(self, opts: Any = None) -> Any:
        self.transport.stack(torch.zeros(1, device="cpu"))
        return self._done()

    def allreduce(self, tensors: list[Tensor] | Tensor, opts: Any = ReduceOp.SUM) -> Any:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        for tensor in tensors:
            self.transport.all_reduce(tensor.detach(), _op_of(opts))
        return self._done(tensors)

    def reduce(self, tensors: list[Tensor], opts: Any) -> Any:
        total = tensors[0].detach().clone()
        self.transport.all_reduce(total, _op_of(opts))
        return self._done(tensors, [total] if self.transport.rank() == opts.rootRank else [])

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Any:
        self.transport.broadcast(tensors[0].detach(), opts.rootRank)
        return self._done(tensors)

    def allgather(self, outputs: list[Any], tensors: list[Tensor], opts: Any = None) -> Any:
        transport = self.transport
        if len({output.numel() for output in outputs[0]}) == 1:
            return self._done(outputs[0], transport.stack(tensors[0].flatten()))
        parts = transport.exchange(tensors * transport.size, outputs[0])
        return self._done(outputs[0], parts)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Any:
        return self.all_gather_single_coalesced([output], [tensor])

    def all_gather_single_coalesced(self, outputs: Any, tensors: Any, opts: Any = None) -> Any:
        return self._done(outputs, [self.transport.stack(t) for t in tensors])

    def allgather_coalesced(self, outputs: Any, tensors: Any, opts: Any = None) -> Any:
        for column, tensor in zip(zip(*outputs), tensors):
            self.allgather([list(column)], [tensor])
        return self._done([output for row in outputs for output in row])

    def gather(self, outputs: list[Any], tensors: list[Tensor], opts: Any) -> Any:
        nothing = [tensors[0].new_empty(0)] * self.transport.size
        parts = [*nothing[: opts.rootRank], tensors[0], *nothing[opts.rootRank + 1 :]]
        wanted = outputs[0] if outputs else []
        return self._done(wanted, self.transport.exchange(parts, wanted or nothing))

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Any:
        is_root = self.transport.rank() == opts.rootRank
        rows = [list(output.detach().view(self.transport.size, -1))] if is_root else []
        return self.gather(rows, [tensor], opts)

    def scatter(self, outputs: list[Tensor], inputs: list[Any], opts: Any) -> Any:
        nothing = [outputs[0].new_empty(0)] * self.transport.size
        like = [*nothing[: opts.rootRank], outputs[0], *nothing[opts.rootRank + 1 :]]
        parts = self.transport.exchange(inputs[0] if inputs else nothing, like)
        return self._done(outputs, [parts[opts.rootRank]])

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[Any], opts: Any) -> Any:
        like = outputs * self.transport.size
        rows = self.transport.exchange(inputs[0], like)
        return self._done(outputs, [reduced(rows, _op_of(opts))])

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Any:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(self, outputs: Any, tensors: Any, opts: Any) -> Any:
        for output, tensor in zip(outputs, tensors):
            parts = list(tensor.detach().reshape(self.transport.size, output.numel()))
            self.reduce_scatter([output], [parts], opts)
        return self._done(outputs)

    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        return self._done(outputs, self.transport.exchange(inputs, outputs))

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, received: Any, sent: Any, opts: Any = None
    ) -> Any:
        size = self.transport.size
        outputs = output.detach().split(received or [len(output) // size] * size)
        self.alltoall(outputs, tensor.detach().split(sent or [len(tensor) // size] * size))
        return self._done([output])

    allreduce_coalesced = allreduce
    # The names before torch 2.14.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
