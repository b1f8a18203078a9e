import gc
import logging
import os
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")
torch.set_num_threads(1)

IS_SIMULATED = "SIMULATED_CUDA_GPUS" in os.environ

if find_spec("detectron2") is None:
    collect_ignore = [path for path in Path(__file__).parent.iterdir() if path.name != "core"]


def pytest_report_header():
    return [] if find_spec("detectron2") else "detectron2 is not installed, so only tests/core runs"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test on the CPU, and again on a GPU under ``-m gpu``."""
    return request.param


def pytest_collection_finish():
    gc.freeze()  # later collections then skip the imported libraries


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU; `./run test --gpus 2` simulates two")
    if item.get_closest_marker("null_gpu") and "NULLGPU_CARDS" not in os.environ:
        pytest.skip("needs null GPUs; use `./run test --null-gpus 1`")
    if item.get_closest_marker("hardware") and IS_SIMULATED:
        pytest.skip("needs a real GPU")
    if item.get_closest_marker("simulated") and not IS_SIMULATED:
        pytest.skip("reads the counters of the simulated device")
    if item.get_closest_marker("two_gpus") and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A drawn VOC-format folder."""
    from d2_syncbn.cli.demo.shapes import draw_dataset

    root = tmp_path_factory.mktemp("shapes")
    draw_dataset(root, {"trainval": 10, "test": 5})
    return root


@pytest.fixture(scope="session")
def real_data():
    root = Path(os.environ.get("D2_SYNCBN_DATA", Path(__file__).parents[2] / "shared/data"))
    if not root.is_dir():
        pytest.skip("no real data; set D2_SYNCBN_DATA to a folder with voc-sample and bccd")
    return root


@pytest.fixture
def log(caplog):
    """caplog, also once detectron2's logger has stopped propagating."""
    logger = logging.getLogger("detectron2")
    propagate, logger.propagate = logger.propagate, True
    caplog.set_level(logging.INFO, "detectron2")
    yield caplog
    logger.propagate = propagate
