"""usage: with_gpus.py N PYTHON_ARGUMENTS...

Runs this Python with N simulated CUDA devices, which its child processes get too. The device is
compiled on first use. docs/gpu.md says what it does and does not show.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).resolve().parent
BUILDS = HERE.parents[1] / "build/simulated_cuda"
MOST_GPUS = 16


def library_path() -> Path:
    """Each version of the sources has its own build for each environment."""
    sources = sorted([*HERE.glob("*.cpp"), *HERE.glob("*.h")])
    digest = hashlib.sha256(f"{sys.prefix} {version('torch')}".encode())
    for source in sources:
        digest.update(source.read_bytes())
    return BUILDS / digest.hexdigest()[:12] / "_simulated_cuda.so"


def build(library: Path) -> None:
    compiler = os.environ.get("CXX", "c++")
    if shutil.which(compiler) is None:
        sys.exit(
            f"The simulated GPUs need a C++ compiler, and {compiler} was not found. Install one, "
            "as with `apt-get install g++`, or name yours in CXX."
        )
    import torch
    from torch.utils import cpp_extension

    if torch.backends.cuda.is_built() or not torch.__version__.startswith("2.10."):
        sys.exit(
            f"The simulated GPUs need the CPU build of torch 2.10, and this is {torch.__version__}"
            ". Unset D2_SYNCBN_PYTHON and D2_SYNCBN_ENV, or on real GPUs use `./run test -m gpu`."
        )
    print("Building the simulated device, which takes about a minute.", file=sys.stderr)
    headers = [*cpp_extension.include_paths(), sysconfig.get_path("include")]
    flags = ["-std=c++17", "-O1", "-fPIC", "-w", "-DUSE_DISTRIBUTED"]
    flags += [f"-I{folder}" for folder in headers]
    links = ["-ltorch_python", "-ltorch_cpu", "-lc10"]
    for folder in (*cpp_extension.library_paths(), Path(sys.prefix, "lib")):
        links += [f"-L{folder}", f"-Wl,-rpath,{folder}"]
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:

        def compile_one(source: Path) -> str:
            output = f"{scratch}/{source.stem}.o"
            subprocess.run([compiler, *flags, "-c", source, "-o", output], check=True)
            return output

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_one, sorted(HERE.glob("*.cpp"))))
        linked = f"{scratch}/{library.name}"
        subprocess.run([compiler, "-shared", *objects, *links, "-o", linked], check=True)
        os.replace(linked, library)  # so that an interrupted build leaves no library


def main() -> None:
    count = sys.argv[1] if len(sys.argv) > 1 else ""
    if not (count.isdigit() and 1 <= int(count) <= MOST_GPUS):
        sys.exit(f"The number of simulated GPUs is {count!r}. Give one from 1 to {MOST_GPUS}.")
    library = library_path()
    if not library.exists():
        build(library)
    paths = [str(HERE / "site"), str(library.parent), os.environ.get("PYTHONPATH", "")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    os.environ["SIMULATED_CUDA_GPUS"] = count
    os.environ["SIMULATED_CUDA_LIBRARY"] = str(library)
    cards, name = tempfile.mkstemp()  # a file that lasts as long as this process
    os.unlink(name)
    os.set_inheritable(cards, True)
    os.environ.setdefault("SIMULATED_CUDA_CARDS", f"/proc/{os.getpid()}/fd/{cards}")
    os.execv(sys.executable, [sys.executable, *sys.argv[2:]])


if __name__ == "__main__":
    main()
