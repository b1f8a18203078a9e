"""The quick way to read an annotation gives what the full one does, or declines."""

import math

import pytest
from coco_sets import change, clean, write
from detectron2.data import DatasetCatalog

from d2_syncbn.core.errors import InputError
from d2_syncbn.data.catalog import ensure_registered

ODDITIES = [
    {},
    {"bbox": [0, 0, 64, 48]},
    {"bbox": [60, 5, 20, 30]},
    {"bbox": ["4", "5", "20", "30"]},
    {"bbox": [4, 5, math.nan, 30]},
    {"area": 0},
    {"iscrowd": True},
    {"segmentation": []},
    {"segmentation": [[4, 5, 9, 9]]},
    {"segmentation": [4, 5, 24, 5, 24, 35]},
    {"segmentation": [[4, 5, 24, 5, 24, math.inf]]},
    {"segmentation": [[4, 5, 24, 5, 24, None]]},
    {"segmentation": {"size": [48, 64], "counts": [10, 20, 3042]}},
]


def objects_of(folder, oddity, **fields):
    data = change(clean(), "categories", keypoints=None)
    data = change(data, "annotations", keypoints=None, num_keypoints=None, **fields)
    data["annotations"][2] |= oddity
    name = write(folder, data)
    try:
        ensure_registered(name)
    except InputError as error:
        return str(error).replace(str(folder), "")
    return [record["annotations"] for record in DatasetCatalog.get(name)]


@pytest.mark.parametrize("oddity", ODDITIES, ids=str)
def test_both_ways_agree(tmp_path, oddity):
    in_full = objects_of(tmp_path / "full", oddity, attributes=lambda entry: {})
    assert objects_of(tmp_path / "quick", oddity) == in_full


def test_a_box_of_infinities_is_a_placeholder_as_one_of_zeros_is(tmp_path):
    infinite = {"bbox": [math.inf, math.inf, -math.inf, -math.inf], "area": math.inf}
    zeros = objects_of(tmp_path / "zeros", {"bbox": [0] * 4, "area": 0, "segmentation": []})
    assert isinstance(zeros, list)
    assert objects_of(tmp_path / "infinite", infinite | {"segmentation": []}) == zeros
