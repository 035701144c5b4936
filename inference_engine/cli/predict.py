"""`inference-engine predict`."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

from inference_engine._util.files import save
from inference_engine._util.text import is_url, without_secrets
from inference_engine.batch.predictions import Predictions
from inference_engine.batch.rows import make_recipe
from inference_engine.cli import common
from inference_engine.cli.common import option
from inference_engine.cli.progress import progress
from inference_engine.errors import InputError, printable
from inference_engine.models.decode import Decode, task_name, typed_classes
from inference_engine.models.labels import read_labels
from inference_engine.models.source import models_of
from inference_engine.pictures.reading import EXTENSIONS, is_picture
from inference_engine.routing.request import Request
from inference_engine.session.loader import Loader
from inference_engine.session.pool import Pool
from inference_engine.session.session import Session
from inference_engine.vision import Classification, Detections, Keypoints, Predictor, Segmentation
from inference_engine.vision.drawing import encoded, mask_png
from inference_engine.vision.stream import Stream
from inference_engine.vision.video import CODECS, TIMEOUT, Recorder

_PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".webp", ".tif", ".tiff")


def command(
    model: common.ModelArgument,
    given: Annotated[
        str,
        typer.Argument(metavar="INPUT", help="A picture, folder, video, camera's number or URL."),
    ],
    backend: common.BackendOption = "auto",
    device: common.DeviceOption = None,
    config: common.ConfigOption = None,
    settings: common.SetOption = None,
    signature: common.SignatureOption = None,
    task: Annotated[str | None, option("NAME", "classify, detect, segment or pose.")] = None,
    kind: Annotated[str | None, option("NAME", "The outputs' layout, such as yolov8.")] = None,
    mean: common.MeanOption = None,
    std: common.StdOption = None,
    normalize: common.NormalizeOption = None,
    fit: common.FitOption = None,
    resample: common.ResampleOption = None,
    bits: common.BitsOption = None,
    labels: common.LabelsOption = None,
    threshold: Annotated[float | None, option("SCORE", "The lowest score that counts.")] = None,
    overlap: Annotated[float | None, option("IOU", "Drop a box that overlaps more.")] = None,
    classes: Annotated[str | None, option("A,B", "Keep only these labels or ids.")] = None,
    top: Annotated[int | None, option("K", "Give at most K results a picture.")] = None,
    draw: Annotated[
        str | None, option("PATH", "Write the annotated picture, folder or video.")
    ] = None,
    masks: Annotated[
        str | None, option("PATH", "Save a picture's mask as this PNG, or many in this folder.")
    ] = None,
    output: Annotated[
        str | None,
        option("FILE", "Write JSON Lines here. A folder's run resumes.", "--output", "-o"),
    ] = None,
    frames: Annotated[int | None, option("N", "Stop a video after N frames.", min=1)] = None,
    timeout: Annotated[float, option("SECONDS", "Reconnect a URL for this long.")] = TIMEOUT,
    jobs: common.JobsOption = None,
    scheduler: common.SchedulerOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON Lines.")] = False,
) -> None:
    """Find labels, boxes, a mask or keypoints in pictures or a video.

    Each picture of a folder gives a line of JSON. It exits 1 if any failed, or a video is damaged.
    """
    nature = _nature(given)
    options, loader = common.overrides(settings), Loader(config)
    _check_flags(nature, config, scheduler, frames, draw, masks)
    request = Request(backend, device, options)
    source = loader.read(common.model_paths(model), signature, request)
    described = source.descriptor
    targets = {"--output": output, "--draw": draw, "--masks": masks}
    read = [None if is_url(given) else given, labels, *common.model_paths(model)]
    common.check_targets(source, loader.config, read, targets, options)
    steps = common.preprocessing(
        source, mean=mean, std=std, normalize=normalize, fit=fit, resample=resample, bits=bits
    )
    flags: dict[str, Any] = {"kind": kind, "threshold": threshold, "overlap": overlap, "top": top}
    flags["classes"] = None if classes is None else typed_classes(classes.split(","))
    if jobs is None:
        is_stored = nature != "picture" and (os.path.isfile(given) or os.path.isdir(given))
        jobs = common.default_jobs(loader, request.on(source)) if is_stored and not scheduler else 1
    names = read_labels(labels) if labels else ()
    plain = make_recipe(source, given, backend, device, jobs, steps, None, names, **options)
    try:
        recipe = Predictions(
            **vars(plain),
            task=task_name(task) if task else described.task if described else None,
            decode=(described.decode if described else Decode()).updated(
                **{name: value for name, value in flags.items() if value is not None}
            ),
            draw=draw and os.path.realpath(draw),
            masks=masks and os.path.realpath(masks),
        )
    except InputError as error:
        raise typer.BadParameter(str(error)) from None
    if nature == "folder":
        from inference_engine.cli.run_folder import follow

        return follow(recipe, given, output, loader.config, scheduler)
    if output:
        from inference_engine.batch.results import LINE_EXTENSIONS

        # One line of JSON is a JSON file too.
        extensions = (".json", *LINE_EXTENSIONS) if nature == "picture" else LINE_EXTENSIONS
        common.check_extension("--output", output, extensions)
        common.check_holds_no_rows(output)

    source = recipe.source_to_load
    session: Session | Pool
    # A pool would reset a stateful model for each frame.
    signatures = (each.signature for form in source.forms for each in models_of(form))
    if jobs > 1 and nature == "video" and not any(each and each.stateful for each in signatures):
        session = Pool(source, backend, device, size=jobs, config=loader.config, **options)
        route = session.routes[0]
    else:
        session = loader.load(request.on(source))
        route = session.route
    with session:
        predict = recipe.predictor(session)
        common.say(f"route: {route}")
        common.say(predict.description)
        if nature == "picture":
            _picture(predict, given, recipe, output, as_json)
        else:
            with predict.stream(given, "bgr", timeout=timeout) as stream:
                _video(stream, recipe, output, as_json, frames)
    for path in filter(None, (output, draw, masks)):
        common.say(f"saved {path}")
    return None


def _nature(given: str) -> str:
    """One of folder, picture and video. A camera is a video, and so is a URL."""
    if is_url(given):
        return "video"
    path = Path(given)
    if path.is_dir():
        return "folder"
    if path.is_char_device() or (given.isdecimal() and not path.exists()):
        return "video"
    if not path.is_file():
        problem = "is not a regular file" if path.exists() else "does not exist"
        advice = "Give a picture, a folder, a video, a camera or a URL."
        raise InputError(f"{without_secrets(given)} {problem}.", advice=advice)
    if path.suffix.lower() in EXTENSIONS:
        return "picture"
    import mimetypes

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
    if scheduler is not None and nature != "folder":
        raise typer.BadParameter("It needs a folder.", param_hint="--scheduler")
    common.check_scheduler(scheduler, config)
    if frames and nature != "video":
        raise typer.BadParameter("It needs a video or a camera.", param_hint="--frames")
    if nature != "folder":
        common.check_extension("--draw", draw, _PICTURES if nature == "picture" else [*CODECS])
    if nature == "picture":
        common.check_extension("--masks", masks, [".png"])
        return
    folders = {"--masks": masks, "--draw": draw if nature == "folder" else None}
    for flag, path in folders.items():
        if path and path.lower().endswith((*EXTENSIONS, *CODECS)) and not os.path.isdir(path):
            raise typer.BadParameter(f"For a {nature} it names a folder.", param_hint=flag)


def _picture(
    predict: Predictor, path: str, recipe: Predictions, output: str | None, as_json: bool
) -> None:
    found = predict(path)
    line = json.dumps({"file": path, **found.to_dict()})
    if output:
        Path(output).write_text(f"{line}\n")
    if as_json or not (table := _table(found)):
        print(line)
    elif len(table) > 1:
        common.print_table(table[0], table[1:])
    else:
        print("nothing found")
    if recipe.draw:
        save(recipe.draw, encoded(found.draw(path), recipe.draw))
    if recipe.masks:
        save(recipe.masks, mask_png(found.mask))


def _video(
    stream: Stream, recipe: Predictions, output: str | None, as_json: bool, limit: int | None
) -> None:
    done, total = 0, min(filter(None, (limit, stream.length)), default=None)

    def tally() -> str:
        return f"{done:,} frames" + (f", {stream.dropped:,} dropped" if stream.live else "")

    try:
        with contextlib.ExitStack() as stack:
            if recorder := recipe.draw and Recorder(recipe.draw, stream.rate):
                stack.callback(recorder.close)
            rows: TextIO = stack.enter_context(open(output, "w")) if output else sys.stdout
            show = stack.enter_context(progress(rows_on_stdout=output is None))
            for frame, found in islice(stream, limit):
                number, seconds = stream.number, stream.seconds
                if recorder:
                    is_timed = stream.live or recorder.keeps_times
                    recorder.write(found.draw(frame), seconds if is_timed else 0)
                if recipe.masks:
                    save(os.path.join(recipe.masks, f"{number:06}.png"), mask_png(found.mask))
                if output or as_json:
                    row = {"frame": number, "seconds": round(seconds, 3)}
                    row |= {"dropped": stream.dropped} if stream.live else {}
                    line = json.dumps(row | found.to_dict())
                else:
                    line = printable(f"{number:6}  {seconds:8.2f} s  {_summary(found)}")
                rows.write(f"{line}\n")
                rows.flush()
                done += 1
                show(f"{done:,} of {total:,} frames" if total else tally(), done, total)
    except KeyboardInterrupt:
        common.say(f"interrupted after {tally()}")
        raise typer.Exit(128 + signal.SIGINT) from None
    common.say(tally())


def _table(found: Any) -> list[list[Any]]:
    """A header, then a row for each thing found. Nothing for a plugin's own kind of result."""
    rows: list[list[Any]] = []
    if isinstance(found, Segmentation):
        rows.append(["share", "label", "class"])
        for each in found.to_dict()["classes"]:
            rows.append(
                [f"{each['pixels'] / found.mask.size:.1%}", each["label"], each["class_id"]]
            )
    elif isinstance(found, Keypoints):
        rows.append(["score", "person", "keypoint", "x", "y"])
        for person, points in enumerate(found.points):
            for index, (x, y) in enumerate(points):
                score = found.scores[person, index]
                rows.append([f"{score:.3f}", person, index, f"{x:.0f}", f"{y:.0f}"])
    elif isinstance(found, Classification | Detections):
        rows.append(["score", "label", "class"])
        for score, label, class_id in zip(found.scores, found.labels, found.class_ids, strict=True):
            rows.append([f"{score:.3f}", label, class_id])
    if isinstance(found, Detections):
        rows[0] += ["x1", "y1", "x2", "y2"]
        for row, box in zip(rows[1:], found.boxes, strict=True):
            row += [f"{side:.0f}" for side in box]
    return rows


def _summary(found: Any) -> str:
    if isinstance(found, Keypoints):
        return "1 person" if len(found) == 1 else f"{len(found)} people"
    if not (table := _table(found)):
        return json.dumps(found.to_dict())
    things = [f"{label} {figure}" for figure, label, *_ in table[1:]]
    more = f" and {len(things) - 5} more" if len(things) > 5 else ""
    return ", ".join(things[:5]) + more or "nothing found"
