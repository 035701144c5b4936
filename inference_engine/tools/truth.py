"""`--truth`: each sample's true class, from its folder's name or from a table."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from inference_engine._util.text import did_you_mean
from inference_engine.errors import InputError
from inference_engine.inputs.tables import plain_name, read_table
from inference_engine.models.decode import Decode
from inference_engine.models.info import ModelInfo
from inference_engine.models.labels import given_labels
from inference_engine.models.scores import only_row, row_length
from inference_engine.pictures.fitter import Origin
from inference_engine.pictures.fitting import Placement
from inference_engine.tensors import Array
from inference_engine.verification.samples import Samples
from inference_engine.vision.decoder import choose
from inference_engine.vision.outputs import Facts, Output

FOLDERS = "folders"
_NOWHERE = Origin(Placement((1, 1), (1, 1), (0, 0, 1, 1), (0, 0, 1, 1), (1, 1)), "rgb")
_LABEL_TITLES = ("label", "class", "category", "truth", "target")


class Truth:
    """Says whether an answer's best class, as an app's Predictor would give it, is the true one."""

    def __init__(
        self, truth: str, samples: Samples, model: ModelInfo, labels: Sequence[str]
    ) -> None:
        row = only_row(model.inputs, model.outputs)
        if row is None or row_length(row) == -1:
            raise InputError(
                f"--truth needs a classifier, and {model.source.name} gives no row of scores."
            )
        outputs = (Output(n, spec, spec.smallest_shape) for n, spec in enumerate(model.outputs))
        facts = Facts(
            inputs=model.inputs,
            outputs=tuple(outputs),
            canvas=(1, 1),
            channels_first=False,
            labels=given_labels(labels) if labels else model.given_labels,
            metadata=model.metadata,
            model=None,
            task="classify",
            decode=model.descriptor.decode if model.descriptor else Decode(),
            trial=list,
        )
        self._decoder = decoder = choose(facts)
        if decoder.classes == 1:
            raise InputError(
                f"{model.source.name} gives one score, so --truth needs two labels for it."
            )
        folder, classes = str(samples.path), decoder.classes or len(decoder.names)
        #: By each file's path within the folder.
        self.classes = read_truth(truth, folder, samples.all_files, decoder.names, classes)

    def is_met(self, name: str, answer: Sequence[Array]) -> bool:
        found: Any = self._decoder(answer, _NOWHERE)
        return any(best in self.classes[name] for best in found.class_ids[:1].tolist())


def read_truth(
    truth: str, folder: str, files: Sequence[str], labels: Sequence[str], classes: int
) -> dict[str, set[int]]:
    """By each file's path within the folder, the classes that its label names."""
    names = [os.path.relpath(path, folder) for path in files]
    if truth.lower() == FOLDERS:
        stated = {name: name.partition("/")[0] for name in names if "/" in name}
    else:
        stated = _table(truth, folder, names)
    if not stated:
        raise InputError(
            f"--truth {truth} gives no file in {folder} a label.",
            advice="Put each class in a folder of its name, or list file and label in a CSV.",
        )
    ids: dict[str, set[int]] = {}
    for number, label in enumerate(labels):
        for name in {label, *label.split(",")}:  # As in "tabby, tabby cat".
            ids.setdefault(plain_name(name), set()).add(number)
    ids = {str(number): {number} for number in range(classes)} | ids
    found = {}
    for name, label in stated.items():
        exact = {labels.index(label)} if labels.count(label) == 1 else None
        same_letters = {n for n, each in enumerate(labels) if each.lower() == label.lower()}
        numbered = ids.get(str(int(label))) if label.isdecimal() else None
        if not (true_classes := exact or same_letters or ids.get(plain_name(label)) or numbered):
            raise InputError(
                f'{name} has the label "{label}", which is no class of the model.'
                + did_you_mean(label, labels),
                advice=f"Use the names in its descriptor or in --labels, or 0 to {classes - 1}.",
            )
        found[name] = true_classes
    return found


def _table(path: str, folder: str, names: Sequence[str]) -> dict[str, str]:
    """Rows above the first that names a file are titles."""
    known = {os.path.abspath(os.path.join(folder, name)): name for name in names}
    extensions = tuple({os.path.splitext(name)[1].lower() for name in names} - {""})
    stated: dict[str, str] = {}
    header: list[str] = []
    for line, cells in read_table(path):
        file = next((cell for cell in cells if cell.lower().endswith(extensions)), "")
        if not file and not stated:
            header = list(map(plain_name, cells))
            continue
        homes = folder, os.path.dirname(path)
        places = (os.path.abspath(os.path.join(home, file.replace("\\", "/"))) for home in homes)
        if (name := next((known[place] for place in places if place in known), None)) is None:
            raise InputError(f"{path}:{line} names no sample in {folder}: {file or cells[0]}.")
        by_title = dict(zip(header, [*cells, *[""] * len(header)], strict=False))
        labels = [by_title[title] for title in _LABEL_TITLES if title in by_title][:1]
        labels = labels or [cell for cell in cells if cell and cell != file]
        if not any(labels):
            continue
        if len(labels) != 1:
            raise InputError(f'{path}:{line} needs one label, or a column with the title "label".')
        if stated.setdefault(name, labels[0]) != labels[0]:
            raise InputError(f"{path}:{line} gives {name} a second label. Remove one.")
    return stated
