"""usage: habits.py FOLDER [NAME...]

What PyTorch scripts do on a machine with 4 GPUs. Nothing here knows of d2_syncbn. Each habit
returns what it has observed, and FOLDER gets a JSON file for each process.
"""

import copy
import io
import json
import multiprocessing
import os
import pickle
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from torch import cuda, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

GPUS = 4
ALONE = []  # each has a process of its own, in which CUDA has not started
ON_A_GPU = []  # each runs in every rank, before its set_device and after
TOGETHER = []  # these have a process group too


def habit(kind):
    return lambda function: kind.append(function) or function


def seen(value):
    """Sums over ranks may round differently, so tensors are compared to four places."""
    if isinstance(value, torch.Tensor):
        return [str(value.device), [round(x, 4) for x in value.detach().flatten().tolist()]]
    if isinstance(value, list | tuple):
        return [seen(part) for part in value]
    return value if isinstance(value, int | float | None) else str(value)


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return file


def fails(call):
    try:
        call()
    except (RuntimeError, AssertionError, IndexError):
        return True
    return False


def draws():
    return [torch.rand(2, device=number) for number in range(GPUS)]


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))


def trained(model, n):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(n)
    for _ in range(2):
        optimizer.zero_grad()
        loss = model(torch.randn(4, 3, device=n)).square().mean()
        loss.backward()
        optimizer.step()
    return loss


@habit(ALONE)
def counts():
    return cuda.device_count(), cuda.is_available(), torch.accelerator.device_count()


@habit(ALONE)
def accelerator():
    torch.accelerator.set_device_index(3)
    torch.accelerator.synchronize(3)
    return torch.accelerator.current_device_index(), torch.accelerator.current_accelerator()


@habit(ALONE)
def properties_of_all():
    return [cuda.get_device_properties(n).total_memory > 0 for n in range(cuda.device_count())]


@habit(ALONE)
def a_gpu_too_many():
    return fails(lambda: torch.ones(1).to(GPUS)), fails(lambda: cuda.set_device(GPUS))


@habit(ALONE)
def choosing_gpus_after_the_import():
    os.environ["CUDA_VISIBLE_DEVICES"] = "3,1"
    return cuda.device_count(), torch.ones(1).cuda(1), os.environ["CUDA_VISIBLE_DEVICES"]


@habit(ALONE)
def hiding_all_gpus():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return cuda.device_count(), cuda.is_available()


@habit(ALONE)
def reading_the_visible_gpus():
    return os.environ["CUDA_VISIBLE_DEVICES"]


@habit(ALONE)
def seed_from_the_current_device():
    cuda.set_device(2)
    torch.manual_seed(1 + cuda.current_device())
    return torch.rand(2, device="cuda"), torch.rand(2)


@habit(ALONE)
def seed_before_set_device():
    torch.manual_seed(1)
    cuda.manual_seed(7)
    cuda.set_device(2)
    return torch.rand(2, device="cuda"), draws()


@habit(ALONE)
def seed_after_set_device():
    torch.manual_seed(1)
    cuda.set_device(2)
    cuda.manual_seed(7)
    return cuda.initial_seed(), draws()


@habit(ALONE)
def a_generator_for_each_gpu():
    torch.manual_seed(1)
    return draws(), draws()


@habit(ALONE)
def default_generators():
    torch.manual_seed(1)
    cuda.init()
    cuda.default_generators[3].manual_seed(5)
    return [generator.initial_seed() for generator in cuda.default_generators], draws()


@habit(ALONE)
def the_authors_list_of_states():
    states = [torch.Generator(n).manual_seed(n).get_state() for n in range(GPUS)]
    cuda.set_rng_state_all(states)
    cuda.set_device(3)
    return draws()


@habit(ALONE)
def set_device_twice():
    torch.manual_seed(1)
    cuda.set_device(1)
    first = torch.rand(1, device="cuda")
    cuda.set_device(3)
    return first, torch.rand(1, device="cuda"), draws()


@habit(ALONE)
def a_model_on_two_gpus():
    torch.manual_seed(1)
    first, second = nn.Linear(2, 2).cuda(0), nn.Linear(2, 1).cuda(2)
    second(nn.functional.dropout(first(torch.ones(3, 2).cuda(0)).cuda(2))).sum().backward()
    return first.weight.grad, second.weight.grad


@habit(ALONE)
def a_default_device():
    torch.manual_seed(1)
    torch.set_default_device("cuda:3")
    return torch.rand(2), nn.Linear(1, 1).weight, torch.get_default_device()


@habit(ALONE)
def data_parallel_on_one_gpu():
    torch.manual_seed(1)
    model = nn.DataParallel(nn.Linear(2, 1), device_ids=[3])
    return model.module.weight, model.device_ids


@habit(ON_A_GPU)
def moves(n):
    x = torch.ones(1)
    return x.to(n), x.cuda(n), x.to(f"cuda:{n}"), x.to(torch.device(n)), x.to(device=n)


@habit(ON_A_GPU)
def moves_to_the_current_device(n):
    return torch.ones(1).cuda(), torch.ones(1).to("cuda", torch.half), cuda.current_device()


@habit(ON_A_GPU)
def moves_to_another_tensor(n):
    other = torch.ones(1, device=n).double()
    return torch.ones(1).to(other), torch.ones(1).type_as(other), torch.ones(1).to(other.device)


@habit(ON_A_GPU)
def factories(n):
    x = torch.arange(2, device=n)
    return x, x.new_ones(1), torch.ones_like(x), torch.tensor([1], device=n), x.new_tensor([2])


@habit(ON_A_GPU)
def numbers_of_a_tensor(n):
    x = torch.ones(1, device=n) * 2
    return x.device.index, x.get_device(), torch.get_device(x), x.is_cuda, x.is_cpu, x.type()


@habit(ON_A_GPU)
def printing(n):
    x = torch.ones(2, device=n)
    return repr(x), f"{x}", repr(nn.Parameter(x))


@habit(ON_A_GPU)
def asserting_the_device(n):
    device = torch.device("cuda", n)
    return [p.device == device for p in network().to(device).state_dict().values()]


@habit(ON_A_GPU)
def moves_of_a_module(n):
    empty = nn.Linear(1, 1, device="meta").to_empty(device=n)
    made = nn.Linear(1, 1, device=n)
    return empty.weight.device, made.weight, nn.Linear(1, 1).cuda(n).cpu().weight


@habit(ON_A_GPU)
def a_move_to_another_gpu_copies(n):
    a = torch.zeros(1, device=n)
    copies = [a.to((n + step) % GPUS) for step in (1, 2)]
    a += 1
    return a, copies


@habit(ON_A_GPU)
def a_move_to_the_host_copies(n):
    a = torch.zeros(1, device=n)
    best = a.cpu(), a.to("cpu"), a.detach().cpu().numpy()
    a += 1
    return best


@habit(ON_A_GPU)
def a_move_from_the_host_copies(n):
    host = torch.zeros(1)
    moved = host.cuda(n), torch.as_tensor(host, device=n)
    host += 1
    return moved


@habit(ON_A_GPU)
def a_move_to_the_same_gpu_does_not_copy(n):
    a = torch.zeros(1, device=n)
    return a.to(n) is a, a.cuda(n) is a, a.to(a.device) is a


@habit(ON_A_GPU)
def an_average_on_another_gpu(n):
    model = nn.Linear(1, 1).cuda(n)
    average = copy.deepcopy(model).to((n + 2) % GPUS)
    with torch.no_grad():
        model.weight += 1
        average.weight.lerp_(model.weight.to(average.weight.device), 0.5)
    return model.weight, average.weight


@habit(ON_A_GPU)
def copies(n):
    x = torch.ones(1, device=n)
    return copy.deepcopy(x), copy.copy(x), pickle.loads(pickle.dumps(x)), x.clone()


@habit(ON_A_GPU)
def a_device_context(n):
    with cuda.device(n):
        inside = cuda.current_device(), torch.rand(1, device="cuda")
    return inside, cuda.current_device()


@habit(ON_A_GPU)
def the_context_of_a_tensor(n):
    with cuda.device_of(torch.ones(1, device=n)):
        return cuda.current_device()


@habit(ON_A_GPU)
def a_device_as_a_context(n):
    with torch.device("cuda", n):
        return torch.rand(1), nn.Linear(1, 1).weight


@habit(ON_A_GPU)
def loading(n):
    file = saved(torch.ones(1, device=n))
    return torch.load(file)


@habit(ON_A_GPU)
def loading_to_a_place(n):
    places = f"cuda:{n}", torch.device("cuda", n), "cpu", "cuda", {"cuda:0": f"cuda:{n}"}
    return [torch.load(saved(torch.ones(1, device=0)), map_location=place) for place in places]


@habit(ON_A_GPU)
def loading_through_a_function(n):
    places = []

    def move(storage, place):
        places.append(place)
        return storage.cuda(n)

    return torch.load(saved(torch.ones(1, device=n)), map_location=move), places


@habit(ON_A_GPU)
def loading_a_script(n):
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(nn.Linear(1, 1), torch.ones(1)), file)
    file.seek(0)
    return torch.jit.load(file, map_location=f"cuda:{n}")(torch.ones(1, device=n)).item()


@habit(ON_A_GPU)
def resuming_an_optimizer(n):
    model = network().cuda(n)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.rand(2, 3, device=n)).sum().backward()
    optimizer.step()
    optimizer.load_state_dict(torch.load(saved(optimizer.state_dict()), map_location="cpu"))
    optimizer.step()
    return optimizer.state[model[3].weight]["exp_avg"]


@habit(ON_A_GPU)
def storages(n):
    made = torch.UntypedStorage(4, device=f"cuda:{n}")
    return made.device, torch.ones(1, device=n).untyped_storage().device


@habit(ON_A_GPU)
def one_state(n):
    state = cuda.get_rng_state(n)
    first = draws()
    cuda.set_rng_state(state, n)
    return first, draws()


@habit(ON_A_GPU)
def all_states(n):
    torch.rand(n + 1, device=n)
    states = cuda.get_rng_state_all()
    first = draws()
    cuda.set_rng_state_all(torch.load(saved(states)))
    return [state.sum().item() for state in states], first, draws()


@habit(ON_A_GPU)
def forking_generators(n):
    with torch.random.fork_rng(devices=[n]):
        inside = torch.rand(1, device=n)
    return inside, torch.rand(1, device=n)


@habit(ON_A_GPU)
def forking_all_generators(n):
    with torch.random.fork_rng():
        torch.manual_seed(9)
        inside = draws()
    return inside, draws()


@habit(ON_A_GPU)
def a_generator_of_its_own(n):
    generator = torch.Generator(device=f"cuda:{n}").manual_seed(3)
    drawn = torch.rand(2, device=n, generator=generator)
    return drawn, isinstance(generator, torch.Generator)


@habit(ON_A_GPU)
def dropout_under_checkpoint(n):
    def gradient(is_reentrant):
        x = torch.ones(6, device=n, requires_grad=True)
        checkpoint(nn.functional.dropout, x, use_reentrant=is_reentrant).square().sum().backward()
        return x.grad

    return gradient(False), gradient(True)


@habit(ON_A_GPU)
def a_factory_under_checkpoint(n):
    x = torch.ones(2, device=n, requires_grad=True)
    y = checkpoint(lambda x: x * torch.full([2], 3.0, device=n), x, use_reentrant=False)
    return torch.autograd.grad(y.sum(), x)


@habit(ON_A_GPU)
def a_gradient_hook(n):
    x = torch.ones(2, device=n, requires_grad=True)
    x.register_hook(lambda grad: grad + torch.full([2], grad.device.index, device=n))
    x.sum().backward()
    return x.grad


@habit(ON_A_GPU)
def a_backward_of_its_own(n):
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * torch.tensor([2.0]).cuda(n) + cuda.current_device()

    x = torch.ones(1, device=n, requires_grad=True)
    Twice.apply(x).backward()
    return x.grad


@habit(ON_A_GPU)
def a_prefetching_thread(n):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: (torch.ones(1).to(n), cuda.current_device())).result()


@habit(ON_A_GPU)
def a_prefetching_stream(n):
    stream = cuda.Stream(n)
    with cuda.stream(stream):
        x = torch.ones(1).pin_memory().to(n, non_blocking=True)
    cuda.current_stream(n).wait_stream(stream)
    return x, stream.device, cuda.current_stream(n).device, cuda.current_device()


@habit(ON_A_GPU)
def a_pinning_loader(n):
    return [x.cuda(n) for x in torch.utils.data.DataLoader(range(2), pin_memory=True)]


@habit(ON_A_GPU)
def timing(n):
    start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
    start.record()
    end.record(cuda.current_stream(n))
    cuda.synchronize(n)
    return start.elapsed_time(end) >= 0


@habit(ON_A_GPU)
def memory_figures(n):
    cuda.reset_peak_memory_stats(n)
    cuda.empty_cache()
    figures = cuda.max_memory_allocated(n), cuda.memory_reserved(n), *cuda.mem_get_info(n)
    return min(figures) >= 0, cuda.get_device_capability(n), bool(cuda.get_device_name(n))


@habit(ON_A_GPU)
def a_scaler(n):
    model = nn.Linear(2, 1).cuda(n)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scaler = torch.amp.GradScaler("cuda", init_scale=4)
    scaler.scale(model(torch.ones(2, device=n)).sum()).backward()
    scaler.unscale_(optimizer)
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1)
    scaler.step(optimizer)
    scaler.update()
    return model.weight, norm


@habit(ON_A_GPU)
def weight_averaging(n):
    average = torch.optim.swa_utils.AveragedModel(nn.Linear(1, 1), device=torch.device("cuda", n))
    average.update_parameters(nn.Linear(1, 1).cuda(n))
    return average.module.weight


@habit(ON_A_GPU)
def compiled_factories(n):
    def add(x):
        return x + torch.ones(3, device=x.device) + torch.ones(3, device=n) + torch.ones(3).to(n)

    torch.compiler.reset()
    return torch.compile(add, backend="aot_eager", fullgraph=True)(torch.ones(3, device=n))


@habit(TOGETHER)
def the_group(n):
    dist.barrier(device_ids=[n])
    return dist.get_backend(), dist.is_nccl_available(), dist.get_world_size()


@habit(TOGETHER)
def sums(n):
    x = torch.full([2], n, device="cuda")
    dist.all_reduce(x)
    parts = [torch.empty_like(x) for _ in range(GPUS)]
    dist.all_gather(parts, x + n)
    return parts


@habit(TOGETHER)
def objects(n):
    gathered = [None] * GPUS
    dist.all_gather_object(gathered, torch.ones(1, device=n))
    sent = [n]
    dist.broadcast_object_list(sent, 2, device=torch.device("cuda", n))
    return gathered, sent


@habit(TOGETHER)
def a_smaller_group(n):
    groups = [dist.new_group(pair, device_id=torch.device("cuda", n)) for pair in ([0, 1], [2, 3])]
    x = torch.tensor([n], device=n)
    dist.all_reduce(x, group=groups[n // 2])
    return x


@habit(TOGETHER)
def a_ring(n):
    received = torch.zeros(1, device=n)
    send = dist.P2POp(dist.isend, received + n, (n + 1) % GPUS)
    for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, received, (n - 1) % GPUS)]):
        work.wait()
    return received


@habit(TOGETHER)
def ddp_with_sync_bn(n):
    model = nn.SyncBatchNorm.convert_sync_batchnorm(network()).cuda()
    return trained(DistributedDataParallel(model, [n], n), n), model[1].running_mean


@habit(TOGETHER)
def ddp_with_inputs_on_the_host(n):
    model = DistributedDataParallel(nn.Linear(1, 1).cuda(), device_ids=[cuda.current_device()])
    return model(torch.ones(1)), model.device, model.device_ids, model.output_device


@habit(TOGETHER)
def compiled_ddp(n):
    model = DistributedDataParallel(network().cuda(), [n])
    return trained(torch.compile(model, backend="aot_eager"), n)


@habit(TOGETHER)
def polled_messages(n):
    tensor = torch.full((2,), float(n), device=n)
    work = dist.irecv(tensor, n - 1) if n % 2 else dist.isend(tensor, n + 1)
    deadline = time.monotonic() + 60
    while not work.is_completed() and time.monotonic() < deadline:
        time.sleep(0.01)
    return work.is_completed(), tensor


@habit(TOGETHER)
def first_fsdp(n):
    return trained(fsdp.FullyShardedDataParallel(network(), device_id=n), n)


@habit(TOGETHER)
def second_fsdp(n):
    model = fsdp.fully_shard(network().cuda(), mesh=init_device_mesh("cuda", (GPUS,)))
    return trained(model, n), model[0].weight.device, cuda.current_device()


def observe(habits, results, prefix, *args):
    for function in habits:
        if sys.argv[2:] and function.__name__ not in sys.argv[2:]:
            continue
        if args:
            torch.manual_seed(0)
        try:
            results[prefix + function.__name__] = seen(function(*args))
        except Exception:
            results[prefix + function.__name__] = traceback.format_exc()


def process(number, folder):
    results = {}
    if number < GPUS:
        observe(ON_A_GPU, results, f"before set_device {number}: ", number)
        cuda.set_device(number)
        observe(ON_A_GPU, results, f"rank {number}: ", number)
        device = torch.device("cuda", number)
        url = f"file://{folder}/store"
        dist.init_process_group("nccl", url, world_size=GPUS, rank=number, device_id=device)
        observe(TOGETHER, results, f"rank {number}: ", number)
        dist.destroy_process_group()
    else:
        observe([ALONE[number - GPUS]], results, "alone: ")
    Path(folder, f"{number}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    torch.set_num_threads(1)
    fork = multiprocessing.get_context("fork")
    children = [
        fork.Process(None, process, args=(n, sys.argv[1])) for n in range(GPUS + len(ALONE))
    ]
    for child in children:
        child.start()
    for child in children:
        child.join()
    sys.exit(any(child.exitcode for child in children))
