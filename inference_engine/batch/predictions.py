"""What `predict` does with each picture of a folder."""

from __future__ import annotations

import os
from dataclasses import dataclass

from inference_engine.batch.rows import Recipe, Result
from inference_engine.errors import InputError
from inference_engine.models.decode import Decode
from inference_engine.session.executor import Executor, Steps, joinable_run
from inference_engine.session.loader import ConfigSource
from inference_engine.session.pool import Pool
from inference_engine.session.session import Session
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

    def executor(self, config: ConfigSource) -> Executor:
        executor = super().executor(config)
        try:
            # Members have the same tensors, so one Predictor's two halves serve them all.
            vars(self)["_predictor"] = self.predictor(executor.first)
        except BaseException:
            executor.close(cancel=True)
            raise
        return executor

    @property
    def decoding(self) -> list[object]:
        return ["predict", self.task, self.decode.given, self.draw, self.masks]

    def _result(self, session: Session, name: str, path: str) -> Steps[Result]:
        predictor: Predictor = vars(self)["_predictor"]
        inputs, origin = predictor.prepare(path)
        outputs = yield from joinable_run(session, inputs)
        found, files = predictor.finish(outputs, origin), []
        if self.draw:
            drawn = name if name.lower().endswith((".jpg", ".jpeg", ".png")) else f"{name}.png"
            files.append((os.path.join(self.draw, drawn), encoded(found.draw(path), drawn)))
        if self.masks:
            files.append((os.path.join(self.masks, f"{name}.png"), mask_png(found.mask)))
        return found.to_dict(), tuple(files)
