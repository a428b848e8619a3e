"""An environment like that of a machine which is lent for its GPU: some requirements are missing, and others old."""

import re
import sysconfig
import venv
from pathlib import Path

MISSING = ("fastapi", "gguf", "httptools", "llguidance", "prometheus_client", "pydantic", "starlette", "uvicorn")


def make_bare_python(folder, older):
    """It has links to the packages in the folder `older`, and to the others of this environment."""
    venv.create(folder, symlinks=True)
    site, taken = Path(sysconfig.get_path("purelib", "venv", {"base": folder})), set()
    for source in (Path(older).absolute(), Path(sysconfig.get_path("purelib"))):
        entries = {entry: entry.name.partition("-")[0] for entry in source.iterdir()}
        for entry, package in entries.items():
            if package not in taken and not re.match("|".join(MISSING), package):
                (site / entry.name).symlink_to(entry)
        taken.update(entries.values())
    return str(folder / "bin/python")
