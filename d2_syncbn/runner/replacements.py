"""All that ``d2-syncbn run`` replaces in torch and detectron2. docs/run.md has the same list."""

import functools
import inspect
import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..core.batch_norm.convert import convert_layers
from ..core.exact.install import make_new_groups_exact
from ..core.memory.running_out import add_advice, exit_when_out_of_memory
from .gpus import GPUs
from .repeatable import REPEATABLE
from .request import RunRequest
from .seeding import Seeder


def _replace(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """A decorator that puts a function in place of ``owner.name``. It is passed the original."""

    def decorate(function: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def replaced(*args: Any, **kwargs: Any) -> Any:
            return function(original, *args, **kwargs)

        setattr(owner, name, replaced)

    return decorate


# The devices.


def _answer_as_if(owner: Any, name: str, answer: Callable[[], Any], gpus: GPUs) -> None:
    """The command gets ``answer``. torch itself gets the truth, apart from its launcher."""
    if not hasattr(owner, name):
        return

    @_replace(owner, name)
    def replaced(original: Any, *args: Any, **kwargs: Any) -> Any:
        gpus.count()  # which follows CUDA_VISIBLE_DEVICES
        caller = sys._getframe(2).f_globals.get("__name__", "")
        is_torch = caller.partition(".")[0] == "torch" and caller != "torch.distributed.run"
        return original(*args, **kwargs) if is_torch else answer()


class _RealDevices(TorchFunctionMode):
    """Gives tensors and their factories the real device.

    Args:
        forms: the functions to call in place of some of torch's.
    """

    def __init__(self, gpus: GPUs, forms: dict[Any, Callable[..., Any]]) -> None:
        super().__init__()
        self._gpus = gpus
        self._forms = forms

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "device" in kwargs and func is not torch.device:
            kwargs = {**kwargs, "device": self._gpus.real(kwargs["device"])}
        if func is Tensor.to or func is Tensor.cuda:
            args = (args[0], *map(self._gpus.real, args[1:2]), *args[2:])
        is_for_gpu = (
            func is Tensor.cuda or func is Tensor.pin_memory or func is Tensor.record_stream
        )
        if is_for_gpu and not self._gpus.real_count():
            return None if func is Tensor.record_stream else args[0]
        try:
            return self._forms.get(func, func)(*args, **kwargs)
        except torch.cuda.OutOfMemoryError as error:
            add_advice(error)
            raise


def _take_real_device(owner: Any, name: str, gpus: GPUs) -> None:
    """Translate the argument ``device``, if the function has one."""
    function = getattr(owner, name, None)
    if not inspect.isfunction(function) or "device" not in inspect.signature(function).parameters:
        return
    place = list(inspect.signature(function).parameters).index("device")

    @_replace(owner, name)
    def replaced(original: Any, *args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = gpus.real(kwargs["device"])
        elif len(args) > place:
            args = (*args[:place], gpus.real(args[place]), *args[place + 1 :])
        return original(*args, **kwargs)


def _without_a_gpu_call(name: str, stand_in: Any, gpus: GPUs) -> None:
    """Make ``torch.cuda``'s function ``name`` call ``stand_in`` if the machine has no GPU."""

    @_replace(torch.cuda, name)
    def replaced(original: Any, *args: Any, **kwargs: Any) -> Any:
        function = original if gpus.real_count() else stand_in
        return function(*args, **kwargs)


def _stand_in_for_cuda(gpus: GPUs) -> None:
    """Without a GPU, the functions of ``torch.cuda`` that scripts use do the CPU's work or none."""
    card = SimpleNamespace(name="CPU", major=8, minor=0, total_memory=0, uuid="CPU")
    stand_ins = {
        "set_device": torch.cpu.set_device,
        "synchronize": torch.cpu.synchronize,
        "current_stream": torch.cpu.current_stream,
        "stream": torch.cpu.stream,
        "current_device": lambda: 0,
        "get_device_name": lambda device=None: card.name,
        "get_device_properties": lambda device=None: card,
        "get_device_capability": lambda device=None: (card.major, card.minor),
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: None,
        "reset_peak_memory_stats": lambda device=None: None,
        "is_bf16_supported": lambda *args, **kwargs: True,
    }
    for name, stand_in in stand_ins.items():
        _without_a_gpu_call(name, stand_in, gpus)

    @_replace(import_module("torch.cuda.nccl"), "version")
    def nccl_version(original: Any) -> Any:
        """The DDP of torch 2.4 logs it, also in a build that has no NCCL."""
        return original() if hasattr(torch._C, "_nccl_version") else (0, 0, 0)

    @_replace(torch.cuda.Stream, "__new__")
    def new_stream(original: Any, cls: type, device: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not gpus.real_count():
            return torch.cpu.Stream()
        return original(cls, gpus.real(device), *args, **kwargs)

    @_replace(torch.cuda.device, "__init__")
    def new_context(original: Any, self: Any, device: Any) -> None:
        original(self, gpus.real(device) if gpus.real_count() else -1)


def _replace_devices(gpus: GPUs) -> None:
    accelerator = getattr(torch, "accelerator", None)
    for owner in (torch.cuda, accelerator):
        _answer_as_if(owner, "device_count", gpus.count, gpus)
        _answer_as_if(owner, "is_available", lambda: gpus.count() > 0, gpus)
    _answer_as_if(accelerator, "current_accelerator", lambda: torch.device("cuda"), gpus)
    _answer_as_if(dist, "is_nccl_available", lambda: True, gpus)
    for owner in filter(None, (torch.cuda, accelerator)):
        for name in [name for name in vars(owner) if not name.startswith("_")]:
            _take_real_device(owner, name, gpus)
    _stand_in_for_cuda(gpus)

    @_replace(torch.serialization, "default_restore_location")
    def restore(original: Any, storage: Any, location: str) -> Any:
        return original(storage, gpus.real(location))


def _replace_wrappers(gpus: GPUs) -> None:
    @_replace(nn.parallel.DistributedDataParallel, "__init__")
    def new_ddp(
        original: Any,
        self: Any,
        module: nn.Module,
        device_ids: Any = None,
        output_device: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if gpus.real_count():
            real_ids = device_ids and [gpus.real(device) for device in device_ids]
            original(self, module, real_ids, gpus.real(output_device), *args, **kwargs)
        else:
            original(self, _with_cpu_sync_bn(module), None, None, *args, **kwargs)

    @_replace(nn.DataParallel, "__init__")
    def new_dp(
        original: Any,
        self: Any,
        module: nn.Module,
        device_ids: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        count = gpus.count() if device_ids is None else len(device_ids)
        if count > 1 and gpus.real_count() < gpus.count():
            raise RuntimeError(
                f"The command spreads one process over {count} GPUs with nn.DataParallel, which "
                "`d2-syncbn run` cannot do on fewer. Use its distributed mode."
            )
        real_ids = [gpus.real(device) for device in device_ids or range(count)]
        original(self, module, real_ids, *args, **kwargs)


def _with_cpu_sync_bn(model: nn.Module) -> nn.Module:
    """torch's layer refuses the CPU, and ours computes the same."""
    groups = {m.process_group for m in model.modules() if isinstance(m, nn.SyncBatchNorm)}
    for group in groups:

        def is_of_group(layer: nn.Module, group: Any = group) -> bool:
            return isinstance(layer, nn.SyncBatchNorm) and layer.process_group is group

        model = convert_layers(model, group, is_of_group)
    return model


# The flags.


def _constant(value: bool) -> property:
    """A property that ignores what it is set to."""
    return property(lambda owner: value, lambda owner, new: None)


def _keep_deterministic() -> None:
    """Nearly every script turns cuDNN's benchmark on, so these switches can no longer be set."""
    torch._C._set_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    cudnn = torch.backends.cudnn
    for name, value in (("benchmark", False), ("deterministic", True)):
        setattr(cudnn, name, value)
        setattr(type(cudnn), name, _constant(value))

    @_replace(torch, "use_deterministic_algorithms")
    def use(original: Any, mode: bool, **options: Any) -> None:
        original(True, **options)


def _precise_bn(model: nn.Module, data_loader: Any, num_iters: int = 200) -> None:
    from ..engine.hooks.audit import log_audit
    from ..engine.hooks.precise_bn import recalibrate

    recalibrate(model, data_loader, num_iters)
    log_audit(model, None)


def _after_torch(request: RunRequest) -> None:
    gpus = GPUs(request, torch.cuda.device_count)
    seeder = None if request.seed is None else Seeder(request.seed)
    if seeder is not None:
        seeder.seed_process()
    if request.deterministic:
        _keep_deterministic()
        exit_when_out_of_memory()

    def may_use_nccl(store: dist.Store, rank: int, size: int) -> bool:
        """NCCL needs a GPU for each rank, on every machine."""
        if seeder is not None:
            seeder.seed_rank(rank)
        has_enough = gpus.count() > 0 and len(request.gpus) >= request.ranks
        store.set(f"d2_syncbn/has_enough/{rank}", str(int(has_enough)))
        return all(int(store.get(f"d2_syncbn/has_enough/{other}")) for other in range(size))

    make_new_groups_exact(may_use_nccl)
    _replace_devices(gpus)
    _RealDevices(gpus, REPEATABLE if request.deterministic else {}).__enter__()
    _replace_wrappers(gpus)


def after_import(module: ModuleType) -> None:
    """Called with each module that `sitecustomize` watches, as soon as that has been run."""
    request = RunRequest.of_environment()
    name = module.__name__
    if name == "torch":
        _after_torch(request)
    elif name == "detectron2.utils.env" and request.seed is not None:
        seeder = Seeder(request.seed)

        @_replace(module, "seed_all_rng")
        def seed_all(original: Any, seed: int | None = None) -> None:
            """Its default, for SEED -1, comes from the clock."""
            rank = dist.get_rank() if dist.is_initialized() else 0
            original(seeder.seed_for("detectron2", rank) if seed is None else seed)

    elif name == "detectron2.layers.roi_align" and request.deterministic:
        from ..modeling.deterministic_roi_align import roi_align

        vars(module)["roi_align"] = roi_align
    elif name == "detectron2.engine.hooks" and request.precise_bn:
        vars(module)["update_bn_stats"] = _precise_bn
