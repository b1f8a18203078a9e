"""usage: frameworks.py NAME FOLDER [ARGUMENT]

The same small model under three training frameworks. Nothing here knows of d2_syncbn.
"""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

ROWS = [{"x": x} for x in torch.randn(36, 3, generator=torch.Generator().manual_seed(0))]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout())

    def forward(self, x):
        return {"loss": (self.layers(x + torch.randn_like(x)) - 1).square().mean()}


def lightning(folder):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            assert isinstance(self.model.layers[1], nn.SyncBatchNorm)
            assert batch["x"].device == self.device == torch.device("cuda", self.local_rank)
            return self.model(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    lightning.seed_everything(1)
    options = {"strategy": "ddp", "sync_batchnorm": True, "max_epochs": 2, "logger": False}
    trainer = lightning.Trainer(accelerator="gpu", default_root_dir=folder, **options)
    trainer.fit(Task(), DataLoader(ROWS, 4, shuffle=True))


def accelerate(folder):
    from accelerate import Accelerator

    accelerator = Accelerator()
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(ROWS, 4, True))
    for batch in loader:
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
    accelerator.save_state(folder)
    accelerator.end_training()


def transformers(folder, checkpoint=None):
    from transformers import Trainer, TrainingArguments

    options = {"max_steps": 6, "save_steps": 3, "per_device_train_batch_size": 4}
    arguments = TrainingArguments(folder, report_to="none", learning_rate=0.1, **options)
    Trainer(Model(), arguments, train_dataset=ROWS).train(checkpoint)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
