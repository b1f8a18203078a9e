"""What a command observes under `run` is what a machine with its GPUs shows it."""

import json
import sys

import pytest
import torch
from under_run import HERE, finish, start, start_plainly

needs_our_torch = pytest.mark.skipif(torch.__version__ < "2.10", reason="uses torch.accelerator")


def observed(folder, launch, **options):
    finish(launch(sys.executable, HERE / "habits.py", folder, **options))
    results = [json.loads(path.read_text()) for path in folder.glob("*.json")]
    return {name: value for result in results for name, value in result.items()}


def habits_in(names):
    return {name.split()[-1] for name in names}


def crashed(results):
    return {name: value for name, value in results.items() if "Traceback" in str(value)}


@pytest.fixture(scope="module")
def truth(tmp_path_factory):
    machine = {"SIMULATED_CUDA_GPUS": "4", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}
    results = observed(tmp_path_factory.mktemp("plain"), start_plainly, **machine)
    assert not crashed(results)
    assert len(habits_in(results)) >= 60
    return results


@pytest.mark.gpu
@pytest.mark.simulated
@pytest.mark.parametrize("gpus", ["1", "2", "3", "4", "6"])
def test_every_habit_gives_what_it_gives_on_four_gpus(truth, tmp_path, gpus):
    assert observed(tmp_path, start, ranks=4, SIMULATED_CUDA_GPUS=gpus) == truth


@pytest.mark.slow
@needs_our_torch
def test_without_a_gpu_the_habits_work_and_moves_copy(tmp_path):
    results = observed(tmp_path, start, ranks=4, CUDA_VISIBLE_DEVICES="")
    assert habits_in(crashed(results)) == {"a_gradient_hook"}  # a gradient has no GPU's number
    assert results["rank 3: a_move_to_the_host_copies"][:2] == [["cpu", [0]]] * 2
    assert results["rank 3: a_move_from_the_host_copies"] == [["cuda:3", [0]]] * 2


@pytest.mark.slow
def test_without_a_gpu_inductor_compiles(tmp_path):
    code = """
import torch
model = torch.compile(torch.nn.Linear(2, 1).cuda(1))
model(torch.ones(2, device="cuda:1")).sum().backward()
print("gradient", model.weight.grad.tolist())"""
    env = {"CUDA_VISIBLE_DEVICES": "", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    assert "gradient [[1.0, 1.0]]" in finish(start(sys.executable, "-c", code, **env))
