"""The trainer's CPU threads."""

import ctypes

import torch
from detectors import QuietTrainer, tiny_config
from ranks import run_ranks


def _dynamic_threads(rank, data, output):
    openmp = ctypes.CDLL(torch._C.__file__)
    openmp.omp_set_dynamic(1)  # as importing OpenCV 4.11 does
    before = openmp.omp_get_dynamic()
    QuietTrainer(tiny_config(data, output))
    return before, openmp.omp_get_dynamic()


def test_openmp_may_not_withhold_threads_from_a_backward(shapes, tmp_path):
    assert run_ranks(1, _dynamic_threads, shapes, tmp_path) == [(1, 0)]
