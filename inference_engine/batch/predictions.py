"""What `predict` does with each picture of a folder."""

from __future__ import annotations

import os
from dataclasses import dataclass, fields
from typing import Any

from inference_engine.batch.rows import Recipe, Row
from inference_engine.dispatch.loader import ConfigSource
from inference_engine.errors import InputError
from inference_engine.session.members import Crew
from inference_engine.session.pool import Pool
from inference_engine.session.session import Session
from inference_engine.vision.decode import Decode
from inference_engine.vision.drawing import encoded, mask_png
from inference_engine.vision.predictor import Predictor


@dataclass(frozen=True, kw_only=True)
class Predictions(Recipe):
    task: str | None
    decode: Decode
    #: Where annotated pictures and masks go, on the machine that started the run.
    draw: str | None
    masks: str | None

    @property
    def destinations(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.draw, self.masks)))

    def predictor(self, session: Session | Pool) -> Predictor:
        predictor = Predictor(
            session,
            task=self.task,
            labels=self.labels or None,
            preprocess=self.preprocess,
            decode=self.decode,
        )
        if self.masks and predictor.task != "segment":
            raise InputError(f"The model's task is {predictor.task}, so it has no masks to save.")
        return predictor

    def crew(self, config: ConfigSource) -> Crew:
        crew = super().crew(config)
        try:
            # Members have the same tensors, so one Predictor's two halves serve them all.
            vars(self)["_predictor"] = self.predictor(crew.first)
        except BaseException:
            crew.close(cancel=True)
            raise
        return crew

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def _settings(self) -> list[object]:
        decode = {name: value for name, value in vars(self.decode).items() if value is not None}
        return [*super()._settings(), "predict", self.task, decode, self.draw, self.masks]

    def _row(self, session: Session, name: str, path: str) -> Row:
        predictor: Predictor = vars(self)["_predictor"]
        inputs, origin = predictor.prepare(path)
        found, files = predictor.finish(session.run(*inputs), origin), []
        if self.draw:
            drawn = name if name.lower().endswith((".jpg", ".jpeg", ".png")) else f"{name}.png"
            files.append((os.path.join(self.draw, drawn), encoded(found.draw(path), drawn)))
        if self.masks:
            files.append((os.path.join(self.masks, f"{name}.png"), mask_png(found.mask)))
        return Row(self._line(name, str(session.route), found.to_dict()), files=tuple(files))
