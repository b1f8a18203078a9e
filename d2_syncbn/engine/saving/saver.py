"""When a run is saved, stopped and resumed.

Checkpoints are written between iterations, after all hooks, so each holds the state of every hook
after its step. An iteration that ends in PreciseBN or an evaluation is preceded by a checkpoint. A
run that is stopped in such a long pass therefore repeats one step, and no hook is ever replayed.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from detectron2.engine import HookBase, hooks

from ...compat import get_logger, period_of, registered_hooks
from ...core.comm.collectives import all_reduce_host, broadcast_object, failing_together
from ...core.errors import InputError, describe
from ...launcher.failure import Preempted, StopRequest
from ..hooks.checkpoints import SaveCheckpoints
from ..hooks.precise_bn import AuditBN, DistributedPreciseBN
from ..hooks.schedule import evaluation_is_due, is_due
from .checkpoint import SafeCheckpointer, SaveRequest
from .state import RunState
from .weights import load_saved_model

logger = get_logger(__name__)

_UNFINISHED = "model_unfinished"


class Saver:
    """Every rank must call each of its methods.

    Attributes:
        precise_bn: the trainer's PreciseBN hook, which may be of any class.
    """

    def __init__(self, trainer: Any, state: RunState) -> None:
        self._trainer, self._state = trainer, state
        self._stop = StopRequest()
        self._saved_iteration = -1
        self._resumed_from = ""
        self.precise_bn: HookBase | None = None

    @property
    def _checkpointer(self) -> SafeCheckpointer:
        return self._trainer.checkpointer

    def resume(self, path: str) -> None:
        """Load a run's own checkpoint. It is unpickled in full, as hooks may save any object."""
        with failing_together():
            local_path = self._checkpointer.path_manager.get_local_path(path)
            try:
                checkpoint = torch.load(local_path, map_location="cpu", weights_only=False)
            except Exception as error:
                raise InputError(
                    f"Cannot resume: {path} is intact but cannot be loaded ({describe(error)}). "
                    "Resume with the code that saved it."
                ) from error
            if "trainer" not in checkpoint:
                raise InputError(
                    f"{path} holds no training state. To start from its weights, give it as "
                    "MODEL.WEIGHTS and leave out --resume."
                )
            load_saved_model(self._checkpointer.model, checkpoint, path)
        for key, part in self._checkpointer.checkpointables.items():
            if key in checkpoint:
                part.load_state_dict(checkpoint[key])
        self._resumed_from = path
        logger.info(f"Resuming from {path}.")

    def listening(self) -> AbstractContextManager[None]:
        """Inside this block, a stop signal waits until stopping loses nothing."""
        return self._stop.listening()

    def before_training(self) -> None:
        self._state.iteration = self._saved_iteration = self._trainer.start_iter - 1
        self._state.mid_step = False
        self._state.load_hooks(last_chance=True)

    def finish_saved_iteration(self, reseed: Callable[[], None]) -> None:
        """Run the passes that the resumed checkpoint's iteration still lacks.

        That is the pending work of a checkpoint of format version 1, or the last PreciseBN pass and
        the final checkpoint of a run that has no step left. No other hook takes part.
        """
        trainer, state = self._trainer, self._state
        precise_bn = self._precise_bn_hooks()
        ends_here = trainer.start_iter == trainer.max_iter
        todo: list[HookBase] = []
        if ends_here and state.saved_max_iter not in (None, trainer.max_iter):
            todo += [h for h in precise_bn if not is_due(state.iteration, self._period(h), 0)]
        if state.pending == "long_pass":
            todo += precise_bn
        if todo or (ends_here and not self._resumed_from.endswith("_final.pth")):
            todo += self._hooks_of(SaveCheckpoints)
        if state.pending is not None:
            todo += self._hooks_of(hooks.EvalHook)
        if not todo:
            return
        trainer.iter = trainer.storage.iter = state.iteration
        self._stop.set_all_saved(True)
        reseed()
        for hook in todo:
            hook.after_step()
        state.pending = None
        self.after_iteration()

    def before_iteration(self) -> None:
        if self._long_pass_is_due() and self._saved_iteration != self._state.iteration:
            self.save(SaveRequest(_UNFINISHED))
        self._state.mid_step = True

    def after_step(self) -> None:
        """Call this between the optimizer's step and the hooks."""
        self._state.iteration = self._trainer.iter
        self._stop.set_all_saved(self._long_pass_is_due())

    def after_iteration(self) -> None:
        """Write what the hooks asked for, and stop if any rank got a signal."""
        self._stop.set_all_saved(False)
        self._state.mid_step = False
        stopping = self._write_requested()
        if stopping and self._state.iteration + 1 < self._trainer.max_iter:
            name = f"model_{self._state.iteration:07d}"
            self.save(SaveRequest(name))
            raise Preempted(f"Stopped by a signal, and saved {name}.pth. Continue with --resume.")

    @contextmanager
    def after_training(self) -> Iterator[None]:
        """The block in which the hooks get ``after_train``.

        What a hook or a script saves from now on may hold other weights, such as an average, so a
        resume prefers the final checkpoint to it.
        """
        self._state.ranks.gather()  # one rank may then save alone
        self._stop.set_all_saved(True)
        self._state.mid_step = True
        yield
        self._state.mid_step, self._checkpointer.saved_directly = False, []
        self._write_requested()
        self._state.mid_step = True

    def _write_requested(self) -> bool:
        """Carry out rank 0's requests, and tell whether any rank was asked to stop."""
        checkpointer = self._checkpointer
        requests, direct = checkpointer.requests, checkpointer.saved_directly
        checkpointer.requests, checkpointer.saved_directly = [], []
        flags = torch.tensor([self._stop.requested, bool(requests or direct)], dtype=torch.int32)
        stopping, has_work = all_reduce_host(flags).tolist()
        if has_work:
            extras = {saved.name: saved.extras for saved in direct}
            files = {s.name: s.fingerprint for s in direct if checkpointer.exists(s.name)}
            requests, files = broadcast_object((requests, files), 0)
            # What a hook saved by itself lacks the later hooks' work and the other ranks' state.
            for name, fingerprint in files.items():
                self._state.ranks.gather()
                with failing_together():
                    checkpointer.write(name, extras.get(name, {}), only_if=fingerprint)
            for request in sorted(requests, key=lambda request: request.resume_from):
                self.save(request)
        return bool(stopping)

    def save(self, request: SaveRequest) -> None:
        """It returns when the file is on disk."""
        checkpointer = self._checkpointer
        self._state.ranks.gather()
        with failing_together():
            written = checkpointer.write(request.name, {"iteration": self._state.iteration})
            if written and request.resume_from:
                checkpointer.tag_last_checkpoint(f"{request.name}.pth")
                for name in {*request.replaces, _UNFINISHED} - {request.name}:
                    checkpointer.remove(name)
        if request.resume_from:
            self._saved_iteration = self._state.iteration

    def _hooks_of(self, *kinds: type) -> list[HookBase]:
        return [hook for hook in registered_hooks(self._trainer) if isinstance(hook, kinds)]

    def _precise_bn_hooks(self) -> list[HookBase]:
        kinds = (DistributedPreciseBN, hooks.PreciseBN, AuditBN)
        registered = registered_hooks(self._trainer)
        return [hook for hook in registered if hook is self.precise_bn or isinstance(hook, kinds)]

    def _period(self, hook: HookBase) -> int:
        return period_of(hook, self._trainer.settings.eval_period)

    def _long_pass_is_due(self) -> bool:
        now, end = self._trainer.iter, self._trainer.max_iter
        return any(is_due(now, self._period(h), end) for h in self._precise_bn_hooks()) or any(
            evaluation_is_due(now, self._period(h), end) for h in self._hooks_of(hooks.EvalHook)
        )
