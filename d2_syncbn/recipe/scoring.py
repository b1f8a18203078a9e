"""Evaluating a model on a recipe's test sets."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from detectron2.data import DatasetCatalog
from torch import nn

from ..compat import get_logger
from ..core.comm.collectives import failing_together
from ..core.errors import InputError, describe
from ..core.sampling.seeds import preserved_rng
from ..data.spec import without_part
from ..evaluation.inference import check_output, run_evaluation, trial_output
from .base import Recipe

logger = get_logger(__name__)


@dataclass
class _Builders:
    """Stands for a trainer where there is none."""

    recipe: Recipe

    def build_test_loader(self, cfg: Any, name: str) -> Any:
        return self.recipe.build_test_loader(name)

    def build_evaluator(self, cfg: Any, name: str) -> Any:
        return self.recipe.build_evaluator(name)


def check_scoring(recipe: Recipe, model: nn.Module, builders: Any) -> None:
    """Build each test set's evaluator, and try the model's output on it, on every rank."""
    with failing_together(), preserved_rng(device=True):
        for name, sets in recipe.evaluations(builders).items():
            evaluator = _trial_evaluator(recipe, name, builders)
            try:
                sample = recipe.test_mapper()(DatasetCatalog.get(sets[0])[0])
                output = trial_output(model, evaluator, sample)
            except Exception as error:  # the model may rely on the trainer's own test loader
                logger.debug(f"The model could not be tried on {name}: {describe(error)}")
            else:
                check_output(evaluator, output)


def _trial_evaluator(recipe: Recipe, name: str, builders: Any) -> Any:
    """It may rely on its test loader, which is built only if it fails without that."""
    with suppress(Exception):
        return builders.build_evaluator(recipe.cfg, name)
    with suppress(Exception):  # the evaluator's own error is the one to show
        builders.build_test_loader(recipe.cfg, name)
    try:
        return builders.build_evaluator(recipe.cfg, name)
    except NotImplementedError:
        return None
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"The evaluator of {name} cannot be built ({describe(error)}). Mend it, or use "
            "d2_syncbn's build_evaluator."
        ) from error


def evaluate(recipe: Recipe, model: nn.Module, evaluators: Any = None, builders: Any = None) -> Any:
    """Evaluate. ``builders`` is a trainer, for its test loaders and evaluators."""
    builders = builders or _Builders(recipe)
    evaluations = recipe.evaluations(builders)
    given = recipe.given_evaluators(evaluators)
    results: dict[str, Any] = {without_part(name): {} for name in evaluations}
    for number, (name, sets) in enumerate(evaluations.items()):
        if name != without_part(name):
            recipe.datasets().register(name, "test")
        logger.info(f"Evaluating on {name}.")
        loader = builders.build_test_loader(recipe.cfg, name)
        try:
            evaluator = given[number] if given else builders.build_evaluator(recipe.cfg, name)
        except NotImplementedError:
            logger.warning(f"build_evaluator has no evaluator for {name}, so it is skipped.")
            continue
        results[without_part(name)] = run_evaluation(model, loader, evaluator, sets)
    return next(iter(results.values())) if len(results) == 1 else results
