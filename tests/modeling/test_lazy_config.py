import sys

from detectors import load_config
from ranks import run_ranks


def _load_without_pkg_resources(rank):
    for name in [name for name in sys.modules if name.startswith("detectron2.model_zoo")]:
        del sys.modules[name]
    sys.modules["pkg_resources"] = None  # importing it now raises, as under a new setuptools
    cfg = load_config("pascal_voc_R_50_C4_24k.py", [])
    return cfg.model.backbone.stages.depth, cfg.train.checkpointer.period


def test_the_shipped_lazy_config_needs_no_pkg_resources():
    assert run_ranks(1, _load_without_pkg_resources) == [(50, 5000)]
