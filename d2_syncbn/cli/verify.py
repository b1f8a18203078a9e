"""d2-syncbn verify."""

import argparse
import tempfile
from pathlib import Path

from detectron2.engine import HookBase, hooks

from ..core.comm.context import USE_PROCESSES
from ..core.errors import InputError
from ..engine.hooks.checkpoints import SaveCheckpoints
from ..engine.trainer import SyncBNTrainer
from .common import Job, start_here
from .compare import compare_runs
from .logs import RunLog


class _Trainer(SyncBNTrainer):
    """Only takes steps, under the entire run's schedule."""

    def build_hooks(self) -> list[HookBase]:
        kept = (hooks.LRScheduler, SaveCheckpoints)
        return [hook for hook in super().build_hooks() if isinstance(hook, kept)]


def _train(job: Job, folder: Path) -> None:
    """The folder's name says whether the ranks are "threads" or "processes" under torch's DDP."""
    RunLog(console=False)
    settings = job.recipe.settings
    on_gpu = settings.device != "cpu"
    recipe = job.recipe.changed(
        output_dir=str(folder),
        val_loss=False,
        seed=max(settings.seed, 0),
        deterministic=settings.deterministic or on_gpu,
        virtual_ranks_as=folder.name,
    )
    trainer = _Trainer(recipe.cfg)

    def stop(trainer: SyncBNTrainer) -> None:
        if trainer.iter + 1 == job.args.steps:
            trainer.request_stop()

    trainer.register_hooks([hooks.CallbackHook(after_step=stop)])
    trainer.resume_or_load(resume=False, trust=job.args.trust)
    trainer.train()


def run(args: argparse.Namespace) -> int:
    job = Job(args)
    count = job.recipe.settings.virtual_ranks
    device = job.recipe.settings.device
    if count <= args.num_gpus:
        raise InputError(
            f"{job.recipe.key('virtual_ranks')} is {count}, so no process hosts several ranks. "
            "Set it to the recipe's number of GPUs, which must be more than --num-gpus."
        )
    with tempfile.TemporaryDirectory(prefix="d2_syncbn-") as temporary:
        folders = [Path(temporary, name) for name in ("processes", "threads")]
        # A run on one process happens in this one, which then cannot fork. So it comes last.
        for folder, processes in zip(folders, (count, args.num_gpus)):
            print(
                f"Running {args.steps} steps of {count} ranks in {processes} process(es).",
                flush=True,
            )
            start_here(_train, (job, folder), processes, device, args.num_gpus)
        faults, agreements = compare_runs(folders, trust=True)  # it has just written them
    print("\n".join([*agreements, *faults]))
    if not faults:
        print("Threads and processes computed the same bits.")
        return 0
    print(
        "Threads and processes differ. Look for state outside the model, such as a global variable "
        f"or a class attribute, and move it into the model. {USE_PROCESSES}"
    )
    return 1
