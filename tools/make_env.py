"""Build a conda environment from an environment file, with no conda installed.

Usage: make_env.py ENVIRONMENT_FILE PREFIX. Needs py-rattler and PyYAML, which ./run provides.
"""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import rattler
import yaml


async def build(environment_file: Path, prefix: Path) -> None:
    environment = yaml.safe_load(environment_file.read_text())
    dependencies = environment["dependencies"]
    records = await rattler.solve(
        environment["channels"],
        [entry for entry in dependencies if isinstance(entry, str)],
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix.resolve(), show_progress=sys.stderr.isatty())
    for entry in dependencies:
        if isinstance(entry, dict):
            pip = [str(prefix / "bin/python"), "-m", "pip", "install", "-qq", "--no-compile"]
            subprocess.run([*pip, *entry["pip"]], check=True)


if __name__ == "__main__":
    asyncio.run(build(Path(sys.argv[1]), Path(sys.argv[2])))
    # rattler's native threads can outlive the interpreter's shutdown and crash it.
    os._exit(0)
