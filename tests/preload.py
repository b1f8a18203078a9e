"""What the server that forks the tests' processes loads once, so that none of them has to."""

import gc
import os
from contextlib import suppress
from importlib import import_module

NAMES = """torch._dynamo torch.distributed.fsdp torch.distributed.tensor torch.utils.cpp_extension
torch.utils.tensorboard pytest hypothesis hydra.core.override_parser.overrides_parser cv2
matplotlib.backends.backend_agg d2_syncbn.cli.recalibrate d2_syncbn.cli.predict"""

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or an import would start CUDA before the fork
for name in NAMES.split():
    with suppress(ImportError):
        import_module(name)
gc.freeze()  # a collection would otherwise copy all this memory into each child
