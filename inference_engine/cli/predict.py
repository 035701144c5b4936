"""`inference-engine predict`."""

from __future__ import annotations

import contextlib
import json
import mimetypes
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer

from inference_engine.batch.folders import save
from inference_engine.batch.predictions import Predictions
from inference_engine.batch.results import LINE_EXTENSIONS, holds_rows
from inference_engine.cli import common, run_folder
from inference_engine.cli.progress import progress
from inference_engine.errors import InputError, printable
from inference_engine.models.decode import KINDS, Decode, task_name
from inference_engine.models.labels import read_labels
from inference_engine.models.signatures import check_chosen
from inference_engine.pictures.reading import is_picture
from inference_engine.routing.request import Request
from inference_engine.session.loader import Loader
from inference_engine.session.pool import Pool
from inference_engine.vision import Keypoints, Predictor, Segmentation
from inference_engine.vision.drawing import encoded, mask_png
from inference_engine.vision.video import CODECS, Camera, Frame, Recorder, VideoFile, open_video

if TYPE_CHECKING:
    from inference_engine.session.session import Session

_PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff")


def _option(metavar: str, text: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, **limits)


def command(
    model: common.ModelArgument,
    given: Annotated[
        str,
        typer.Argument(
            metavar="INPUT", help="A picture, a folder, a video, or a camera: 0 or /dev/video0."
        ),
    ],
    backend: common.BackendOption = "auto",
    device: common.DeviceOption = None,
    config: common.ConfigOption = None,
    settings: common.SetOption = None,
    signature: common.SignatureOption = None,
    task: Annotated[str | None, _option("NAME", "classify, detect, segment or pose.")] = None,
    kind: Annotated[str | None, _option("NAME", f"The outputs: {', '.join(KINDS)}.")] = None,
    mean: common.MeanOption = None,
    std: common.StdOption = None,
    normalize: common.NormalizeOption = None,
    fit: common.FitOption = None,
    resample: common.ResampleOption = None,
    bits: common.BitsOption = None,
    labels: Annotated[str | None, _option("FILE", "The classes' names.")] = None,
    threshold: Annotated[float | None, _option("SCORE", "The lowest score that counts.")] = None,
    top: Annotated[int | None, _option("K", "Give at most K results a picture.")] = None,
    draw: Annotated[
        str | None, _option("PATH", "Write the annotated picture, folder or video.")
    ] = None,
    masks: Annotated[
        str | None, _option("PATH", "Save a picture's mask as this PNG, or many in this folder.")
    ] = None,
    output: Annotated[
        str | None,
        _option("FILE", "Write JSON Lines here. A folder's run resumes.", "--output", "-o"),
    ] = None,
    frames: Annotated[
        int | None, _option("N", "Stop a video or camera after N frames.", min=1)
    ] = None,
    jobs: Annotated[
        int, _option("N", "Run N pictures or frames at once.", "--jobs", "-j", min=1)
    ] = 1,
    scheduler: Annotated[
        str | None, _option("ADDRESS", "For a folder: run on this Dask cluster's workers.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON Lines.")] = False,
) -> None:
    """Find labels, boxes, a mask or keypoints in pictures or a video.

    Each picture of a folder gives a line of JSON. It exits 1 if any failed, or a video is damaged.
    """
    nature = _nature(given)
    options, loader = common.overrides(settings), Loader(config)
    _check_flags(nature, config, scheduler, frames, draw, masks)
    source = loader.read(common.model_paths(model), signature, Request(backend, device, options))
    described = source.descriptor
    targets = {"--output": output, "--draw": draw, "--masks": masks}
    common.check_targets(
        source, loader.config, [given, labels, *common.model_paths(model)], targets
    )
    check_chosen(source)
    steps = common.preprocessing(
        source, mean=mean, std=std, normalize=normalize, fit=fit, resample=resample, bits=bits
    )
    flags: dict[str, Any] = {"kind": kind, "threshold": threshold, "top": top}
    try:
        recipe = Predictions(
            source=source,
            directory=os.path.realpath(given),
            backend=backend,
            device=device,
            options=options,
            jobs=jobs,
            preprocess=steps,
            top=None,
            labels=read_labels(labels) if labels else described.labels if described else (),
            task=task_name(task) if task else described.task if described else None,
            decode=replace(
                described.decode if described else Decode(),
                **{name: value for name, value in flags.items() if value is not None},
            ),
            draw=draw and os.path.realpath(draw),
            masks=masks and os.path.realpath(masks),
        )
    except InputError as error:
        raise typer.BadParameter(str(error)) from None
    if nature == "folder":
        return run_folder.follow(recipe, given, output, loader.config, scheduler)
    # One line of JSON is a JSON file too.
    common.check_extension("--output", output, (".json",) * (nature == "picture") + LINE_EXTENSIONS)
    if output and holds_rows(output):
        raise typer.BadParameter(f"{output} holds a folder's results.", param_hint="--output")

    source = source._replace(descriptor=None)  # The recipe has what it said.
    session: Session | Pool
    if jobs > 1 and nature != "picture":
        session = Pool(source, backend, device, size=jobs, config=loader.config, **options)
        route = session.routes[0]
    else:
        session = loader.load(Request(backend, device, options, source))
        route = session.route
    with session:
        predict = recipe.predictor(session)
        common.say(f"route: {route}")
        common.say(predict.description)
        if nature == "picture":
            _picture(predict, given, recipe, output, as_json)
        else:
            _video(predict, given, recipe, output, as_json, frames)
    for path in filter(None, (output, draw, masks)):
        common.say(f"saved {path}")
    return None


def _nature(given: str) -> str:
    """One of folder, picture and video. A camera is a video."""
    path = Path(given)
    if path.is_dir():
        return "folder"
    if path.is_char_device() or (given.isdecimal() and not path.exists()):
        return "video"
    if not path.is_file():
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise InputError(f"{given} {problem}. Give a picture, a folder, a video or a camera.")
    # By its name first: Pillow knows some videos as pictures, and FFmpeg plays any text file.
    kind = mimetypes.guess_type(given)[0] or ""
    if kind.startswith("video") or path.suffix.lower() in (*CODECS, ".ts", ".mjpeg", ".mjpg"):
        return "video"
    return "picture" if kind or is_picture(given) else "video"


def _check_flags(
    nature: str,
    config: str | None,
    scheduler: str | None,
    frames: int | None,
    draw: str | None,
    masks: str | None,
) -> None:
    endings = {"picture": _PICTURES, "video": tuple(CODECS), "folder": ("",)}[nature]
    faults = [
        ("--scheduler", scheduler is not None and nature != "folder", "It needs a folder."),
        (
            "--config",
            scheduler is not None and config,
            "On a cluster each machine has its own INI.",
        ),
        ("--frames", frames and nature != "video", "It needs a video or a camera."),
        ("--draw", draw and not draw.lower().endswith(endings), f"End it in {', '.join(endings)}."),
        (
            "--masks",
            nature == "picture" and masks and not masks.lower().endswith(".png"),
            "End it in .png.",
        ),
    ]
    for flag, wrong, advice in faults:
        if wrong:
            raise typer.BadParameter(advice, param_hint=flag)


def _picture(
    predict: Predictor, path: str, recipe: Predictions, output: str | None, as_json: bool
) -> None:
    found = predict(path)
    line = json.dumps({"file": path, **found.to_dict()})
    if output:
        Path(output).write_text(f"{line}\n")
    if as_json:
        print(line)
    elif len(table := _table(found)) > 1:
        common.print_table(table[0], table[1:])
    else:
        print("nothing found")
    if recipe.draw:
        save(recipe.draw, encoded(found.draw(path), recipe.draw))
    if recipe.masks:
        save(recipe.masks, mask_png(found.mask))


def _video(
    predict: Predictor,
    given: str,
    recipe: Predictions,
    output: str | None,
    as_json: bool,
    limit: int | None,
) -> None:
    done, waiting = 0, deque[tuple[Any, float]]()
    reading, closed = threading.Lock(), False

    def frames(video: Iterable[Frame]) -> Iterator[Any]:
        source = islice(video, limit)
        while True:
            with reading:
                frame = None if closed else next(source, None)
            if frame is None:
                return
            waiting.append((frame.pixels if recipe.draw else None, frame.seconds))
            yield frame.pixels

    def close(video: Camera | VideoFile) -> None:
        nonlocal closed
        with reading:  # A pool reads on a thread of its own.
            closed = True
            video.close()

    def results(stream: Iterator[Any]) -> Iterator[Any]:
        # A pool reads ahead by the size of its tensors, but a frame to draw on is kept whole.
        more = 4 * recipe.jobs if recipe.draw else None
        for first in stream:
            yield from predict.map(chain([first], islice(stream, more)), "bgr")

    try:
        with contextlib.ExitStack() as stack:
            video = open_video(given if os.path.exists(given) else int(given))
            stack.callback(close, video)
            total = min(filter(None, (limit, video.length)), default=None)
            if recorder := recipe.draw and Recorder(recipe.draw, video.rate):
                stack.callback(recorder.close)
            rows: TextIO = stack.enter_context(open(output, "w")) if output else sys.stdout
            show = stack.enter_context(progress(rows_on_stdout=output is None))
            for found in results(frames(video)):
                pixels, seconds = waiting.popleft()
                if recorder:
                    recorder.write(found.draw(pixels))
                if recipe.masks:
                    save(os.path.join(recipe.masks, f"{done:06}.png"), mask_png(found.mask))
                if output or as_json:
                    line = json.dumps(
                        {"frame": done, "seconds": round(seconds, 3), **found.to_dict()}
                    )
                else:
                    line = printable(f"{done:6}  {seconds:8.2f} s  {_summary(found)}")
                rows.write(f"{line}\n")
                rows.flush()
                done += 1
                show(f"{done:,} of {total:,} frames" if total else f"{done:,} frames", done, total)
    except KeyboardInterrupt:
        common.say(f"interrupted after {done:,} frames")
        raise typer.Exit(128 + signal.SIGINT) from None
    common.say(f"{done:,} frames")


def _table(found: Any) -> list[list[Any]]:
    """A header, and a row for each thing found, which starts with a figure and a name."""
    if isinstance(found, Segmentation):
        return [["share", "label", "class"]] + [
            [f"{each['pixels'] / found.mask.size:.1%}", each["label"], each["class_id"]]
            for each in found.to_dict()["classes"]
        ]
    if isinstance(found, Keypoints):
        return [["score", "person", "keypoint", "x", "y"]] + [
            [
                f"{score:.3f}",
                person,
                index,
                *(f"{side:.0f}" for side in found.points[person, index]),
            ]
            for person, scores in enumerate(found.scores)
            for index, score in enumerate(scores)
        ]
    rows = [["score", "label", "class"]]
    rows += [
        [f"{s:.3f}", *names]
        for s, *names in zip(found.scores, found.labels, found.class_ids, strict=True)
    ]
    if found.task == "detect":
        rows[0] += ["x1", "y1", "x2", "y2"]
        for row, box in zip(rows[1:], found.boxes, strict=True):
            row += [f"{side:.0f}" for side in box]
    return rows


def _summary(found: Any) -> str:
    if isinstance(found, Keypoints):
        return "1 person" if len(found) == 1 else f"{len(found)} people"
    things = [f"{label} {figure}" for figure, label, *_ in _table(found)[1:]]
    more = f" and {len(things) - 5} more" if len(things) > 5 else ""
    return ", ".join(things[:5]) + more or "nothing found"
