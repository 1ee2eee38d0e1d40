"""The Django app on Postgres, with a pool of four and the store in the same database."""

import os

from tests.apps.django_settings import *  # noqa: F403

INSTALLED_APPS = ["essessey_sync.django"]
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "HOST": "127.0.0.1",
        "PORT": os.environ["POSTGRES_PORT"],
        "USER": "postgres",
        "NAME": "shop",
        "OPTIONS": {
            "pool": {"min_size": 1, "max_size": 4, "timeout": 20},
            "server_side_binding": False,
            "application_name": "shop",
        },
    },
    "small": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"},
}
ESSESSEY = {"STORE": "django://default?prefix=chat"}
