"""Draws into a file with matplotlib, which is optional."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from sooner.errors import FileError, OptionError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ACCENT, MUTED = "#0b7a75", "#a8adb3"
INSTALL_HINT = "install it with: pip install 'matplotlib>=3.8'"
_SUFFIXES = (".svg", ".png", ".pdf")
_STYLE = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "svg.fonttype": "none"}


def can_plot() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def check_plot_path(given: str) -> Path:
    """Before the work, so that none is lost to a slip."""
    path = Path(given).expanduser()
    if path.suffix.lower() not in _SUFFIXES:
        raise OptionError(f"a plot cannot be saved as {path.name!r}; end its name with {', '.join(_SUFFIXES)}")
    if not can_plot():
        raise OptionError(f"a plot needs matplotlib; {INSTALL_HINT}")
    if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise FileError(f"cannot write {path}; choose a file in a folder that exists and is writable")
    return path


@contextmanager
def drawing(path: Path, width: float, height: float) -> Iterator["Figure"]:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type, unused-ignore]
        figure = Figure((width, height), layout="constrained")
        yield figure
        try:
            figure.savefig(path, dpi=150)
        except OSError as error:
            raise FileError(f"cannot write {path} ({error.strerror}); free some space, or choose another") from None
