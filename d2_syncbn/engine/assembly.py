"""Making a rank ready for a recipe, and building its step."""

from functools import partial
from typing import Any

import torch
from torch import nn

from ..compat import get_logger
from ..core.batch_norm.debug import debug_sync_batchnorm
from ..core.comm.collectives import get_rank, get_world_size
from ..core.comm.groups import require_virtual_ranks
from ..core.errors import InputError
from ..core.exact.install import use_exact_backend
from ..core.sampling.seeds import build_seeded, seed_rng, shared_seed
from ..modeling.recompute import recompute_blocks
from ..recipe import Recipe
from ..recipe.settings import Settings
from ..samplers import PaddedTrainingSampler
from .parallel import device_of, parallelize, use_device
from .step import Step
from .virtual_step import VirtualStep

logger = get_logger(__name__)


def join_virtual_ranks(recipe: Recipe) -> None:
    """Make the job's processes the config's virtual ranks, or ask the launcher for those."""
    count = recipe.virtual_ranks()
    if count == get_world_size():
        use_exact_backend()
    require_virtual_ranks(count)


def prepare_rank(recipe: Recipe) -> Recipe:
    """Settle the run's seed and its GPU, and seed this rank for building the model."""
    seed = shared_seed(recipe.settings.seed)
    if seed != recipe.settings.seed:
        logger.info(f"The config has no seed, so this run uses {seed}. Set that to repeat it.")
    use_device(torch.device(recipe.settings.device))
    seed_rng(seed + (0 if recipe.settings.virtual_ranks else get_rank()), device=True)
    return recipe.changed(seed=seed)


def has_own_data(builders: Any, recipe: Recipe) -> bool:
    """Whether a trainer's ``build_train_loader`` works, and gives a loader of its own."""
    try:
        loader = builders.build_train_loader(recipe.cfg)
    except Exception:  # the problems of the config's data, which the caller reports, are the cause
        return False
    return not getattr(loader, "is_of_config", False)


def build_loader(builders: Any, recipe: Recipe) -> Any:
    try:
        return build_seeded(partial(builders.build_train_loader, recipe.cfg), recipe.settings.seed)
    except InputError:
        raise
    except ValueError:
        if recipe.get("DATALOADER.SAMPLER_TRAIN") == PaddedTrainingSampler.__name__:
            logger.error(
                "If build_train_loader calls detectron2's build_detection_train_loader, which does "
                "not know our samplers, return d2_syncbn's build_train_loader(cfg, mapper=...)."
            )
        raise


def build_step(builders: Any, recipe: Recipe) -> Step:
    """``builders`` is a trainer, for its ``build_*`` methods."""
    settings = recipe.settings
    model = recipe.complete_model(builders.build_model)
    logger.debug(f"Model:\n{model}")
    if settings.recompute:
        recompute_blocks(model)
    if settings.sync_bn_debug:
        debug_sync_batchnorm(model)
    use_device(device_of(model))
    wrap = partial(_wrap, settings)
    wrapped = wrap(model)
    optimizer = builders.build_optimizer(recipe.cfg, model)
    loader = build_loader(builders, recipe)
    amp_dtype = settings.amp_dtype if settings.amp else None
    if not settings.virtual_ranks:
        return Step(wrapped, loader, optimizer, amp_dtype)
    seed_rng(settings.seed + get_rank(), device=True)  # a loop of one's own does not reseed
    return VirtualStep(wrapped, loader, optimizer, amp_dtype, seed=settings.seed, wrap=wrap)


def _wrap(settings: Settings, model: nn.Module) -> nn.Module:
    virtual = bool(settings.virtual_ranks)
    return parallelize(model, settings.parallel, virtual=virtual, **(settings.ddp or {}))
