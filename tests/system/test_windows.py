import sys
from pathlib import Path

import pytest
from scikit_build_core import build
from scikit_build_core.build import wheel  # noqa: F401  (It must be imported as on this system.)


def test_installing_on_windows_stops_and_points_to_wsl(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(Path(__file__).parents[2])
    with pytest.raises(SystemExit), monkeypatch.context() as patch:  # noqa: PT012
        patch.setattr(sys, "platform", "win32")
        build.build_wheel(str(tmp_path))
    assert "wsl --install" in "".join(capsys.readouterr())
