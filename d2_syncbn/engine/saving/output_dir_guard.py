"""Preparing OUTPUT_DIR before training, so that no earlier run's files are overwritten."""

import os
from collections.abc import Iterable, Sequence
from typing import Any

from ...compat import get_logger
from ...migration.records import check_recorded_classes
from ...recipe import Recipe
from .folder import RunFolder, differences, software
from .search import LAST_CHECKPOINT
from .setup import RunSetup

logger = get_logger(__name__)


class OutputDirGuard:
    """Compares a run with the one in its folder, and records it there. Every rank must call it.

    Args:
        given: the config as the user gave it, which is what the folder records.
        recipe: the config as the run uses it.
        run_files: patterns of more files that belong to a run. If there are any, config.yaml is
            the run's own too, whoever wrote it.
        imports: the modules that --import has named.
    """

    def __init__(
        self,
        folder: RunFolder,
        setup: RunSetup,
        *,
        given: Recipe,
        recipe: Recipe,
        run_files: Sequence[str],
        imports: Sequence[str],
    ) -> None:
        self._folder = folder
        self._setup = setup
        self._given = given
        self._recipe = recipe
        self._run_files = run_files
        self._imports = list(imports)
        self._is_of_folder = True  # False after a resume from another folder's checkpoint

    def compare_with_saved_run(self, path: str, *, trust: bool) -> None:
        """Warn of what has changed since the folder's run, if the checkpoint is of that run."""
        self._is_of_folder = self._folder.holds(path)
        if self._is_of_folder:
            self._report_changes(self._folder.saved_record(trust=trust))

    def prepare_output_dir(self, start_iter: int, written: Iterable[str]) -> None:
        """Move an earlier run's files away, unless this run resumes it, and write run.json.

        Args:
            written: the names of the checkpoints that this run has already saved.
        """
        weights = self._recipe.settings.weights
        if start_iter and self._is_of_folder:
            self._folder.archive_later_checkpoints(start_iter - 1)
        else:
            weights = self._archive_earlier_run(written)
        dumped = self._given.changed(weights=weights)
        self._folder.record(dumped, self._record(), replace_config=bool(self._run_files))

    def _report_changes(self, saved: dict[str, Any]) -> None:
        now = self._record()
        changes = {part: differences(saved, now, part) for part in ("config", "software")}
        for part, lines in changes.items():
            if lines:
                logger.warning("\n  ".join([f"The {part} differs from the saved run's:", *lines]))
        check_recorded_classes(saved, changes["config"], self._recipe.class_names("train"))

    def _record(self) -> dict[str, Any]:
        with self._recipe.applied():
            used = software(self._recipe.settings.device)
        config = self._given.as_text()
        return {
            "config": config,
            "imports": self._imports,
            "software": used,
            "data": self._setup.data,
        }

    def _archive_earlier_run(self, written: Iterable[str]) -> str:
        """Move the earlier run, and return MODEL.WEIGHTS's path, which may have moved with it."""
        own = [f"{name}.pth" for name in written]
        if own:
            own.append(LAST_CHECKPOINT)
        earlier = self._folder.archive_earlier_run(self._run_files, own)
        weights = self._recipe.settings.weights
        if earlier is None or os.path.exists(weights):
            return weights
        moved = earlier / os.path.basename(weights)
        return str(moved) if moved.is_file() else weights
