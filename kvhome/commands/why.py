"""`kvhome why`: explains the cache breaks in a request log."""

import click


@click.command(epilog="Example: kvhome why requests.jsonl.gz")
@click.argument("file")
def why(file: str) -> None:
    """Explain the cache breaks in a request log."""
    raise click.ClickException("the log reader is not built yet")
