"""Real servers on loopback, each stopped by the id of the process that we started."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from glob import glob
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest

from tests.support.corpus import ROOT
from tests.support.waiting import wait_until

OUR_WORKER = "essessey_sync.gunicorn.Worker"
_handed_out = set()


def missing(advice):
    """Skip the test for want of a program, or fail it in CI."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(advice)


def program(name):
    path = shutil.which(name, path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    if path is None:
        missing(f"{name} is not installed: apt-get install {'nodejs' if name == 'node' else name}")
    return path


def free_port():
    """Return a port below the ephemeral range, from a band that only this test process uses."""
    band = 10000 + os.getpid() % 100 * 200
    for port in [*range(band, 32000), *range(10000, band)]:
        if port not in _handed_out:
            _handed_out.add(port)
            with suppress(OSError), socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
                return port
    raise RuntimeError("no free port")


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
        return True
    return False


class Server:
    """A process that listens on `port`. As a context manager it starts and stops."""

    def __init__(self, command, port, *, env=None, cwd=ROOT, scheme="http", user=None):
        self.command = [str(part) for part in command]
        self.port = port
        self.url = f"{scheme}://127.0.0.1:{port}"
        self.process = None
        self._env = {**os.environ, "PYTHONPATH": str(ROOT), **(env or {})}
        self._cwd = cwd
        self._user = user
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115

    @property
    def log(self):
        size = os.fstat(self._output.fileno()).st_size
        return os.pread(self._output.fileno(), size, 0).decode(errors="replace")

    @property
    def workers(self):
        return psutil.Process(self.process.pid).children()

    def start(self):
        self.process = subprocess.Popen(
            self.command,
            env=self._env,
            cwd=self._cwd,
            user=self._user,
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        wait_until(lambda: self.process.poll() is not None or is_listening(self.port), 60)
        assert self.process.poll() is None, self.log
        return self

    def stop(self):
        """Kill the process and its children. It can be started again."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        wait_until(lambda: not is_listening(self.port))

    def __enter__(self):
        return self.start()

    def __exit__(self, kind, *_):
        self.stop()
        if kind is not None:
            print(self.log[-8000:])
        self._output.close()


def gunicorn(app, *options, worker="gthread", workers=1, threads=8, env=None, cwd=ROOT):
    """`env` may set PYTHONPATH and GUNICORN_VERSION to run another gunicorn than ours."""
    port = free_port()
    command = [sys.executable, "-m", "gunicorn", "--bind", f"127.0.0.1:{port}", "-k", worker]
    command += ["--workers", workers, "--threads", threads, *options]
    if int((env or {}).get("GUNICORN_VERSION", version("gunicorn")).split(".")[0]) > 24:
        command.append("--no-control-socket")
    return Server([*command, app], port, env=env, cwd=cwd)


def redis_server(directory, *options):
    port = free_port()
    command = [program("redis-server"), "--port", port, "--bind", "127.0.0.1", "--dir", directory]
    return Server([*command, "--save", "", *options], port, scheme="redis")


class Postgres(Server):
    """Its children each start a session of their own, so it is asked to stop them itself."""

    def start(self):
        ready = self.log.count("ready to accept connections")
        super().start()
        wait_until(lambda: self.log.count("ready to accept connections") > ready, 60)
        return self

    def stop(self):
        self.process.send_signal(signal.SIGQUIT)  # As a crash: the next start recovers.
        self.process.wait(60)


@contextmanager
def _unprivileged_folder():
    """Yield a folder and the user to run a server as. Postgres and PgBouncer refuse root."""
    user = "nobody" if os.getuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        yield folder, user


@contextmanager
def postgres_server(*, durable=False):
    """A new cluster. Unless it is `durable`, its commits do not wait for the disk."""
    found = [*sorted(glob("/usr/lib/postgresql/*/bin/initdb")), shutil.which("initdb")]
    if not (initdb := next(filter(None, found), None)):
        missing("Postgres is not installed: apt-get install postgresql")
    port = free_port()
    with _unprivileged_folder() as (folder, user):
        command = [initdb, "-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8"]
        command += ["--no-sync", "--no-locale"]
        subprocess.run(command, cwd=folder, user=user, check=True, stdout=subprocess.DEVNULL)
        command = [Path(initdb).resolve().with_name("postgres"), "-D", "data", "-k", ""]
        command += ["-h", "127.0.0.1", "-p", port, *([] if durable else ["-F"])]
        with Postgres(command, port, cwd=folder, user=user) as server:
            server.url = f"postgresql://postgres@127.0.0.1:{port}/postgres"
            yield server


@contextmanager
def pgbouncer_server(postgres):
    """PgBouncer in transaction mode, giving each transaction another connection."""
    port = free_port()
    with _unprivileged_folder() as (folder, user):
        Path(folder, "pgbouncer.ini").write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={postgres.port} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\nserver_round_robin = 1\n"
        )
        with Server([program("pgbouncer"), "pgbouncer.ini"], port, cwd=folder, user=user) as server:
            server.url = f"postgresql://postgres@127.0.0.1:{port}/postgres"
            yield server


def nats_server(*options):
    port = free_port()
    command = [program("nats-server"), "--addr", "127.0.0.1", "--port", port, *options]
    return Server(command, port, scheme="nats")


@contextmanager
def nginx(upstream):
    """nginx with nothing but `proxy_pass`, in front of another server."""
    port = free_port()
    with tempfile.TemporaryDirectory() as directory:
        kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
        temp_paths = "".join(f"{kind}_temp_path {directory}/{kind};" for kind in kinds)
        config = Path(directory, "nginx.conf")
        config.write_text(f"""
            daemon off; master_process off; pid {directory}/pid; error_log stderr; events {{}}
            http {{ access_log off; {temp_paths}
                server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {upstream.url}; }} }}
            }}""")
        with Server([program("nginx"), "-e", "stderr", "-c", config], port) as server:
            yield server


@contextmanager
def chromium():
    """A Playwright browser on the system's Chromium."""
    from playwright.sync_api import sync_playwright

    path = program("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-quic"])
        try:
            yield browser
        finally:
            browser.close()
