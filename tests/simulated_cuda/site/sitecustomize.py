"""Gives torch the simulated device when it is imported, in this process and in its children."""

import ctypes
import importlib.machinery
import os
import sys


class TorchFinder:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_with_device(module):
            # torch looks its CUDA hooks up once, while it is imported.
            ctypes.CDLL(os.environ["SIMULATED_CUDA_LIBRARY"], ctypes.RTLD_GLOBAL)
            execute(module)
            import simulated_device  # noqa: F401

        spec.loader.exec_module = execute_with_device
        return spec


sys.meta_path.insert(0, TorchFinder())
