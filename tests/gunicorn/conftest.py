import pytest

from tests.support.servers import OUR_WORKER, gunicorn
from tests.support.site import APPS, app_env


@pytest.fixture(params=["newest", "23"])
def serve(request, tmp_path):
    """Makes a server on our worker, under each gunicorn."""
    version = request.getfixturevalue("gunicorn_23") if request.param == "23" else {}

    def make(*arguments, app=APPS["flask"], threads=1, workers=1, env=None, **hub_options):
        env = app_env(tmp_path, **hub_options) | version | (env or {})
        return gunicorn(
            app, *arguments, worker=OUR_WORKER, threads=threads, workers=workers, env=env
        )

    return make
