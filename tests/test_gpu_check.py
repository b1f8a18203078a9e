"""The frame of ./run gpu-check. CI runs its parts at a tiny size."""

from importlib import import_module

from benchmarks.__main__ import NAMES, ON_REQUEST
from benchmarks.gpu_check import run_part


def test_a_part_that_fails_or_hangs_is_reported_with_its_output():
    passed, text = run_part("a", ["-c", "print('so far'); 1 / 0"])
    assert not passed
    assert "failed with status 1" in text
    assert "    ZeroDivisionError" in text
    passed, text = run_part("b", ["-uc", "print('so far'); import time; time.sleep(99)"], 1)
    assert not passed
    assert "time limit" in text
    assert "    so far" in text


def test_every_benchmark_can_be_imported():
    for name in (*NAMES, *ON_REQUEST):
        assert callable(import_module(f"benchmarks.{name}").run)
