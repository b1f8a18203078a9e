"""What one training step costs besides the model."""

import sys
from collections import Counter

import pytest
from detectors import QuietTrainer, tiny_config
from detectron2.engine import HookBase
from ranks import run_ranks


class Watch(HookBase):
    """Counts, over one entire iteration, the pickles and our code's reads of float32 tensors.

    A tensor of that type would be on the GPU. What we exchange on the host is of other types.
    """

    def __init__(self):
        self.calls = Counter()

    def note(self, frame, event, called):
        name, caller = getattr(called, "__name__", ""), frame.f_globals["__name__"]
        if event == "c_call" and name == "dump" and caller.startswith("torch."):
            self.calls["pickles"] += 1
        is_read = event == "c_call" and name in ("item", "tolist", "cpu", "numpy")
        if is_read and caller.startswith("d2_syncbn") and str(called.__self__.dtype)[-2:] == "32":
            self.calls["reads"] += called.__self__.is_floating_point()

    def before_step(self):
        sys.setprofile(self.note if self.trainer.iter == 2 else None)


def _watched(rank, data, output, count):
    options = ("SOLVER.MAX_ITER", 5, "DATASETS.TEST", (), "SOLVER.VIRTUAL_RANKS", count)
    trainer, watch = QuietTrainer(tiny_config(data, output, *options)), Watch()
    trainer.register_hooks([watch])
    trainer.train()
    return watch.calls


@pytest.mark.parametrize("count", [0, 2], ids=["ddp", "virtual"])
def test_a_step_reads_the_losses_once_and_pickles_nothing(shapes, tmp_path, count):
    assert run_ranks(2, _watched, shapes, tmp_path, count) == [{"reads": 1}] * 2
