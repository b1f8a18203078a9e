"""Every collective, written once on top of a transport that only moves values.

Threads and processes are the two transports. A collective has finished when its call returns.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ReduceOp

from ..errors import InputError
from .tree import Combine, mean_of, reduce_rows

_COMBINE: dict[str, Combine] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def reduced(rows: Tensor | Sequence[Tensor], op: str) -> Tensor:
    """``op`` of one row for each rank."""
    total = reduce_rows(rows, _COMBINE[op])
    if op != "AVG":
        return total
    is_integer = not (total.is_floating_point() or total.is_complex())
    return total.div(len(rows), rounding_mode="trunc") if is_integer else mean_of(total, len(rows))


def _op_of(options: Any) -> str:
    given = getattr(options, "reduceOp", options)
    for name in _COMBINE:
        if given == getattr(ReduceOp, name):
            return name
    raise InputError("The exact backend has no PREMUL_SUM. Multiply the tensor, and then use SUM.")


def fill(output: Tensor, value: Tensor) -> None:
    output.data.copy_(value.reshape(output.shape))  # unseen by autograd, as real collectives are


class Transport(ABC):
    """How the ranks reach each other. ``name`` is the collective's, for messages."""

    size: int

    @abstractmethod
    def rank(self) -> int: ...

    @abstractmethod
    def stack(self, name: str, tensor: Tensor) -> Tensor:
        """All ranks' tensors, which have one shape, as the rows of one. It must not be written."""

    @abstractmethod
    def exchange(
        self, name: str, parts: Sequence[Tensor], like: Sequence[Tensor], *, even: bool = False
    ) -> Sequence[Tensor]:
        """Send ``parts[n]`` to rank n, and return what arrives, which has the sizes of ``like``.

        Args:
            even: all parts of all ranks have one shape.
        """

    def broadcast(self, name: str, tensor: Tensor, root: int) -> None:
        fill(tensor, self.stack(name, tensor)[root])

    def all_reduce(self, name: str, tensor: Tensor, op: str) -> None:
        fill(tensor, reduced(self.stack(name, tensor), op))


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
        self.transport.stack("barrier", torch.zeros(1, device="cpu"))
        return self._done()

    def allreduce(self, tensors: list[Tensor] | Tensor, opts: Any = ReduceOp.SUM) -> Any:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        for tensor in tensors:
            self.transport.all_reduce("all_reduce", tensor.detach(), _op_of(opts))
        return self._done(tensors)

    def reduce(self, tensors: list[Tensor], opts: Any) -> Any:
        total = tensors[0].detach().clone()
        self.transport.all_reduce("reduce", total, _op_of(opts))
        return self._done(tensors, [total] if self.transport.rank() == opts.rootRank else [])

    def broadcast(self, tensors: list[Tensor], opts: Any) -> Any:
        self.transport.broadcast("broadcast", tensors[0].detach(), opts.rootRank)
        return self._done(tensors)

    def allgather(self, outputs: list[Any], tensors: list[Tensor], opts: Any = None) -> Any:
        transport = self.transport
        if len({output.numel() for output in outputs[0]}) == 1:
            return self._done(outputs[0], transport.stack("all_gather", tensors[0].flatten()))
        parts = transport.exchange("all_gather", tensors * transport.size, outputs[0])
        return self._done(outputs[0], parts)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Any:
        return self.all_gather_single_coalesced([output], [tensor])

    def all_gather_single_coalesced(self, outputs: Any, tensors: Any, opts: Any = None) -> Any:
        return self._done(outputs, [self.transport.stack("all_gather", t) for t in tensors])

    def allgather_coalesced(self, outputs: Any, tensors: Any, opts: Any = None) -> Any:
        for column, tensor in zip(zip(*outputs), tensors):
            self.allgather([list(column)], [tensor])
        return self._done([output for row in outputs for output in row])

    def gather(self, outputs: list[Any], tensors: list[Tensor], opts: Any) -> Any:
        nothing = [tensors[0].new_empty(0)] * self.transport.size
        parts = [*nothing[: opts.rootRank], tensors[0], *nothing[opts.rootRank + 1 :]]
        wanted = outputs[0] if outputs else []
        return self._done(wanted, self.transport.exchange("gather", parts, wanted or nothing))

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Any:
        is_root = self.transport.rank() == opts.rootRank
        rows = [list(output.detach().view(self.transport.size, -1))] if is_root else []
        return self.gather(rows, [tensor], opts)

    def scatter(self, outputs: list[Tensor], inputs: list[Any], opts: Any) -> Any:
        nothing = [outputs[0].new_empty(0)] * self.transport.size
        like = [*nothing[: opts.rootRank], outputs[0], *nothing[opts.rootRank + 1 :]]
        parts = self.transport.exchange("scatter", inputs[0] if inputs else nothing, like)
        return self._done(outputs, [parts[opts.rootRank]])

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[Any], opts: Any) -> Any:
        even = len({part.shape for part in inputs[0]}) == 1
        like = outputs * self.transport.size
        rows = self.transport.exchange("reduce_scatter", inputs[0], like, even=even)
        return self._done(outputs, [reduced(rows, _op_of(opts))])

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Any:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(self, outputs: Any, tensors: Any, opts: Any) -> Any:
        for output, tensor in zip(outputs, tensors):
            parts = list(tensor.detach().reshape(self.transport.size, output.numel()))
            self.reduce_scatter([output], [parts], opts)
        return self._done(outputs)

    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        return self._done(outputs, self.transport.exchange("all_to_all", inputs, outputs))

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
