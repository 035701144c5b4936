"""`inference-engine explain`."""

from __future__ import annotations

from typing import Annotated

import typer

from inference_engine.cli import common
from inference_engine.cli.template import templates
from inference_engine.config.reader import ENVIRONMENT_VARIABLE, SYSTEM_PATH
from inference_engine.errors import printable
from inference_engine.routing.request import Request
from inference_engine.session.loader import Loader
from inference_engine.tools import explain as tool


def command(
    model: Annotated[
        str | None,
        typer.Argument(metavar="MODEL", help="Explain the request for this model."),
    ] = None,
    backend: common.OptionalBackendOption = None,
    device: common.DeviceOption = None,
    config: common.ConfigOption = None,
    settings: common.SetOption = None,
    signature: common.SignatureOption = None,
    template: Annotated[
        bool, typer.Option("--template", help="Print a commented INI to start from.")
    ] = False,
    as_json: common.JsonOption = False,
) -> None:
    """Show how requests are routed, and which INI line decides.

    With a MODEL or --backend it shows that one request and its fallbacks, and exits 1 if none of
    them is available. Otherwise it shows every backend and device.
    """
    if template:
        print(templates()["backend_path"], end="")
        common.say(f"Save this as {SYSTEM_PATH}, or name it in ${ENVIRONMENT_VARIABLE}.")
        return
    options = common.overrides(settings)
    loader = Loader(config)
    source = loader.read(common.model_paths(model), signature, peek=True) if model else None
    one_request = bool(model or backend)
    if one_request:
        rows = tool.explain(loader, Request(backend or "auto", device, options, source))
    else:
        rows = tool.explain_all(loader, Request("auto", device, options, source))

    if as_json:
        common.print_json({"config": loader.config.path, "routes": [r.to_dict() for r in rows]})
    else:
        print(common.describe_config(loader.config))
        for request, route, problem in rows:
            print(f"\n{request} -> {str(route).partition(' -> ')[2] if route else 'no route'}")
            for line in (*(route.reasons if route else ()), *([problem] if problem else ())):
                print(f"  {'!' if line is problem else '-'} {printable(line, keep=chr(10))}")
    if one_request and all(row.problem for row in rows):
        raise typer.Exit(1)
