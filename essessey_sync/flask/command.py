"""`flask essessey`."""

import argparse

import click
from flask import current_app
from flask.cli import with_appcontext

from essessey_sync.cli import owners
from essessey_sync.errors import EssesseyError


@click.command(
    "essessey",
    help=owners.HELP,
    add_help_option=False,
    context_settings={"ignore_unknown_options": True},
)
@click.argument("words", nargs=-1, type=click.UNPROCESSED)
@with_appcontext
def command(words: tuple[str, ...]) -> None:
    parser = argparse.ArgumentParser(prog="flask essessey", description=owners.HELP)
    owners.add_arguments(parser)
    try:
        owners.run(current_app.extensions["essessey"], vars(parser.parse_args(words)), click.echo)
    except EssesseyError as error:
        raise click.ClickException(str(error)) from error
