"""A results file of release 0.2.0 resumes only where `predict` still reads the model as it did."""

import json

import numpy as np
import pytest
from PIL import Image

from tests.cli import test_predict
from tests.vision.models import onnx_giving

predict = test_predict.predict

ULTRALYTICS = {"author": "Ultralytics", "task": "detect", "names": "{0: 'a', 1: 'b'}"}
HEAD = np.zeros((1, 6, 84))
MODELS = {
    "ultralytics": (HEAD, ULTRALYTICS),
    "finished": (np.zeros((1, 9, 6)), ULTRALYTICS | {"end2end": "True"}),
    "bare": (np.zeros((1, 84, 7)), {}),
    "background": (HEAD, {"names": "['background', 'a']"}),
    "bgr": (HEAD, {"Image.BitmapPixelFormat": "Bgr8"}),
}
#: The digest of its settings that the release put in each row, for `--std 255`.
STAMP = "b7efc7ed"


@pytest.mark.parametrize(
    ("model", "flags", "words"),
    [
        ("ultralytics", [], "run with --overlap 0.45"),
        ("ultralytics", ["--overlap", 0.45], "1 from before"),
        ("finished", [], "1 from before"),
        ("bare", ["--kind", "yolov8"], "1 from before"),
        ("bare", ["--kind", "yolov5"], "other settings"),
        ("background", [], "other settings"),
        ("bgr", [], "color: rgb"),
    ],
)
def test_an_old_file_resumes_or_says_why_not(predict, tmp_path, model, flags, words):
    output, properties = MODELS[model]
    (tmp_path / "m.onnx").write_bytes(onnx_giving({"y": output}, **properties))
    (tmp_path / "in").mkdir()
    Image.new("RGB", (8, 8)).save("in/a.png")
    command = "m.onnx", "in", "--std", 255, *flags
    row = json.loads(predict(*command)[1])
    old = json.dumps({"job": row["job"][:-8] + STAMP, "file": "a.png"}) + "\n"
    (tmp_path / "rows.jsonl").write_text(old)
    assert words in predict(*command, "-o", "rows.jsonl")[2]
    assert (tmp_path / "rows.jsonl").read_text() == old
