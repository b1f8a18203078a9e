"""The contact sheets of check-data --draw."""

import itertools
import math
import random
import textwrap
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.data import MetadataCatalog
from detectron2.data.detection_utils import read_image
from matplotlib.figure import Figure

from ..core.files import write_atomically
from ..data.catalog import spec_of
from ..data.checks import load_records
from ..data.spec import Records, objects_of
from ..data.text import brief
from .common import check_replaceable, note_written
from .painter import Painter

_ROWS = 3
_COLUMNS = 4
_TILES = _ROWS * _COLUMNS
_TILE_PIXELS = 480
_WARNED = 2 * _TILES  # the most files with a warning
_SAMPLED = _TILES  # the fewest others


def _warned(name: str, records: Records) -> dict[int, str]:
    """The places of some files that got a warning, taken from each kind in turn, with its text."""
    positions = defaultdict(list)
    for position, record in enumerate(records):
        positions[Path(record["file_name"]).stem].append(position)
    spec = spec_of(name)
    kinds = [
        [
            (position, what)
            for file in dict.fromkeys(files)
            for position in positions[Path(file).stem]
        ]
        for what, files in (spec.notes() if spec else {}).items()
    ]
    in_turn = filter(None, itertools.chain(*itertools.zip_longest(*kinds)))
    return dict(itertools.islice(in_turn, _WARNED))


def _sample(records: Records, taken: list[int]) -> list[int]:
    """An image of each class, and then others, up to a full sheet."""
    order = [position for position in range(len(records)) if position not in taken]
    random.Random(0).shuffle(order)
    of_class: dict[int, int] = {}
    for position in order:
        for obj in objects_of([records[position]]):
            of_class.setdefault(obj["category_id"], position)
    chosen = dict.fromkeys(of_class.values())
    sheets = math.ceil((len(taken) + max(len(chosen), _SAMPLED)) / _TILES)
    return list(chosen | dict.fromkeys(order))[: sheets * _TILES - len(taken)]


def tiles_of(name: str) -> list[tuple[dict[str, Any], str]]:
    """The records to draw, each with its warning."""
    records = [record for record in load_records(name) or () if "file_name" in record]
    warned = _warned(name, records)
    positions = [*warned, *_sample(records, list(warned))]
    return [(records[position], warned.get(position, "")) for position in positions]


def _sheet(painter: Painter, tiles: list[tuple[dict[str, Any], str]]) -> Figure:
    rows = math.ceil(len(tiles) / _COLUMNS)
    figure = Figure(figsize=(4.8 * _COLUMNS, 4.4 * rows), dpi=100, layout="constrained")
    for number, (record, warning) in enumerate(tiles, 1):
        axes = figure.add_subplot(rows, _COLUMNS, number, xticks=[], yticks=[])
        try:
            image = read_image(record["file_name"], "RGB")
            axes.imshow(painter.draw_labels(image, record, _TILE_PIXELS / max(image.shape)))
        except (OSError, ValueError, SyntaxError) as error:
            warning = f"it cannot be drawn: {brief(error)}"
        lines = [brief(Path(record["file_name"]).name, 48), *textwrap.wrap(warning, 56)]
        style = {"color": "firebrick" if warning else "black", "family": painter.font}
        axes.set_title("\n".join(lines), fontdict=style, fontsize=10, parse_math=False)
    return figure


def draw_sheets(name: str, folder: Path, stem: str) -> None:
    """Write stem_1.jpg and so on, with the pixels and the labels that training gets."""
    metadata = MetadataCatalog.get(name)
    painter = Painter(metadata.get("thing_classes", ()), metadata.get("stuff_classes", ()))
    tiles = tiles_of(name)
    starts = range(0, len(tiles), _TILES)
    names = [f"{stem}_{number}.jpg" for number in range(1, len(starts) + 1)]
    check_replaceable(folder, names)
    for file_name, start in zip(names, starts):
        figure = _sheet(painter, tiles[start : start + _TILES])
        write_atomically(folder / file_name, partial(figure.savefig, format="jpg"))
        note_written(folder / file_name)
    print(f"Drew {len(tiles)} images of {name} on {len(names)} sheet(s) in {folder}.")
