"""Every launch that the layer and PreciseBN make is compiled for real GPUs. This needs none."""

import os

import pytest
import torch

from d2_syncbn.core.batch_norm.fused import Fused
from d2_syncbn.core.batch_norm.moments import Moments
from d2_syncbn.core.batch_norm.portable import Running

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") == "1", reason="the interpreter replaces the compiler"
)


class Compiler:
    """Stands in for the kernels' module, and compiles each kernel for the arguments it gets."""

    def __init__(self, capability):
        from triton.backends.compiler import GPUTarget

        from d2_syncbn.core.batch_norm import kernels

        self.kernels, self.target, self.ptx = kernels, GPUTarget("cuda", capability, 32), {}

    def __getattr__(self, name):
        self.kernel = getattr(self.kernels, name)
        return self

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *args, num_warps=4, **constants):
        values = dict(zip(self.kernel.arg_names, args), **constants)
        fixed = {name: value for name, value in values.items() if name.isupper() or value is None}
        signature = {
            name: "constexpr" if name in fixed else triton.runtime.jit.mangle_type(values[name])
            for name in self.kernel.arg_names
        }
        source = triton.compiler.ASTSource(self.kernel, signature, fixed)
        binary = triton.compile(source, self.target, {"num_warps": num_warps})
        assert binary.asm["cubin"]
        self.ptx[self.kernel.__name__] = binary.asm["ptx"]


@pytest.mark.parametrize("capability", [80, 89, 90])
@pytest.mark.parametrize(
    "dtype, layout, affine",
    [
        (torch.float32, torch.contiguous_format, True),
        (torch.float16, torch.channels_last, False),
        (torch.bfloat16, torch.contiguous_format, True),
    ],
)
def test_the_kernels_compile_without_atomics(capability, dtype, layout, affine):
    compiler = Compiler(capability)
    path, x = Fused(compiler), torch.ones(2, 3, 4, 5).to(dtype, memory_format=layout)
    vector, count = torch.ones(3, dtype=dtype), torch.tensor(0)
    weight = vector if affine else None
    local = path.measure(x, 1)
    path.accumulate(Moments.empty(3, x.device), count, local)
    running = Running(vector, vector, count, 0.1 if affine else None, affine)
    stats = path.finish(local, None, torch.float32, running)
    path.normalize(x, stats, weight, weight, 1e-5)
    sums = path.gradient_sums(x, x, stats, weight, 1e-5)[2]
    path.input_gradient(x, x, stats, weight, 1e-5, sums)
    assert len(compiler.ptx) == 8
    for ptx in compiler.ptx.values():
        assert f".target sm_{capability}" in ptx and "atom." not in ptx
