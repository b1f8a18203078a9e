"""d2-syncbn verify."""

import argparse
import json
import math
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from detectron2.engine import HookBase, hooks
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from ..core.batch_norm.kinds import unwrap
from ..core.comm.collectives import get_rank
from ..core.precise_bn.audit import digest_of
from ..engine.parallel import is_shard
from ..engine.trainer import SyncBNTrainer
from ..recipe import Recipe
from ..recipe.settings import device_type
from .common import Job, start_here
from .logs import CommandLog

_SHOWN = 5


class _Entry(NamedTuple):
    step: int
    name: str
    digest: str


def _tensors_in(value: Any) -> Iterator[Tensor]:
    """Also those in objects such as ``Instances``. Of a sharded tensor it gives the own part."""
    if isinstance(value, Tensor):
        yield value.to_local() if is_shard(value) else value.to_dense()  # type: ignore[attr-defined]
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)
    elif type(value).__module__.startswith("detectron2.structures"):
        yield from _tensors_in(vars(value))


class _Trace(HookBase):
    """Hashes this rank's tensors in the order in which they are computed, and stops the run."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self.entries: list[_Entry] = []

    def _note(self, name: str, value: Any) -> None:
        digest = b"".join(map(digest_of, _tensors_in(value))).hex()
        self.entries.append(_Entry(self.trainer.iter, name, digest))

    def _note_state(self, when: str) -> None:
        for name, value in self._model.state_dict().items():
            self._note(f"{name}, {when} the step", value)

    def _note_input(self, module: nn.Module, args: Any) -> None:
        if module in self._names:
            self._note(f"the input of {self._names[module]}", args)

    def _note_output(self, module: nn.Module, args: Any, output: Any) -> None:
        if module in self._names:
            self._note(f"the output of {self._names[module]}", output)

    def before_train(self) -> None:
        self._model = unwrap(self.trainer.model)
        self._names = {part: name or "the model" for name, part in self._model.named_modules()}
        self._note_state("before")
        # These hooks reach all modules, even the scripted ones that take none of their own.
        register_module_forward_pre_hook(self._note_input)
        register_module_forward_hook(self._note_output)

    def after_step(self) -> None:
        for name, parameter in reversed(list(self._model.named_parameters())):
            self._note(f"the gradient of {name}", parameter.grad)
        self._note_state("after")
        if self.trainer.iter + 1 == self._steps:
            self.trainer.request_stop()


class _Trainer(SyncBNTrainer):
    """Only takes steps, under the entire run's schedule."""

    def build_hooks(self) -> list[HookBase]:
        return [hooks.LRScheduler()]


def _train(job: Job, folder: Path) -> None:
    CommandLog(console=False)
    seed = max(job.recipe.settings.seed, 0)
    trainer = _Trainer(job.recipe.changed(output_dir=str(folder), seed=seed).cfg)
    trace = _Trace(job.args.steps)
    trainer.register_hooks([trace])
    trainer.resume_or_load(resume=False, trust=job.args.trust)
    trainer.train()
    (folder / f"trace_{get_rank()}.json").write_text(json.dumps(trace.entries))


def _traces(job: Job, gpus: int) -> list[list[_Entry]]:
    """Each rank's. The ranks are new interpreters, so that two runs have no generator in common."""
    count = job.recipe.virtual_ranks()
    device = job.recipe.settings.device
    print(f"Running {count or gpus} rank(s) with --num-gpus {gpus}.", flush=True)
    with tempfile.TemporaryDirectory(prefix="d2_syncbn-") as name:
        folder = Path(name)
        start_here(_train, (job, folder), gpus, device, virtual_ranks=count, fresh=True)
        paths = [folder / f"trace_{rank}.json" for rank in range(count or gpus)]
        return [[_Entry(*entry) for entry in json.loads(path.read_text())] for path in paths]


def _usable_gpus(recipe: Recipe) -> int:
    """On the CPU, two stand in for a machine's GPUs."""
    is_cuda = device_type(recipe.settings.device) == "cuda"
    found = max(torch.cuda.device_count(), 1) if is_cuda else 2
    return min(found, recipe.virtual_ranks() or 1)


def _advice(recipe: Recipe) -> str:
    if device_type(recipe.settings.device) == "cuda" and not recipe.settings.deterministic:
        return f"On a GPU, set {recipe.key('deterministic')} to True."
    return (
        "Look in the code that computes the first of them for a generator without a seed, or for a "
        "kernel that adds with atomic operations."
    )


def run(args: argparse.Namespace) -> int:
    job = Job(args)
    gpus = args.num_gpus or _usable_gpus(job.recipe)
    first = _traces(job, gpus)
    second = _traces(job, math.ceil(gpus / 2) if job.recipe.virtual_ranks() else gpus)
    found = []
    for rank, (ours, theirs) in enumerate(zip(first, second)):
        pairs = enumerate(zip(ours, theirs))
        found += [(a.step, position, rank, a.name) for position, (a, b) in pairs if a != b]
    if not found:
        print(f"The config repeats: all {first[0][-1].step + 1} steps have the same bits.")
        return 0
    step, _, rank, _ = min(found)
    names = [name for _, _, of_rank, name in found if of_rank == rank]
    print("\n  ".join([f"In step {step} on rank {rank}, these differ first:", *names[:_SHOWN]]))
    print(f"The config does not repeat. {_advice(job.recipe)}")
    return 1
