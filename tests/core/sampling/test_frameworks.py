"""PaddedSampler in the real Lightning and accelerate."""

import os
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from ranks import run_ranks
from torch import nn
from torch.testing import assert_close
from torch.utils import data

from d2_syncbn import PaddedSampler

PAGE = Path(__file__).parents[3] / "docs/pytorch.md"


class Recording(data.TensorDataset):
    def __init__(self):
        generator = torch.Generator().manual_seed(0)
        super().__init__(*(torch.randn(24, *s, generator=generator) for s in ((3, 5, 5), ())))
        self.seen = []

    def __getitem__(self, index):
        self.seen.append(index)
        return super().__getitem__(index)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Tanh())


def _fit(rank, port, folder):
    namespace = {"__name__": "__main__"}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)), namespace)
    # Lightning starts the process group, as under torchrun. So the first fit's sampler is built
    # before there is one, and the second fit's after.
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    place = {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "WORLD_SIZE": 2}
    place |= {"LOCAL_WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    place |= {"TORCHELASTIC_RUN_ID": "test", "TORCHELASTIC_USE_AGENT_STORE": True}
    os.environ.update({name: str(value) for name, value in place.items()})
    options = {"accelerator": "cpu", "devices": 2, "max_epochs": 2, "default_root_dir": folder}
    results = []
    for dataset in (Recording(), Recording()):
        model = namespace["fit_with_lightning"](network(), dataset, barebones=True, **options)
        results.append((dataset.seen, model.state_dict()))
    return results


@pytest.mark.skipif(not find_spec("lightning"), reason="needs lightning")
@pytest.mark.slow
def test_the_lightning_example_equals_one_process_on_every_item(tmp_path):
    agent = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True)
    for (first, state), (second, _) in zip(*run_ranks(2, _fit, agent.port, tmp_path)):
        check_against_one_process(first, second, state)


def check_against_one_process(first, second, state):
    order = torch.tensor([first, second]).T.flatten()
    epochs = order.view(2, -1).tolist()
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(24))
    assert epochs[0] != epochs[1]
    model, (images, targets) = network().double(), Recording().tensors
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in order.split(8):
        optimizer.zero_grad()
        outputs = model(images[batch].double()).flatten(1).mean(1)
        nn.functional.mse_loss(outputs, targets[batch].double()).backward()
        optimizer.step()
    assert_close(state, model.state_dict(), check_dtype=False, rtol=1e-4, atol=1e-5)


def test_accelerates_shards_are_refused():
    loading = pytest.importorskip("accelerate.data_loader")
    loader = data.DataLoader(range(24), batch_size=2)
    shard = loading.BatchSamplerShard(loader.batch_sampler, num_processes=2, process_index=0)
    for sampler in (shard, data.BatchSampler(shard, 2, False)):
        with pytest.raises(ValueError, match="already shards"):
            PaddedSampler(sampler, 2, 0)
