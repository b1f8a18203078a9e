"""The training loop behind both kinds of config."""

from contextlib import suppress
from typing import Any

from detectron2.engine import TrainerBase, hooks
from detectron2.utils.events import EventStorage

from ..compat import get_logger, registered_hooks
from ..core.comm.context import current
from .saving.saver import Saver
from .step import Step

logger = get_logger(__name__)


def _is_logged() -> bool:
    return current.rank is None or current.rank.number == 0


class _Storage(EventStorage):
    """Keeps what a model logs only for virtual rank 0, as the writers do for real ranks."""

    def put_scalar(self, *args: Any, **kwargs: Any) -> None:
        if _is_logged():
            super().put_scalar(*args, **kwargs)

    def put_image(self, *args: Any, **kwargs: Any) -> None:
        if _is_logged():
            super().put_image(*args, **kwargs)

    def put_histogram(self, *args: Any, **kwargs: Any) -> None:
        if _is_logged():
            super().put_histogram(*args, **kwargs)


class Loop(TrainerBase):
    """Runs the steps and the hooks.

    It reseeds the global generators from (seed, iteration, rank) before each step and after it. So
    a checkpoint needs no generator state, and no hook can change the model's random sampling.
    """

    seed: int
    iter: int
    _trainer: Step
    _saver: Saver

    def iterate(self) -> None:
        """Train to the end. After an error, no hook but the writers gets ``after_train``."""
        logger.info(f"Starting training from iteration {self.start_iter}")
        saver, self.iter = self._saver, self.start_iter
        with _Storage(self.iter) as self.storage, saver.listening():
            try:
                saver.before_training()
                self.before_train()
                saver.finish_saved_iteration(lambda: self._reseed("hooks"))
                for self.iter in range(self.start_iter, self.max_iter):  # noqa: B020
                    saver.before_iteration()
                    self._reseed("step")
                    self.before_step()
                    self.run_step()
                    saver.after_step()
                    self._reseed("hooks")
                    self.after_step()
                    saver.after_iteration()
            except BaseException as error:
                if isinstance(error, Exception):
                    logger.exception("Exception during training:")  # for this rank's log file
                self._close_writers()
                raise
            self.iter = self.max_iter
            self._reseed("hooks")
            with saver.after_training():
                self.after_train()

    def run_step(self) -> None:
        self._trainer.iter = self.iter
        self._trainer.run_step()

    def _reseed(self, purpose: str) -> None:
        self._trainer.reseed(self.seed, purpose, self.iter)

    def _close_writers(self) -> None:
        for hook in registered_hooks(self):
            if isinstance(hook, hooks.PeriodicWriter):
                with suppress(Exception):  # the first error is the one to show
                    hook.after_train()
