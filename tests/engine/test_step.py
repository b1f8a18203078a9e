"""What one training step costs besides the model."""

import sys
from collections import Counter

import pytest
from detectors import QuietTrainer, tiny_config
from detectron2.engine import HookBase
from ranks import run_ranks


class Watch(HookBase):
    """Counts, over one entire iteration, what our own code pickles or reads from a tensor."""

    def __init__(self):
        self.calls = Counter()

    def note(self, frame, event, called):
        if event == "call" and frame.f_code.co_name == "_object_to_tensor":
            self.calls["pickle"] += 1
        is_read = event == "c_call" and called.__name__ in ("item", "tolist", "cpu")
        if is_read and frame.f_globals["__name__"].startswith("d2_syncbn.engine"):
            self.calls[frame.f_code.co_name] += 1

    def before_step(self):
        sys.setprofile(self.note if self.trainer.iter == 1 else None)


def _watched(rank, data, output, count):
    options = ("SOLVER.MAX_ITER", 4, "DATASETS.TEST", (), "SOLVER.VIRTUAL_RANKS", count)
    trainer, watch = QuietTrainer(tiny_config(data, output, *options)), Watch()
    trainer.register_hooks([watch])
    trainer.train()
    return watch.calls


@pytest.mark.parametrize("count", [0, 4], ids=["ddp", "virtual"])
def test_a_step_reads_the_losses_once_and_pickles_nothing(shapes, tmp_path, count):
    """Two of the three reads are of CPU tensors: the gathered losses and the stop flags."""
    expected = {"mean_over_ranks": 2, "_write_requested": 1}
    assert run_ranks(2, _watched, shapes, tmp_path, count) == [expected] * 2
