"""The Python examples of the docs, run as they stand. cli/test_manual.py has the commands."""

import re
from dataclasses import fields
from importlib.util import find_spec

import pytest
import torch
from detectors import ROOT, saved, tiny_config
from ranks import run_ranks
from reference import identical
from torch.testing import assert_close

from d2_syncbn import DistributedPreciseBN, build_train_loader
from d2_syncbn.config import DEFAULTS
from d2_syncbn.modeling.roi_heads import register_roi_heads
from d2_syncbn.recipe.settings import Settings

EXAMPLE = re.compile(r"```python\n(.*?)```", re.DOTALL)


def run_page(name, **given):
    namespace = {"__name__": "__main__", **given}
    exec("\n".join(EXAMPLE.findall((ROOT / name).read_text())), namespace)
    return namespace


def test_every_page_with_examples_is_run_here():
    pages = {
        p.name
        for p in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
        if EXAMPLE.search(p.read_text())
    }
    assert pages == {"README.md", "your-trainer.md", "pytorch.md"}


def test_every_config_key_is_documented():
    text = (ROOT / "docs/config.md").read_text()
    assert [key for key in DEFAULTS if f"`{key}`" not in text] == []
    keys = [option.metadata["lazy"] for option in fields(Settings)]
    assert [key for key in keys if f"`{key}`" not in text] == []


def _trainer_pages(rank, data, output):
    cfg = tiny_config(data, output, "DATALOADER.SAMPLER_TRAIN", "TrainingSampler")
    build_train_loader(cfg)  # a user's data sets and heads are registered already
    register_roi_heads()
    readme = run_page("README.md")
    hooks = readme["FullTrainer"](cfg)._hooks
    batch = run_page("docs/your-trainer.md", cfg=cfg, **readme)["batch"]
    return sum(isinstance(hook, DistributedPreciseBN) for hook in hooks), len(batch)


def test_the_trainer_examples(shapes, tmp_path):
    assert run_ranks(1, _trainer_pages, shapes, tmp_path) == [(1, 4)]
    assert "data_loader" in saved(tmp_path)


def _pytorch_page(rank):
    return run_page("docs/pytorch.md")["report"].batches


def test_the_pytorch_examples():
    assert run_ranks(2, _pytorch_page) == [[4, 3]] * 2


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for link in re.findall(r"\]\((?!http)([^)]+)\)", EXAMPLE.sub("", page.read_text())):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            headings = (
                re.findall(r"^#+ (.*)", target.read_text(), re.M)
                if anchor and target.exists()
                else []
            )
            anchors = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append((page.name, link))
    assert broken == []


def _detr(rank):
    import transformers

    predict = run_page("docs/pytorch.md")["predict"]
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 4}
    config = transformers.DetrConfig(
        backbone_config=backbone,
        backbone=None,
        use_timm_backbone=False,
        use_pretrained_backbone=False,
        **sizes,
    )
    detr = transformers.DetrForObjectDetection(config).eval()
    labels = [
        {
            "image_id": torch.tensor([n]),
            "class_labels": torch.ones(n).long(),
            "boxes": torch.rand(n, 4),
        }
        for n in range(5)
    ]
    dataset = [{"pixel_values": torch.randn(3, 32, 32), "labels": label} for label in labels]
    with torch.no_grad():
        alone = [detr(pixel_values=sample["pixel_values"][None]).logits[0] for sample in dataset]
    return predict(detr, dataset), labels, alone


def test_the_detr_example_on_a_real_detr():
    if not (find_spec("transformers") and find_spec("scipy")):
        pytest.skip("needs transformers and scipy")
    for results, labels, alone in run_ranks(2, _detr):
        assert identical([result["labels"] for result in results.values()], labels)
        assert_close([result["logits"] for result in results.values()], alone)
        assert all("loss_giou" in result["batch_losses"] for result in results.values())
