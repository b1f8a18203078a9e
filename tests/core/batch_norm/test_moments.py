"""Merged moments are those of all values together."""

from functools import reduce

import torch
from hypothesis import given
from hypothesis import strategies as st

from d2_syncbn.core.batch_norm.moments import Moments, channel_moments, merge


@given(
    sizes=st.lists(st.integers(0, 40), min_size=1, max_size=8).filter(any),
    offset=st.sampled_from([0.0, -3.0, 1e6]),
    seed=st.integers(0, 99),
)
def test_property_any_split_merges_to_the_moments_of_the_whole(sizes, offset, seed):
    generator = torch.Generator().manual_seed(seed)
    values = offset + torch.randn(sum(sizes), 3, dtype=torch.float64, generator=generator)
    parts = [
        Moments(values.new_tensor(len(part)), *channel_moments(part))
        for part in values.split(sizes)
    ]
    merged = reduce(merge, parts)
    assert merged.weight == len(values)
    torch.testing.assert_close(merged.mean, values.mean(0), rtol=1e-14, atol=1e-14)
    torch.testing.assert_close(merged.var, values.var(0, correction=0), rtol=1e-8, atol=1e-8)
