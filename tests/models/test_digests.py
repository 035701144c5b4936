"""A descriptor's sha256."""

import hashlib

import pytest

import inference_engine as ie
from tests.support import add_model


def test_a_model_loads_only_with_the_content_that_its_descriptor_states(tmp_path):
    add_model(model := tmp_path / "m.tflite")
    digest = hashlib.sha256(model.read_bytes()).hexdigest()
    (descriptor := tmp_path / "m.yaml").write_text(f"model: m.tflite\nsha256: {digest.upper()}")
    assert ie.load(descriptor).digest == digest
    add_model(model, (1, 5))
    with pytest.raises(ie.ModelError, match=r"m.yaml:2: sha256 is not that of m.tflite"):
        ie.load(descriptor)
