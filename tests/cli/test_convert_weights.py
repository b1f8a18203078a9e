from importlib.resources import files

import pytest
import torch
import torchvision
from detectors import QuietTrainer, load_config, tiny_config
from detectron2.checkpoint import DetectionCheckpointer
from ranks import error_of
from safetensors.torch import save_file
from torch.testing import assert_close

from d2_syncbn import SyncBNTrainer
from d2_syncbn.cli import main


def randomised(network):
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                tensor.data.uniform_(0.2, 0.7)
    return network.eval()


@pytest.fixture(scope="module")
def resnet50():
    return randomised(torchvision.models.resnet50(width_per_group=8))


def prefixed(prefix, network, scale=1):
    return {prefix + key: value * scale for key, value in network.state_dict().items()}


def converted(source, output, cfg, capsys):
    """A detector built with the settings that the command prints, and loaded from its output."""
    assert main(["convert-weights", str(source), str(output)]) == 0
    cfg.merge_from_list(capsys.readouterr().out.partition("settings:")[2].split())
    cfg.MODEL.DEVICE = "cpu"
    model = SyncBNTrainer.build_model(cfg).eval()
    DetectionCheckpointer(model).load(cfg.MODEL.WEIGHTS)
    return model


def features(network, x):
    x = network.maxpool(network.bn1(network.conv1(x)).relu())
    return network.layer4(network.layer3(network.layer2(network.layer1(x))))


@pytest.mark.parametrize(
    "query, key, output",
    [
        ("module.encoder_q.", "module.encoder_k.", "v2.pkl"),
        ("module.base_encoder.", "module.momentum_encoder.", "v3.pth"),
    ],
)
def test_moco_checkpoints_fill_a_c4_detector(resnet50, tmp_path, capsys, query, key, output):
    state = prefixed(key, resnet50, 0) | prefixed(query, resnet50) | {"module.queue": torch.ones(2)}
    torch.save({"epoch": 200, "arch": "resnet50", "state_dict": state}, tmp_path / "moco.pth.tar")
    cfg = load_config("pascal_voc_R_50_C4_24k.yaml", [])
    model = converted(tmp_path / "moco.pth.tar", tmp_path / output, cfg, capsys)
    x = torch.randn(1, 3, 64, 64)
    assert_close(model.roi_heads.res5[:3](model.backbone(x)["res4"]), features(resnet50, x))


@pytest.mark.parametrize("source", ["safetensors", "timm/resnet18.a1_in1k"])
def test_torchvision_and_timm_weights_fill_an_fpn_detector(tmp_path, capsys, source):
    if source == "safetensors":
        network, source = randomised(torchvision.models.resnet18()), tmp_path / "r18.safetensors"
        save_file(network.state_dict(), source)
    else:
        timm = pytest.importorskip("timm")
        try:
            network = timm.create_model(f"hf-hub:{source}", pretrained=True).eval()
        except Exception as error:
            pytest.skip(f"Hugging Face is out of reach: {error}")
    zoo = files("detectron2") / "model_zoo/configs"
    cfg = load_config(str(zoo / "COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml"), [])
    model, x = converted(source, tmp_path / "out.pth", cfg, capsys), torch.randn(1, 3, 64, 64)
    assert_close(model.backbone.bottom_up(x)["res5"], features(network, x), atol=1e-4, rtol=1e-4)


def test_an_antialiased_resnet_is_refused_although_its_names_fit(tmp_path, capsys):
    assert main(["convert-weights", "timm/resnetaa50.a1h_in1k", str(tmp_path / "out.pth")]) == 1
    assert "anti-aliased" in capsys.readouterr().err


def test_a_files_architecture_is_looked_up_or_said_to_be_assumed(resnet50, tmp_path, capsys):
    command = ["convert-weights", str(tmp_path / "in.pth"), str(tmp_path / "out.pth")]
    torch.save({"arch": "resnetblur50", "state_dict": resnet50.state_dict()}, tmp_path / "in.pth")
    assert main(command) == 1
    assert "resnetblur50" in capsys.readouterr().err
    torch.save(resnet50.state_dict(), tmp_path / "in.pth")
    assert main(command) == 0
    assert "plain ResNet-50 was assumed" in capsys.readouterr().out
    (tmp_path / "config.json").write_text('{"architecture": "resnetaa50"}')
    assert main(command) == 1
    assert "resnetaa50" in capsys.readouterr().err
    card = '{"architecture": "resnet50", "pretrained_cfg": {"mean": [0.5, 0.5, 0.5]}}'
    (tmp_path / "config.json").write_text(card)
    assert main(command) == 0
    printed = capsys.readouterr().out
    assert "assumed" not in printed
    assert "PIXEL_MEAN [127.5," in printed


@pytest.mark.parametrize("name", ["model_final.pth", "model_final.pkl"])
def test_a_file_that_no_command_wrote_is_not_replaced(resnet50, tmp_path, capsys, name):
    torch.save(resnet50.state_dict(), tmp_path / "in.pth")
    (tmp_path / name).write_bytes(b"a trained model")
    assert main(["convert-weights", str(tmp_path / "in.pth"), str(tmp_path / name)]) == 1
    assert "did not write" in capsys.readouterr().err
    assert (tmp_path / name).read_bytes() == b"a trained model"


class Code:
    pass


def test_what_cannot_fill_the_backbone_is_refused(resnet50, tmp_path, capsys):
    whole = prefixed("", resnet50)
    cases = {
        "missing: res4.1.conv2.weight": {
            k: v for k, v in whole.items() if k != "layer3.1.conv2.weight"
        },
        "not in it: res2.0.se.weight": whole | {"layer1.0.se.weight": torch.ones(1)},
        "not a torchvision-style ResNet": {"blocks.0.weight": torch.ones(1)},
        "--prefix: student., teacher.": {"student": whole, "teacher": whole},
        "wants to call": {"state_dict": whole, "extra": Code()},
    }
    for cause, content in cases.items():
        torch.save(content, tmp_path / "in.pth")
        assert main(["convert-weights", str(tmp_path / "in.pth"), str(tmp_path / "out.pth")]) == 1
        assert cause in capsys.readouterr().err
        assert not (tmp_path / "out.pth").exists()


def test_hugging_faces_own_layout_gives_the_tensors_of_its_source(tmp_path, capsys):
    """microsoft/resnet-50 is timm's resnet50.a1_in1k under other names."""
    pytest.importorskip("huggingface_hub")
    files = []
    for source in ("timm/resnet50.a1_in1k", "microsoft/resnet-50"):
        status = main(["convert-weights", source, str(tmp_path / "out.pth")])
        if "Hugging Face did not give it" in capsys.readouterr().err:
            pytest.skip("Hugging Face is out of reach")
        assert status == 0
        files.append(torch.load(tmp_path / "out.pth", weights_only=True))
    assert_close(files[1].pop("model"), files[0].pop("model"), rtol=0, atol=0)
    assert files[1] == files[0]


NARROW = ["MODEL.BACKBONE.NAME", "build_resnet_backbone", "MODEL.RESNETS.WIDTH_PER_GROUP", 8]
NARROW += ["MODEL.RESNETS.STEM_OUT_CHANNELS", 64, "MODEL.RESNETS.RES2_OUT_CHANNELS", 256]
OWN_PIXELS = ["MODEL.PIXEL_MEAN", [200.0, 170, 180], "MODEL.PIXEL_STD", [12.0, 20, 15]]


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ([], "no error"),
        (["MODEL.RESNETS.STRIDE_IN_1X1", True], "MODEL.RESNETS.STRIDE_IN_1X1 False"),
        (["INPUT.FORMAT", "BGR"], "INPUT.FORMAT RGB"),
        (["MODEL.PIXEL_STD", [1.0, 1, 1]], "MODEL.PIXEL_STD [58.395,57.12,57.375]"),
        (["MODEL.PIXEL_MEAN", [0.485, 0.456, 0.406]], "MODEL.PIXEL_MEAN [123.675,116.28,103.53]"),
    ],
)
def test_a_run_that_contradicts_its_weights_is_refused(resnet50, shapes, tmp_path, options, advice):
    torch.save(resnet50.state_dict(), tmp_path / "in.pth")
    output = str(tmp_path / ("out.pkl" if "INPUT.FORMAT" in options else "out.pth"))
    main(["convert-weights", str(tmp_path / "in.pth"), output])
    right = ["MODEL.WEIGHTS", output, "MODEL.RESNETS.STRIDE_IN_1X1", False, "INPUT.FORMAT", "RGB"]
    trainer = QuietTrainer(tiny_config(shapes, tmp_path, *NARROW, *right, *OWN_PIXELS, *options))
    error = error_of(trainer.resume_or_load)
    assert advice in error
