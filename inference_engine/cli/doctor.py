"""`inference-engine doctor`."""

from __future__ import annotations

import logging
from typing import Annotated

import typer

from inference_engine.cli import common, reports
from inference_engine.cli.progress import progress
from inference_engine.config.options import WORKER_TIMEOUT
from inference_engine.config.reader import Config
from inference_engine.errors import printable
from inference_engine.tools.doctor import WORKING, Diagnosis, doctor
from inference_engine.tools.survey import Row


def command(
    model: Annotated[
        str | None,
        typer.Argument(metavar="MODEL", help="Run this model on the routes that read it."),
    ] = None,
    backend: common.OptionalBackendOption = None,
    device: common.DeviceOption = None,
    config: common.ConfigOption = None,
    settings: common.SetOption = None,
    signature: common.SignatureOption = None,
    lint: Annotated[
        bool, typer.Option("--lint", help="Check only the INI, and load no runtime.")
    ] = False,
    folders: Annotated[
        list[str] | None,
        typer.Option(
            "--models",
            metavar="DIR",
            help="Load each model there as an app would, and fill the caches.",
        ),
    ] = None,
    timeout: reports.TimeoutOption = WORKER_TIMEOUT,
    strict: Annotated[
        bool,
        typer.Option(
            "--strict", help="Also fail on a warning, a broken route or an uncompared model."
        ),
    ] = False,
    as_json: common.JsonOption = False,
) -> None:
    """Check the INI, and run a tiny model on each route.

    It exits 1 if the INI is not valid, if a route that it names does not work, if none does, or if
    a model under --models does not.
    """
    if lint and (model or folders):
        raise typer.BadParameter("--lint loads nothing, so it takes no MODEL and no --models.")
    if signature and not model:
        raise typer.BadParameter("--signature needs a MODEL.")
    options = common.overrides(settings)
    logging.getLogger("inference_engine").setLevel(logging.ERROR)  # The report has the warnings.
    with progress() as show:
        report = doctor(
            config,
            common.model_paths(model) if model else None,
            backend=backend,
            device=device,
            signature=signature,
            options=options,
            folders=folders or (),
            lint=lint,
            timeout=timeout,
            strict=strict,
            progress=lambda doing: show(f"Checking {doing}"),
        )
    if as_json:
        common.print_json(report.to_dict())
    else:
        _print(report, whole=backend is None and device is None, lint=lint)
    if report.failures:
        raise typer.Exit(1)


def _print(report: Diagnosis, whole: bool, lint: bool) -> None:
    print(", ".join(f"{name} {version}" for name, version in report.versions.items()))
    print(common.describe_config(Config(report.config)))
    for path in report.drop_ins:
        _show(f"  with {path}")
    if report.config_error:
        _show(f"error: {report.config_error}")
    for warning in (*report.warnings, *report.plugin_problems):
        _show(f"warning: {warning}")
    for line, fatal, message in report.tizen:
        effect = "rejects the whole file at this line" if fatal else "reads this differently"
        _show(f"warning: {report.config}:{line}: Tizen {effect}: {message}")
    checks = report.checks
    if lint:
        checks = [c for c in checks if c.status not in WORKING]
        checks = [c for c in checks if c.more["named_by"] or c.status == "invalid"]
    elif checks:
        print()
        common.print_table(["route", "in INI", "result", "version", ""], map(_cells, checks))
    reports.print_details((str(c), _explanation(c)) for c in checks if c.status != "ok")
    if report.models:
        print()
        rows = (
            [m.path, m.status, reports.milliseconds(m.load_ms), m.route or ""]
            for m in report.models
        )
        common.print_table(["model", "result", "load", "route"], rows)
        reports.print_details((m.path, m.detail) for m in report.models if m.detail)
    print("", *(printable(f"FAILED: {failure}") for failure in report.failures), sep="\n")
    if lint and not report.failures:
        print("Passed: the INI is valid. No runtime was loaded, so no route was tried.")
    elif not report.failures:
        working = sum(check.status in WORKING for check in report.checks)
        rest = "the INI needs no other" if whole else "only those asked for were tried"
        print(f"Passed: {working} of {len(report.checks)} routes work, and {rest}.")


def _show(text: str) -> None:
    print(printable(text, keep="\n"))


def _cells(check: Row) -> list[str]:
    version = (check.route and check.route.version) or ""
    if check.route and check.route.provider:
        version += f", {check.route.provider} filter"
    remark = {"ok": check.detail or "", "answered": "no model was run"}.get(check.status, "")
    title = reports.route_title(check)
    return [title, "yes" if check.more["named_by"] else "", check.status, version, remark]


def _explanation(check: Row) -> str:
    if check.status == "unavailable" and not check.more["named_by"]:
        text = reports.first_line(check.detail)
    else:
        text = check.detail or ""
    return text + (f"\nNext, {fix}" if (fix := check.more["fix"]) else "")
