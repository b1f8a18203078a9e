"""Each public function of torch that takes a device is translated by `run`, or known to need none.

A new one fails here. Then replace it in emulator/replacements, or list it with its reason.
"""

import inspect
import json
import re
import sys
import warnings
from importlib import import_module
from importlib.util import find_spec

from under_run import finish, start

MODULES = """cuda cuda.memory cuda.comm cuda.nccl accelerator random futures amp nn nn.parallel
nn.utils distributed distributed.fsdp distributed.tensor distributed.optim distributed.checkpoint
jit utils.data utils.checkpoint optim.swa_utils serialization hub profiler autograd"""

PASS_IT_TO_A_TENSOR = """set_default_device load hub.load_state_dict_from_url from_dlpack
AveragedModel.__init__ update_bn UninitializedBuffer.__new__ UninitializedParameter.__new__"""
USE_ONLY_ITS_TYPE = """GradScaler.__init__ get_device_module get_default_backend_for_device
get_backend_impl Backend.register_backend DataLoader.__init__ DefaultDeviceType.set_device_type
TypedStorage.is_pinned TypedStorage.pin_memory"""
ARE_NOT_FOR_CUDA = "Module.ipu Module.xpu Module.mtia TypedStorage.hpu validate_hpu_device"
ARE_CALLED_BY_TORCH = """DataParallel.replicate DataParallel.scatter DataParallel.gather
DistributedDataParallel.scatter DistributedDataParallel.to_kwargs DistributedDataParallel.gather
set_device_states validate_cuda_device TypedStorage.__new__ TypedStorage.__init__ TypedStorage.to"""
KNOWN = [PASS_IT_TO_A_TENSOR, USE_ONLY_ITS_TYPE, ARE_NOT_FOR_CUDA, ARE_CALLED_BY_TORCH]


def functions_of(name, value):
    if not inspect.isclass(value):
        return {name: value}
    names = [name for name in vars(value) if name[0] != "_" or name in ("__init__", "__new__")]
    return {f"{name}.{method}": inspect.getattr_static(value, method) for method in names}


def takes_a_device(function):
    names = set(inspect.signature(function).parameters) - {"device_type", "device_mesh"}
    return any(re.search("device|gpu|location", name) for name in names)


def scan():
    """For each function that takes a device, whether `run` has replaced it."""
    found = {}
    names = ["torch", *(f"torch.{name}" for name in MODULES.split())]
    for module in map(import_module, filter(find_spec, names)):
        for name, value in list(vars(module).items()):
            home = str(getattr(value, "__module__", ""))
            is_layer = home.startswith("torch.nn.modules") and name != "Module"  # calls a factory
            if name[0] == "_" or not home.startswith("torch") or is_layer:
                continue
            for full_name, function in functions_of(name, value).items():
                function = getattr(function, "__func__", function)
                if inspect.isfunction(function) and takes_a_device(function):
                    is_replaced = "replacements" in function.__code__.co_filename
                    found[f"{module.__name__}.{full_name}"] = is_replaced
    return found


def test_no_function_that_takes_a_device_is_missed():
    output = finish(start(sys.executable, __file__, CUDA_VISIBLE_DEVICES=""))
    found = json.loads(output.splitlines()[-1])
    known = tuple(f".{name}" for names in KNOWN for name in names.split())
    assert found["torch.distributed.init_process_group"]
    assert not [name for name in found if not found[name] and not name.endswith(known)]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(json.dumps(scan()))
