"""Decoding users' files, comparing names, and making names safe for messages and files."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from ..core.errors import InputError

# A byte that is not valid in its file's encoding is kept as a private-use character, which XML
# allows. So it is harmless in a field that we do not use, and recognised in one that we do.
_STRAY_BASE = 0xF700
STRAY = re.compile("[\uf780-\uf7ff]")
_ESCAPED = re.compile("[\udc80-\udcff]")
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
    """Text in ``encoding``, which by default is UTF-8, UTF-16 or UTF-32."""
    try:
        text = data.decode(encoding or json.detect_encoding(data), "surrogateescape")
    except UnicodeError as error:
        raise InputError(f"it is not valid text ({error}). Save it again as UTF-8.") from None
    return _ESCAPED.sub(lambda byte: chr(_STRAY_BASE + ord(byte[0]) % 256), text)


def as_western(text: str) -> str:
    """``text`` with its stray bytes read as Windows-1252."""
    return STRAY.sub(lambda byte: bytes([ord(byte[0]) % 256]).decode("cp1252", "replace"), text)


def class_name(text: str) -> str:
    """A class name as written in a file, with its spacing and Unicode form made regular.

    Stray bytes are accepted only as the accents of a Latin word, as in a Windows-1252 "café". The
    bytes of another script would make up a class that nobody named.
    """
    name = as_western(text)
    if name != text:
        runs = [run.strip("°²³\u2019\u2013") for run in re.findall(r"[^\x00-\x7f]+", name)]
        accents = all(
            len(run) < 3 and run.isalpha() and (len(run) < 2 or run.islower() or name.isupper())
            for run in filter(None, runs)
        )
        # "ƒ" is the byte that starts every katakana in Shift JIS.
        if not (accents and re.search("[A-Za-z0-9]", name)) or "ƒ" in name:
            raise InputError(
                f"the class name {brief(name)!r} is not UTF-8 text. The file has another encoding, "
                "such as GBK or Shift JIS, and does not declare it. Save it again as UTF-8."
            )
    return unicodedata.normalize("NFC", " ".join(name.split()))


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
