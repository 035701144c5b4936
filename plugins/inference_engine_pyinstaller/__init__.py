"""The hooks with which a plain `pyinstaller app.py` gives an app its plugins and workers."""

import os


def hook_dirs() -> list[str]:
    """PyInstaller finds this by its entry point."""
    return [os.path.dirname(__file__)]
