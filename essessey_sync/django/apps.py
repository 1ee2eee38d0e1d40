"""What `"essessey_sync.django"` in `INSTALLED_APPS` adds: the system checks and the command."""

from django.apps import AppConfig
from django.core import checks

from essessey_sync.django.checks import check_hubs, check_hubs_for_deployment


class EssesseyConfig(AppConfig):
    name = "essessey_sync.django"
    label = "essessey"

    def ready(self) -> None:
        checks.register(check_hubs, "essessey")
        checks.register(check_hubs_for_deployment, "essessey", deploy=True)
