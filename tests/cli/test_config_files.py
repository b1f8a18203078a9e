import pytest
from detectors import load_config
from detectron2.config import LazyConfig

from d2_syncbn.core.errors import InputError
from d2_syncbn.recipe.settings import device_type

YAML = "# Größe\nSOLVER:\n  MAX_ITER: 7\nOUTPUT_DIR: café\n"
LAZY = """from detectron2.config import LazyCall as L
def build(depth, width=1): ...
model = L(build)(depth=1)
train = dict(device="cpu", max_iter=5)
"""


def refusal(path, content, overrides=()):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError) as caught:
        load_config(str(path), list(overrides))
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_and_its_base_as_windows_saves_them(tmp_path, encoding):
    (tmp_path / "base.yaml").write_bytes(YAML.replace("\n", "\r\n").encode(encoding))
    (tmp_path / "a.yaml").write_bytes("_BASE_: base.yaml\r\n".encode(encoding))
    cfg = load_config(str(tmp_path / "a.yaml"), [])
    assert (cfg.SOLVER.MAX_ITER, cfg.OUTPUT_DIR) == (7, "café")


@pytest.mark.parametrize(
    "content, overrides, cause",
    [
        ("", [], "no settings"),
        ("- a\n- b", [], "no settings"),
        ("SOLVER:\n\tMAX_ITER: 1", [], "line 2"),
        (YAML.encode("cp1252"), [], "UTF-8"),
        (YAML + "SOLVER: {BASE_LR: 0.1}", [], "line 2 and again on line 5"),
        ("SOLVER: {MAX_ITR: 1}", [], "Did you mean SOLVER.MAX_ITER?"),
        ("BASE_LR: 0.1", [], "Did you mean SOLVER.BASE_LR?"),
        (YAML, ["solver.base_rl", "0.1"], "Did you mean SOLVER.BASE_LR?"),
        ("SOLVER: {STEPS: [10, many]}", [], "SOLVER.STEPS has 'many'"),
        ("SOLVER: 3", [], "SOLVER"),
        ("SOLVER:\n  MAX_ITER:\n", [], "SOLVER.MAX_ITER has no value"),
        ("OUTPUT_DIR:", [], "OUTPUT_DIR has no value"),
        ("VERSION: 3", [], "v3"),
        ("_BASE_: a.yaml", [], "refers to itself"),
        ("_BASE_: gone.yaml", [], "gone.yaml"),
        pytest.param("#" * (5 << 20), [], "4 MiB", id="huge"),
        (YAML, ["SOLVER.MAX_ITER"], "without a value"),
        (YAML, ["SOLVER.MAX_ITER", "many"], "SOLVER.MAX_ITER"),
        (YAML, ["SOLVER.MAX_ITER.X", "1"], "overrides"),
    ],
)
def test_a_mistake_in_yaml_gets_one_line(tmp_path, content, overrides, cause):
    assert cause in refusal(tmp_path / "a.yaml", content, overrides)


@pytest.mark.parametrize(
    "content, overrides, cause",
    [
        (LAZY + "x = (", [], "syntax error"),
        (LAZY + "x = missing", [], "a.py, line 5"),
        (LAZY.replace('device="cpu", ', ""), [], "train.device"),
        (LAZY, ["train.max_iter", "3"], "key=value"),
        (LAZY, ["train.max_itr=3"], "Did you mean max_iter?"),
        (LAZY, ["trian.max_iter=3"], "Did you mean train?"),
        (LAZY, ["model.height=3"], "height"),
        (LAZY, ["train.max_iter=many"], "a number"),
        (LAZY, ["train.max_iter=[1"], "overrides"),
        (LAZY, ["train.max_iter.x=1"], "overrides"),
        (LAZY, ["train.max_iter=${nowhere}"], "nowhere"),
    ],
)
def test_a_mistake_in_a_lazy_config_gets_one_line(tmp_path, content, overrides, cause):
    assert cause in refusal(tmp_path / "a.py", content, overrides)


def test_an_override_may_add_a_field_and_a_dumped_lazy_config_loads(tmp_path):
    (tmp_path / "a.py").write_text(LAZY)
    cfg = load_config(str(tmp_path / "a.py"), ["model.width=2", "train.amp.dtype=float16"])
    assert (cfg.model.width, cfg.train.amp.dtype) == (2, "float16")
    LazyConfig.save(load_config("pascal_voc_R_50_C4_24k.py", []), str(tmp_path / "config.yaml"))
    assert load_config(str(tmp_path / "config.yaml"), ["train.max_iter=3"]).train.max_iter == 3


@pytest.mark.parametrize("device", ["gpu", "CPU", "cuda:x", "meta", "", 0])
def test_an_unknown_device_is_refused(device):
    with pytest.raises(InputError, match="to cuda or cpu"):
        device_type(device)


def test_numbers_in_quotes_are_numbers(tmp_path):
    text = """
SOLVER: {STEPS: ['10', '20'], BASE_LR: '0.5', WEIGHT_DECAY_BIAS: '0'}
MODEL: {ANCHOR_GENERATOR: {SIZES: [['8', '16']]}, PIXEL_STD: ['1.5', '2', '3']}
TEST: {KEYPOINT_OKS_SIGMAS: ['0.5']}
VERSION: '2'"""
    (tmp_path / "quoted.yaml").write_text(text)
    (tmp_path / "plain.yaml").write_text(text.replace("'", ""))
    assert load_config(str(tmp_path / "quoted.yaml")) == load_config(str(tmp_path / "plain.yaml"))
