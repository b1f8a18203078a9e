"""A config's values as text, by dotted key, spelled so that equal configs give equal text."""

import re
from collections.abc import Iterator, Mapping
from typing import Any


def flat_text(config: Mapping[str, Any]) -> dict[str, str]:
    return dict(_leaves(config, ()))


def _leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    if isinstance(value, list | tuple) and any(isinstance(item, Mapping) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _leaves(item, (*path, str(name)))
    elif path[-1] == "_target_":  # a dump names it by path, and a loaded file by object
        name = str(getattr(value, "__name__", value))
        yield ".".join(path), name.rpartition(".")[2]
    else:
        yield ".".join(path), _text(value)


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):  # a dump turns tuples into lists
        return f"[{', '.join(map(_text, value))}]"
    return repr(value) if isinstance(value, str) else re.sub(r" at 0x\w+", "", repr(value))
