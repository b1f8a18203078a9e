"""usage: torchrun bindings.py FOLDER

What a script sees of torch's real CUDA bindings. Nothing here knows of d2_syncbn.
"""

import json
import os
import sys
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from torch import cuda, nn

OWN = int(os.environ["LOCAL_RANK"])
DEVICE = torch.device("cuda", OWN)


def generic_stream():
    stream = torch.Stream(device=DEVICE)
    with stream:
        current = torch.accelerator.current_stream()
    return stream.device, stream.device_index, current.device, current == stream


def generic_stream_by_position():
    return torch.Stream(DEVICE).device, torch.Stream(f"cuda:{OWN}", priority=0).device


def cuda_stream():
    stream = cuda.Stream(DEVICE)
    kinds = isinstance(stream, torch.Stream), isinstance(torch.Stream(DEVICE), cuda.Stream)
    return stream.device, stream.device_index, cuda.current_stream().device_index, kinds


def events():
    event = cuda.Event()
    generic = torch.Event(DEVICE)
    event.record()
    generic.record(torch.Stream(DEVICE))
    return event.device, generic.device, cuda.current_stream().record_event().device


def generators():
    made = torch.Generator(DEVICE)
    default = cuda.default_generators[OWN]
    default.manual_seed(7)
    return made.device, made.clone_state().device, default.device, cuda.initial_seed()


def legacy_constructors():
    tensors = [cuda.FloatTensor(2, device=DEVICE), cuda.LongTensor([1], device=OWN)]
    tensors += [cuda.FloatTensor(2), tensors[0].new(3, device=DEVICE)]
    is_float = isinstance(tensors[0], cuda.FloatTensor)
    return [(tensor.device, tensor.dtype) for tensor in tensors], is_float


def legacy_types():
    tensor = torch.ones(2).type(cuda.HalfTensor)
    return tensor.device, tensor.type(), cuda.HalfTensor.dtype, cuda.HalfTensor.is_cuda


def compiled_ddp():
    layers = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).cuda()
    model = nn.parallel.DistributedDataParallel(layers, device_ids=[OWN])
    compiled = torch.compile(model, backend="aot_eager")
    for _ in range(3):
        output = compiled(torch.ones(2, 2, device=DEVICE))
        output.sum().backward()
    return output.device, layers[0].weight.grad.device, compiled.device_ids


def polled_messages():
    tensor = torch.full((3,), OWN + 5.0, device=DEVICE)
    work = dist.irecv(tensor, 0) if OWN else dist.isend(tensor, 1)
    deadline = time.monotonic() + 20
    while not work.is_completed() and time.monotonic() < deadline:
        time.sleep(0.01)
    return work.is_completed(), tensor.tolist()


def visible_devices():
    """As YOLOX counts them, before it turns to nvidia-smi."""
    return os.environ["CUDA_VISIBLE_DEVICES"]


HABITS = [generic_stream, generic_stream_by_position, cuda_stream, events, generators]
HABITS += [legacy_constructors, legacy_types, compiled_ddp, polled_messages, visible_devices]

if __name__ == "__main__":
    cuda.set_device(OWN)
    dist.init_process_group("nccl")
    results = {}
    for habit in HABITS:
        try:
            results[habit.__name__] = str(habit())
        except Exception:
            results[habit.__name__] = traceback.format_exc()[-1500:]
    Path(sys.argv[1], f"{OWN}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
