"""Small COCO files."""

import copy
import json

from PIL import Image

POINTS = ["nose", "left_eye", "right_eye"]


def clean(count=3):
    """Images of 64x48, each with one box of each class, its mask and its keypoints."""
    data = {"info": {}, "images": [], "annotations": []}
    data["categories"] = [
        {"id": n + 1, "name": name, "keypoints": POINTS} for n, name in enumerate(["café", "dog"])
    ]
    for n in range(1, count + 1):
        data["images"].append({"id": n, "file_name": f"im {n}.jpg", "width": 64, "height": 48})
        for label, x in ((1, 4 + n), (2, 34)):
            entry = {"id": len(data["annotations"]) + 1, "image_id": n, "category_id": label}
            entry |= {"bbox": [x, 5, 20, 30], "area": 600, "iscrowd": 0, "num_keypoints": 3}
            entry["segmentation"] = [[x, 5, x + 20, 5, x + 20, 35, x, 35]]
            entry["keypoints"] = [x + 9, 20, 2, x + 4, 10, 2, x + 14, 10, 2]
            data["annotations"].append(entry)
    return data


def write(folder, data, name="set.json", images=".", encoding="utf-8"):
    (folder / images).mkdir(parents=True, exist_ok=True)
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    for n in range(1, len(data["images"]) + 1):
        Image.new("RGB", (64, 48), (n, 9 * n, 0)).save(folder / images / f"im {n}.jpg")
    (folder / name).write_bytes(json.dumps(data, ensure_ascii=False).encode(encoding))
    return str(folder / name)


def change(data, part, **fields):
    """Each field is set from a function of the entry, or removed if that is None."""
    data = copy.deepcopy(data)
    for entry in data[part]:
        for key, value in fields.items():
            entry.pop(key) if value is None else entry.update({key: value(entry)})
    return data
