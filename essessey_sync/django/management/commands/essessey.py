"""`manage.py essessey`."""

from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from essessey_sync.cli import owners
from essessey_sync.django.hub import project_hubs
from essessey_sync.errors import EssesseyError


class Command(BaseCommand):
    help = owners.HELP

    def add_arguments(self, parser: CommandParser) -> None:
        owners.add_arguments(parser)

    def handle(self, **options: Any) -> None:
        try:
            owners.run(project_hubs(), options, self.stdout.write)
        except EssesseyError as error:
            raise CommandError(error) from error
