"""Starting a loop from weights or from a checkpoint."""

from collections.abc import Mapping
from typing import Any

from detectron2.engine import HookBase
from detectron2.utils.file_io import PathManager

from ..compat import get_logger
from ..core.comm.collectives import failing_together
from ..data.classes import check_class_order
from ..migration.checkpoints import saved_setup, upgrade
from ..migration.holdout import restore_trainers_holdout
from ..recipe.pretraining import check_pretraining
from .assembly import build_loader
from .loop import Loop
from .saving.output_dir_guard import OutputDirGuard
from .saving.packing import unpack
from .saving.scheduler import read_checkpoint
from .saving.weights import load_saved_model, load_weights
from .virtual_step import VirtualStep

logger = get_logger(__name__)


class ResumableLoop(Loop):
    _output_dir_guard: OutputDirGuard
    _precise_bn: HookBase | None = None

    def _build_precise_bn_hook(self) -> HookBase | None:
        return self.recipe.build_precise_bn_hook(self.model, self.build_train_loader)

    def resume_or_load(
        self, resume: bool = True, *, resume_from: str | None = None, trust: bool = False
    ) -> None:
        """Continue from the newest intact checkpoint in OUTPUT_DIR, or else load MODEL.WEIGHTS.

        Args:
            resume_from: continue from this checkpoint instead.
            trust: let the files run code that they hold, as a hook's pickled objects need.
        """
        self.checkpointer.trust = trust
        path = resume_from
        if resume and not path:
            path = self.checkpointer.find_resume_file(self.settings.checkpoint_prefix)
        if path:
            self._resume(str(path), trust)
            return
        key = self.recipe.key("weights")
        rest = load_weights(self.model, self.settings.weights, key, complete=False, trust=trust)
        check_pretraining(self.recipe, self.model, rest)
        classes = self.recipe.class_names("train")
        check_class_order(saved_setup(rest).get("class_names"), classes, None)

    def _resume(self, path: str, trust: bool) -> None:
        with failing_together():
            checkpoint = read_checkpoint(PathManager.get_local_path(path), trust=trust)
        self._output_dir_guard.compare_with_saved_run(path, trust=trust)
        with failing_together():
            load_saved_model(self.checkpointer.model, checkpoint, path)
        for key, part in self.checkpointer.checkpointables.items():
            if key in checkpoint:
                part.load_state_dict(checkpoint[key])
        self.checkpoint_scheduler.set_resumed_checkpoint(path)
        self._has_resumed = True
        self.start_iter = self.iter + 1
        logger.info(f"Resuming from {path}.")

    def state_dict(self) -> dict[str, Any]:
        return self.run_state.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        state = upgrade(unpack(state_dict, "The state", trust=self.checkpointer.trust))
        is_redivided = restore_trainers_holdout(self, state)
        self.run_state.check(state)
        self.iter = state["iteration"]
        self._trainer.iter = self.iter
        seed = state["d2_syncbn"].get("seed", self.seed)
        if is_redivided or seed != self.seed:  # its sampler may have drawn from the other seed
            with self.recipe.applied():
                self._step.data_loader = build_loader(self, self.recipe.changed(seed=seed))
            if isinstance(self._step, VirtualStep):
                self._step.loader_seed = seed
        self.run_state.load_state_dict(state)
        self.seed = seed
