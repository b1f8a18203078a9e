"""The label images of semantic segmentation, in which each pixel holds a class id."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from detectron2.data import MetadataCatalog
from detectron2.data.detection_utils import read_image
from detectron2.utils.file_io import PathManager
from PIL import Image

from ..core.errors import InputError, describe, format_list
from .needs import Needs
from .spec import Records

_SAMPLED_FOR_TRAINING = 2000


def read_labels(path: str) -> np.ndarray:
    """The (height, width) ids. A palette's are its indices, whatever its colours are."""
    try:
        labels = read_image(path)
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read ({describe(error)}). Restore it.") from None
    if labels.ndim == 3:
        colours = labels[..., :3] if labels.shape[2] >= 3 else labels[..., :1]  # without alpha
        labels = colours[..., 0]
        if (colours != labels[..., None]).any():
            raise InputError(
                f"{path} holds colours, and a label image needs a class id in each pixel. Save it "
                "in grey levels, or with a palette whose indices are the ids."
            )
    return labels.astype(np.uint8) if labels.dtype == bool else labels


def check_label_images(needs: Needs, name: str, records: Records, training: bool) -> None:
    """Check all of a test set's files, and an even sample of a large training set's."""
    metadata = MetadataCatalog.get(name)
    need = "learned_pixels" if training else "scored_pixels"
    paths = [record["sem_seg_file_name"] for record in records if "sem_seg_file_name" in record]
    _, count = needs.get("pixel_classes", ("", -1))
    count = count if count > 0 else len(metadata.get("stuff_classes") or ())
    if need not in needs or not paths or not count:
        return
    key, ignored = needs[need] if training else ("its ignore_label", metadata.get("ignore_label"))
    stride = len(paths) // _SAMPLED_FOR_TRAINING + 1 if training else 1
    with ThreadPoolExecutor() as pool:
        found = set().union(*pool.map(partial(_ids_of, count, key, ignored), paths[::stride]))
    if ignored in found and len(found) <= 2:
        raise InputError(
            f"The label images of {name!r} hold only {format_list(sorted(found))}, and {key} "
            f"ignores {ignored}, so only one class is left. Save the masks with the ids 0 and 1."
        )


def _ids_of(count: int, key: str, ignored: int | None, path: str) -> set[int]:
    ids = set(np.unique(read_labels(path)).tolist())
    wrong = sorted(ids - {*range(count), ignored})
    if wrong:
        raise InputError(
            f"{path} holds the values {format_list(wrong)}. The {count} classes have the ids 0 to "
            f"{count - 1}, and {key} is {ignored}. Mend the file, or one of those settings."
        )
    _check_palette(path, sorted(ids), count)
    return ids


def _check_palette(path: str, indices: list[int], count: int) -> None:
    """A PNG optimiser turns grey levels into a palette, in an order of its own."""
    with PathManager.open(path, "rb") as file, Image.open(file) as image:
        palette = image.getpalette() if image.mode == "P" else None
    if palette is None:
        return
    colours = np.resize(palette, (256, 3))[indices]
    greys = colours[:, 0].tolist()
    levels = set(greys) - {0, 255}
    are_ids = bool(levels) and max(levels) < count and (colours == colours[:, :1]).all()
    if are_ids and greys != indices:
        raise InputError(
            f"{path} has a palette whose indices, {format_list(indices)}, and grey levels, "
            f"{format_list(greys)}, could both be the class ids. Save it without a palette."
        )
