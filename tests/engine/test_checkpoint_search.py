"""Which checkpoint a run resumes from."""

import math
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from d2_syncbn.core.errors import InputError
from d2_syncbn.engine.saving.search import newest_intact_checkpoint

KINDS = st.sampled_from(["complete", "first write", "cut short", "not finite"])


def save(path, iteration, kind):
    ours = {"version": 5, "phase": "hooks" if kind == "first write" else "between"}
    weight = torch.tensor([math.nan if kind == "not finite" else 1.0])
    trainer = {"iteration": iteration, "d2_syncbn": ours}
    torch.save({"model": {"weight": weight}, "trainer": trainer}, path)
    if kind == "cut short":
        path.write_bytes(path.read_bytes()[:-30])


@given(st.dictionaries(st.integers(0, 6), KINDS, min_size=1), st.none() | st.integers(0, 6))
def test_property_the_named_file_if_it_is_complete_and_else_the_newest_that_is(files, named):
    complete = [iteration for iteration, kind in files.items() if kind == "complete"]
    is_named_lost = named is not None and named not in files
    has_damage = is_named_lost or bool({"cut short", "not finite"} & set(files.values()))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for iteration, kind in files.items():
            save(folder / f"model_{iteration:07d}.pth", iteration, kind)
        if named is not None:
            (folder / "last_checkpoint").write_text(f"model_{named:07d}.pth")
        if complete:
            expected = named if named in complete else max(complete)
            assert newest_intact_checkpoint(folder).name == f"model_{expected:07d}.pth"
        elif has_damage:  # starting over would lose the run's work without a word
            with pytest.raises(InputError, match="Cannot resume"):
                newest_intact_checkpoint(folder)
        else:
            assert newest_intact_checkpoint(folder) is None
