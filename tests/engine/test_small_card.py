"""Four virtual ranks of our trainer on one simulated card."""

from itertools import pairwise

import pytest
import torch
from commands import train_command
from detectors import QuietTrainer, rows, saved, tiny_config, train_with
from detectron2.engine import CallbackHook
from on_a_card import LARGE, counts, on_card
from ranks import error_of, run_ranks
from reference import identical

from d2_syncbn.core.memory import host

OPTIONS = ("MODEL.DEVICE", "cuda", "SOLVER.VIRTUAL_RANKS", 4, "SOLVER.DETERMINISTIC", True)
OPTIONS += ("MODEL.BACKBONE.NAME", "build_resnet_backbone", "SOLVER.BASE_LR", 0.002)
OPTIONS += ("SOLVER.IMS_PER_BATCH", 8, "SOLVER.MAX_ITER", 3, "INPUT.MAX_SIZE_TRAIN", 999)
OPTIONS += ("INPUT.MIN_SIZE_TRAIN", (224, 256), "INPUT.MIN_SIZE_TEST", 256)
OPTIONS += ("MODEL.RESNETS.STEM_OUT_CHANNELS", 8, "MODEL.RESNETS.RES2_OUT_CHANNELS", 32)
OPTIONS += ("MODEL.RESNETS.WIDTH_PER_GROUP", 2)
AMP = ("SOLVER.AMP.ENABLED", True, "SOLVER.AMP.DTYPE", "bfloat16")
RECOMPUTE = ("SOLVER.RECOMPUTE", True)


def _train(rank, data, output, *overrides):
    emptied = []
    hook = CallbackHook(before_step=lambda _: emptied.append(counts().emptied))
    train_with([hook], tiny_config(data, output, *OPTIONS, *overrides))
    return [after - before for before, after in pairwise(emptied)]


@pytest.mark.gpu
@pytest.mark.simulated
@pytest.mark.parametrize(
    "options", [(), RECOMPUTE, AMP, AMP + RECOMPUTE], ids=["plain", "recompute", "amp", "both"]
)
def test_half_of_the_memory_gives_the_same_weights_statistics_and_scores(shapes, tmp_path, options):
    def run(name, size):
        emptied, peak = on_card(size, _train, shapes, tmp_path / name, *options, timeout=400)
        files = (tmp_path / name).glob("inference/*/*.txt")
        result = saved(tmp_path / name), {path.name: path.read_text() for path in files}
        return result, peak, max(map(max, emptied))

    expected, peak, _ = run("large", LARGE)
    result, _, emptied = run("small", 0.5 * peak)
    assert identical(result, expected)
    assert expected[1]
    # One recomputed block is larger than a rank's share here, so the card changes hands in it.
    assert emptied <= 4 or RECOMPUTE[0] in options


def _swallowing(rank, data, output, is_deterministic):
    def swallow(*args):
        if rank == 1 and trainer.iter == 1:
            error_of(torch.empty, 2**42, device="cuda")

    options = ("MODEL.DEVICE", "cuda", "SOLVER.CHECKPOINT_PERIOD", 1, "DATASETS.TEST", ())
    options += ("SOLVER.DETERMINISTIC", is_deterministic)
    trainer = QuietTrainer(tiny_config(data, output, *options))
    trainer.model.register_forward_hook(swallow)
    trainer.train()


@pytest.mark.gpu
def test_a_swallowed_out_of_memory_error_ends_a_deterministic_run_unsaved(shapes, tmp_path):
    with pytest.raises(AssertionError, match="changes the bits"):
        run_ranks(2, _swallowing, shapes, tmp_path, True, device="cuda")
    assert len(rows(tmp_path, "steps.jsonl")) == 1
    assert not (tmp_path / "model_0000001.pth").exists()
    run_ranks(2, _swallowing, shapes, tmp_path / "loose", False, device="cuda")
    assert saved(tmp_path / "loose")["iteration"] == 1


def _leave_no_memory():
    host.SPARE = 1 << 50


def test_ranks_that_the_host_cannot_hold_are_not_started(shapes, tmp_path):
    options = ("SOLVER.VIRTUAL_RANKS", 4)
    command = train_command(shapes, tmp_path, *options, ranks=1, prepare=_leave_no_memory).finish(1)
    assert "host's memory is too small for 4 ranks" in command.last_line
