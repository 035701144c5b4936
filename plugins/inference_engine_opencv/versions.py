"""Which releases of OpenCV can be trusted."""

import re

INSTALL = 'pip install "opencv-python-headless>=5.1" onnx onnxruntime'


def too_old(version: str) -> str | None:
    """Why this release is not used, or None."""
    if tuple(map(int, re.findall(r"\d+", version)[:2])) >= (5, 1):
        return None
    return (
        f"OpenCV {version} is older than 5.1; OpenCV 4 drops a .tflite's FULLY_CONNECTED bias and "
        "gets quantised ONNX wrong, both without an error"
    )
