"""`reach serve`."""

import runpy
from typing import Annotated, Literal

import typer


def serve(
    service: Annotated[
        Literal["registry", "router", "executor", "audit", "gateway"], typer.Argument()
    ],
) -> None:
    """It logs JSON lines on stderr. `reach keygen` makes the keys and tokens that it needs."""
    runpy.run_module(f"reach_{service}", run_name="__main__")
