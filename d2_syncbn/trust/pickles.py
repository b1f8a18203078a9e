"""Unpickling data, and nothing else.

torch's ``weights_only`` cannot read the model zoo's .pkl files, a deque or a random generator. So
this is Python's own unpickler with a list of the names that a file may use.
"""

import io
import pickle
import zipfile
from collections.abc import Callable, Iterable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ..compat import names_torch_allows
from ..core.errors import InputError, format_list

_GENERATORS = "MT19937 PCG64 PCG64DXSM Philox SFC64"
_DATA = {
    "argparse": "Namespace",
    "builtins": "bool bytes complex dict float frozenset int iter list range set slice str tuple",
    "collections": "Counter OrderedDict defaultdict deque",
    "datetime": "date datetime timedelta timezone",
    "pathlib": "PosixPath PurePosixPath",
    "random": "Random",
    "types": "SimpleNamespace",
    "numpy": "dtype",
    "numpy.core.multiarray": "scalar",
    "numpy.core.numeric": "_frombuffer",
    "numpy.random._pickle": "__bit_generator_ctor __generator_ctor __randomstate_ctor",
    "numpy.random.bit_generator": "SeedSequence __pyx_unpickle_SeedSequence",
    **{f"numpy.random._{name.lower()}": _GENERATORS for name in _GENERATORS.split()},
    "torch._C": "Generator",
    "detectron2.config.config": "CfgNode",
    "detectron2.structures.boxes": "Boxes BoxMode",
    "fvcore.common.history_buffer": "HistoryBuffer",
    # A LazyConfig gives an optimizer its betas as one of these lists.
    "omegaconf.base": "ContainerMetadata Metadata",
    "omegaconf.dictconfig": "DictConfig",
    "omegaconf.listconfig": "ListConfig",
    "omegaconf.nodes": "AnyNode",
    "typing": "Any",
}
_NAMES = {f"{module}.{name}" for module, names in _DATA.items() for name in names.split()}
# Pickles of protocol 2 have the names of Python 2, and NumPy 2 has renamed its core.
_OTHER_SPELLINGS = {
    "__builtin__.": "builtins.",
    "builtins.long": "builtins.int",
    "builtins.unicode": "builtins.str",
    "builtins.xrange": "builtins.range",
    "numpy._core.": "numpy.core.",
    "pathlib._local.": "pathlib.",
}


class Untrusted(InputError):
    """A file asks for code to be run."""

    @classmethod
    def of(cls, source: object, names: Iterable[str]) -> "Untrusted":
        return cls(
            f"{source} wants to call {format_list(dict.fromkeys(names))}, so it was refused and "
            "nothing was run. If you trust the file, pass --trust, or trust=True in a script."
        )


class _Inert:
    """Stands in for whatever a file may not use, so that the rest of the file can be read."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    __call__ = __setstate__ = __setitem__ = append = extend = __init__


def _empty_array(*args: Any) -> np.ndarray:
    """NumPy's pickles start so. ``ndarray`` itself could make objects out of raw bytes."""
    return np.empty(0)


class _Reader:
    """Serves torch.load as its ``pickle_module``.

    Attributes:
        wanted: the names that the file used and that were withheld.
    """

    def __init__(self) -> None:
        self.wanted: list[str] = []
        allowed = _NAMES | names_torch_allows()
        replaced: dict[str, Any] = {
            "numpy.ndarray": lambda *args: self.wanted.append("numpy.ndarray"),
            "numpy.core.multiarray._reconstruct": _empty_array,
            "torch.storage._load_from_bytes": lambda data: self.load(io.BytesIO(data), "cpu"),
        }
        wanted = self.wanted

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                full = f"{module}.{name}"
                for old, new in _OTHER_SPELLINGS.items():
                    if full.startswith(old):
                        full = full.replace(old, new)
                if full in replaced:
                    return replaced[full]
                if full in allowed and "." not in name:
                    return super().find_class(module, name)
                wanted.append(full)
                return type("Withheld", (_Inert,), {})

        self._unpickler = Unpickler

    def unpickle(self, file: Any, **options: Any) -> Any:
        return self._unpickler(file, **options).load()

    def load(self, file: Any, map_location: Any, **options: Any) -> Any:
        if _is_torchscript(file):  # torch.load would hand it to torch.jit.load
            self.wanted.append("its own TorchScript code")
            return None
        module = SimpleNamespace(__name__="pickle", Unpickler=self._unpickler, load=self.unpickle)
        return torch.load(file, map_location, module, weights_only=False, **options)


def _is_torchscript(file: Any) -> bool:
    names = []
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            names = archive.namelist()
    if isinstance(file, io.BytesIO):
        file.seek(0)
    return any(name.endswith("/constants.pkl") for name in names)


def _refusing(source: object, reader: _Reader, read: Callable[[], Any]) -> Any:
    try:
        result = read()
    except Exception:
        if not reader.wanted:
            raise
    if reader.wanted:
        raise Untrusted.of(source, reader.wanted)
    return result


def load_torch(file: Any, map_location: Any = "cpu", *, trust: bool, source: object = None) -> Any:
    """Read what torch.save wrote. ``source`` names the file in messages."""
    if trust:
        return torch.load(file, map_location, weights_only=False)
    reader = _Reader()
    return _refusing(source or file, reader, partial(reader.load, file, map_location))


def load_pickle(path: Any, *, trust: bool) -> Any:
    """Read a .pkl file, which Python 2 may have written."""
    with open(path, "rb") as file:
        if trust:
            return pickle.load(file, encoding="latin1")
        reader = _Reader()
        return _refusing(path, reader, partial(reader.unpickle, file, encoding="latin1"))


def peek(path: Any) -> Any:
    """A checkpoint's data, with inert objects in place of all others. Tensors stay on the disk."""
    return _Reader().load(str(path), "cpu", mmap=True)
