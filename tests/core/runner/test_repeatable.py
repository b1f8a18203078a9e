"""The forms that `run --deterministic` gives to functions without a deterministic CUDA kernel."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from d2_syncbn.runner.repeatable import REPEATABLE

TARGET = torch.arange(70).view(2, 7, 5) % 3
CASES = [
    (F.cross_entropy, TARGET, {"weight": torch.tensor([1.0, 2, 3]).double(), "ignore_index": 0}),
    (F.cross_entropy, TARGET, {"reduction": "none", "label_smoothing": 0.1}),
    (F.nll_loss, TARGET, {"reduction": "sum"}),
    *[(F.adaptive_avg_pool2d, size, {}) for size in (1, 3, 6, (2, None), (9, 4))],
]


@pytest.mark.parametrize("function, second, options", CASES)
def test_a_form_has_torchs_values_and_gradients(device, function, second, options):
    x = torch.randn(2, 3, 7, 5, dtype=torch.float64, requires_grad=True)
    expected = function(x, second, **options)

    def moved(value):
        return value.to(device) if isinstance(value, torch.Tensor) else value

    torch.use_deterministic_algorithms(True)
    try:
        own_options = {name: moved(value) for name, value in options.items()}
        actual = REPEATABLE[function](moved(x), moved(second), **own_options).cpu()
        gradient = torch.autograd.grad(actual.square().sum(), x)
    finally:
        torch.use_deterministic_algorithms(False)
    assert_close(actual, expected)
    assert_close(gradient, torch.autograd.grad(expected.square().sum(), x))
