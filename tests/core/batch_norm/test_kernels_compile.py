"""Every launch that the layer and PreciseBN make is compiled for real GPUs. This needs none."""

import os
from collections import defaultdict

import pytest
import torch

from d2_syncbn.core.batch_norm.fused import Fused
from d2_syncbn.core.batch_norm.moments import Moments
from d2_syncbn.core.batch_norm.portable import RunningStats

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") == "1" or torch.cuda.is_available(),
    reason="replaces Triton's driver, which the interpreter or a GPU is using",
)


class Compiler:
    """Stands in for Triton's driver and for the kernels' module, and compiles each launch."""

    def __init__(self, capability):
        self.capability, self.binaries = capability, defaultdict(set)
        triton.runtime.driver.set_active(self)

    def get_current_target(self):
        return triton.backends.compiler.GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability  # Triton keeps one cache for each device

    def get_current_stream(self, device):
        return 0

    def __getattr__(self, name):
        from d2_syncbn.core.batch_norm import kernels

        self.kernel = getattr(kernels, name)
        return self

    def __getitem__(self, grid):
        def compile_only(*args, **options):
            self.binaries[self.kernel].add(self.kernel.warmup(*args, grid=grid, **options))

        return compile_only


def every_step(compiler, x, affine=True):
    path, channels = Fused(compiler), x.shape[1]
    vector, count = torch.ones(channels, dtype=x.dtype), torch.tensor(0)
    weight = vector if affine else None
    local = path.measure(x, len(x))
    path.accumulate(Moments.empty(channels, x.device), count, local)
    running = RunningStats(vector, vector, count, 0.1 if affine else None, affine)
    stats = path.finish(local, None, torch.float32, running)
    path.normalize(x, stats, weight, weight, 1e-5)
    sums = path.gradient_sums(x, x, stats, weight, 1e-5)[2]
    path.input_gradient(x, x, stats, weight, 1e-5, sums)


@pytest.mark.parametrize("capability", [80, 89, 90])
@pytest.mark.parametrize(
    "dtype, layout, channels, affine",
    [
        (torch.float32, torch.contiguous_format, 64, True),
        (torch.float16, torch.channels_last, 3, False),
        (torch.bfloat16, torch.contiguous_format, 1, True),
    ],
)
def test_the_kernels_compile_without_atomics(capability, dtype, layout, channels, affine):
    compiler = Compiler(capability)
    every_step(compiler, torch.ones(2, channels, 4, 5).to(dtype, memory_format=layout), affine)
    assert len(compiler.binaries) == 8
    for (binary,) in compiler.binaries.values():
        ptx = binary.asm["ptx"]
        assert binary.asm["cubin"]
        assert f".target sm_{capability}" in ptx
        assert "atom." not in ptx


def test_image_sizes_share_three_variants_of_a_kernel():
    compiler = Compiler(90)
    for layout in (torch.contiguous_format, torch.channels_last):
        for n, h, w in [(1, 16, 16), (2, 37, 50), (16, 7, 7), (512, 1, 1), (3, 200, 304)]:
            every_step(compiler, torch.empty(n, 64, h, w, memory_format=layout))
    assert sorted(map(len, compiler.binaries.values())) == [1, 1, 1, 1, 3, 3, 3, 3]
