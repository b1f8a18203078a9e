#!/usr/bin/env python
"""Lay out Pascal VOC 2007 and 2012 where the built-in voc_* names expect them."""

import argparse
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path, PurePosixPath

ARCHIVES = ("2007", "2007-test", "2012")  # keys of torchvision's table of URLs and checksums


def download(folder: Path) -> list[Path]:
    from torchvision.datasets.utils import download_url
    from torchvision.datasets.voc import DATASET_YEAR_DICT

    sources = [DATASET_YEAR_DICT[key] for key in ARCHIVES]
    for source in sources:
        download_url(source["url"], str(folder), source["filename"], source["md5"])
    return [folder / source["filename"] for source in sources]


def unpack(archive: Path, root: Path) -> None:
    """Write the files under VOCdevkit/VOC20xx to root/VOC20xx. No partial file is ever left."""
    count = 0
    with tarfile.open(archive) as tar, tempfile.TemporaryDirectory(dir=root) as scratch:
        for member in tar:
            parts = PurePosixPath(member.name).parts
            start = next((n for n, part in enumerate(parts) if part.startswith("VOC20")), None)
            if start is None or not member.isfile() or ".." in parts:
                continue
            source, partial = tar.extractfile(member), Path(scratch, "partial")
            assert source is not None
            with partial.open("wb") as file:
                shutil.copyfileobj(source, file)
            target = root.joinpath(*parts[start:])
            target.parent.mkdir(parents=True, exist_ok=True)
            partial.replace(target)
            count += 1
    if not count:
        raise tarfile.TarError("it has no VOC2007 or VOC2012 folder")
    print(f"Unpacked {count} files of {archive.name} into {root}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tars", nargs="*", type=Path, help="VOC tar files (default: download them)")
    parser.add_argument(
        "--root",
        type=Path,
        default=os.environ.get("DETECTRON2_DATASETS", "datasets"),
        help="where VOC2007 and VOC2012 go (default: %(default)s)",
    )
    args = parser.parse_args()
    args.root.mkdir(parents=True, exist_ok=True)
    try:
        archives = args.tars or download(args.root / "downloads")
    except (OSError, RuntimeError) as error:
        sys.exit(f"The download failed ({error}). Get the tar files and pass their paths.")
    for archive in archives:
        try:
            unpack(archive, args.root)
        except (OSError, tarfile.TarError) as error:
            sys.exit(f"Cannot unpack {archive}: {error}. Check the file, or download it again.")


if __name__ == "__main__":
    main()
