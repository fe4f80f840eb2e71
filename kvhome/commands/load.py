"""`kvhome load`: Locust, with the right Locust file."""

import importlib.util
import os
import sys
from pathlib import Path

import click

from loadtest import locustfiles


@click.command(
    context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False},
    epilog="Example: kvhome load agents -H http://127.0.0.1:8000 --headless -u 50 -r 5 -t 2m",
)
@click.option("--path", is_flag=True, help="Print the Locust file's path, for `locust -f`.")
@click.argument("users", type=click.Choice(["agents", "traces"], case_sensitive=False))
@click.argument("locust_flags", nargs=-1, type=click.UNPROCESSED)
def load(path: bool, users: str, locust_flags: tuple[str, ...]) -> None:
    """Load-test any OpenAI-compatible endpoint with Locust.

    The users are generated `agents`, or the sessions of `traces`. What follows goes to Locust:
    `kvhome load agents --help` lists its flags and ours.
    """
    file = str(Path(locustfiles.__file__).with_name(f"{users}.py"))
    if path or "--path" in locust_flags:
        click.echo(file)
    elif importlib.util.find_spec("locust"):
        os.execv(sys.executable, [sys.executable, "-m", "locust", "-f", file, *locust_flags])
    else:
        raise click.ClickException("Locust is not installed: in a clone, pip install '.[load]'")
