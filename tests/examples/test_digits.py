import runpy

from tests.support import DIGITS


def test_the_bundled_model_has_its_stated_held_out_accuracy():
    script = runpy.run_path(str(DIGITS / "train.py"))
    _, held_out, _, labels = script["split"]()
    assert (script["count_correct"](DIGITS / "digits.tflite", held_out, labels), len(labels)) == (
        445,
        450,
    )
