"""Decoding users' files, comparing names, and making names safe for messages and files."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from ..core.errors import InputError

# What `decode` leaves of a byte that is not valid in its file's encoding.
UNDECODED = "\ufffd"
_UNSAFE_IN_FILE_NAMES = re.compile(r'[\x00-\x1f/\\:*?"<>|%]')
_MAX_NAME_BYTES = 100


def read_bytes(path: Path, limit: int, what: str) -> bytes:
    """Raises `InputError` with the cause; the caller adds the file's name."""
    try:
        if not path.is_file():
            raise InputError("it does not exist, or is not a regular file. Check the path.")
        if path.stat().st_size > limit:
            raise InputError(
                f"it is over the limit of {limit >> 20} MiB for {what}. Check that it is the right "
                "file, or divide it."
            )
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"it cannot be read ({error.strerror}). Restore the file.") from None


def decode(data: bytes, encoding: str | None = None) -> str:
    """Text in ``encoding``, which by default is the form of Unicode that the json module finds.

    Bytes that do not decode do no harm here. Call `check_decoded` for each field that is used.
    """
    return data.decode(encoding or json.detect_encoding(data), "replace")


def check_decoded(text: str, what: str) -> None:
    """Raises `InputError` with the cause; the caller adds the file's name."""
    if UNDECODED in text:
        raise InputError(
            f"{what} {brief(text)!r} is not UTF-8 text. Open the file in the encoding that it has, "
            "and save it as UTF-8."
        )


def class_name(text: str) -> str:
    """A class name as written in a file, with its spacing and Unicode form made regular."""
    check_decoded(text, "the class name")
    return unicodedata.normalize("NFC", " ".join(text.split()))


def fold(name: str) -> str:
    """A class or file name without its case, spacing and Unicode form, for comparisons."""
    return unicodedata.normalize("NFC", " ".join(name.split())).casefold()


def brief(value: object, limit: int = 80) -> str:
    """``value`` as text for a message, with the middle of a long one left out."""
    text = str(value)
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"


def file_names(names: Sequence[str]) -> list[str]:
    """A distinct part of a file name for each name, valid on any file system.

    A plain name stays as it is. Characters such as "/" are percent-encoded, and a name that is too
    long, or differs from an earlier one only in case, ends in a hash.
    """
    parts: dict[str, str] = {}
    for name in names:
        part = _UNSAFE_IN_FILE_NAMES.sub(lambda found: quote(found[0], safe=""), name)
        encoded = part.encode(errors="backslashreplace")
        if len(encoded) > _MAX_NAME_BYTES or fold(part) in parts or not part.strip("."):
            digest = hashlib.sha256(encoded + bytes(str(len(parts)), "ascii")).hexdigest()[:8]
            part = f"{encoded[:_MAX_NAME_BYTES].decode(errors='ignore')}-{digest}"
        parts[fold(part)] = part
    return list(parts.values())
