import os

from tests.apps import scripts

SECRET_KEY = "for tests"
ALLOWED_HOSTS = ["*"]
ROOT_URLCONF = "tests.apps.django_urls"
MIDDLEWARE = [
    "django.middleware.gzip.GZipMiddleware",
    "django.middleware.http.ConditionalGetMiddleware",
    "django.middleware.common.CommonMiddleware",
    "essessey_sync.django.HubMiddleware",
    *os.environ.get("MORE_MIDDLEWARE", "").split(),
]
_FILE = {"NAME": scripts.scratch("django.db")}  # One in memory would never close.
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", **_FILE, "TEST": dict(_FILE)}}
ESSESSEY = {name.upper(): value for name, value in scripts.hub_options().items()}
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"stderr": {"class": "logging.StreamHandler"}},
    "root": {"handlers": ["stderr"]},
}
