"""What the command lines here have in common."""

import math
from pathlib import Path
from typing import Any

import click

HELP = {"show_default": True, "help_option_names": ["-h", "--help"]}

peers_option = click.option(
    "--peers",
    type=click.Path(file_okay=False, path_type=Path),
    default=Path.home() / ".cache" / "kvhome" / "peers",
    show_default="~/.cache/kvhome/peers",
    help="The peers' virtual environment. It is made if they are not in it.",
)


class Positive(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """`click.FloatRange` lets `nan` and `inf` through."""

    name = "number"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        number: float = click.FLOAT.convert(value, param, ctx)
        if not 0 < number < math.inf:
            self.fail(f"{value} is not a number above 0", param, ctx)
        return number
