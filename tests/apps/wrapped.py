"""The test apps under middleware, as factories for gunicorn."""

import importlib
import os
import threading

from tests.apps import scripts


def _redact(chunk):
    return chunk.replace(b"0 ", b"* ")


def wsgi_redactor():
    from tests.apps.flask_app import app

    def redacting(environ, start_response):
        return map(_redact, app(environ, start_response))

    return redacting


def flask_redactor():
    from tests.apps.flask_app import app

    @app.after_request
    def redact(response):
        response.response = map(_redact, response.response)
        return response

    return app


def django_redactor(get_response):
    def middleware(request):
        response = get_response(request)
        if response.streaming:
            response.streaming_content = map(_redact, response.streaming_content)
        return response

    return middleware


class Counting:
    """A harmless wrapper that the library does not know."""

    __slots__ = ("chunks", "count")

    def __init__(self, chunks):
        self.chunks, self.count = chunks, 0

    def __iter__(self):
        for chunk in self.chunks:
            self.count += len(chunk)
            yield chunk

    def close(self):
        getattr(self.chunks, "close", lambda: None)()


def wsgi_counter(inner=None):
    from tests.apps.flask_app import app

    def counting(environ, start_response):
        def start(status, headers):
            return start_response(status, [*headers, ("Access-Control-Allow-Origin", "*")])

        return Counting((inner or app)(environ, start))

    return counting


def counted_redactor():
    return wsgi_counter(wsgi_redactor())


def flask_counter():
    from tests.apps.flask_app import app

    @app.after_request
    def count(response):
        response.response = Counting(response.response)
        return response

    return app


def passing_on(request, chunks):
    yield from chunks


def django_counter(get_response):
    def middleware(request):
        response = get_response(request)
        if response.streaming:
            response.streaming_content = passing_on(request, response.streaming_content)
        return response

    return middleware


def compressed():
    from flask_compress import Compress

    from tests.apps.flask_app import app

    app.config.update(COMPRESS_MIMETYPES=["text/event-stream"], COMPRESS_STREAMS=True)
    Compress(app)
    return app


def observed(framework):
    """Under Sentry and OpenTelemetry, with a record that each was at work."""
    import sentry_sdk
    from opentelemetry import trace
    from opentelemetry.instrumentation.wsgi import OpenTelemetryMiddleware
    from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
    from sentry_sdk.transport import Transport

    class Nowhere(Transport):
        def capture_envelope(self, envelope):
            pass

    class Recorder(SpanProcessor):
        def on_end(self, span):
            scripts.record("spans", span.name)

    provider = TracerProvider()
    provider.add_span_processor(Recorder())
    trace.set_tracer_provider(provider)
    if framework == "flask":
        from opentelemetry.instrumentation.flask import FlaskInstrumentor
        from sentry_sdk.integrations.flask import FlaskIntegration as Integration

        from tests.apps.flask_app import app

        FlaskInstrumentor().instrument_app(app)
    else:
        from opentelemetry.instrumentation.django import DjangoInstrumentor
        from sentry_sdk.integrations.django import DjangoIntegration as Integration

        os.environ["DJANGO_SETTINGS_MODULE"] = "tests.apps.django_settings"
        DjangoInstrumentor().instrument()
        from tests.apps.django_app import app

    sentry_sdk.init(
        dsn="http://key@127.0.0.1/1",
        transport=Nowhere,
        traces_sample_rate=1,
        integrations=[Integration()],
        auto_enabling_integrations=False,
    )

    def noting(environ, start_response):
        result = app(environ, start_response)
        scripts.record("wrappers", type(result).__module__)
        return result

    return OpenTelemetryMiddleware(noting)


def under_new_relic(framework):
    """Developer mode reports to nobody, and the agent is kept from asking what cloud it is in."""
    for name in [name for name in os.environ if name.startswith("NEW_RELIC_")]:
        del os.environ[name]
    import newrelic.agent

    settings = newrelic.agent.global_settings()
    settings.enabled = settings.developer_mode = True
    settings.host = settings.otlp_host = "127.0.0.1"
    detections = [name for name in dir(settings.utilization) if name.startswith("detect_")]
    for name in detections:
        setattr(settings.utilization, name, False)
    newrelic.agent.initialize()
    assert settings.developer_mode and "detect_aws" in detections
    assert not any(getattr(settings.utilization, name) for name in detections)
    assert newrelic.agent.register_application(timeout=60).active
    app = importlib.import_module(f"tests.apps.{framework}_app").app

    def noting(environ, start_response):
        result = app(environ, start_response)
        scripts.record("wrappers", type(result).__name__, type(result.generator).__name__)
        return result

    return noting


def used_at_import():
    from tests.apps.flask_app import app

    app.hub.wake()
    app.hub.turns(owner=1)
    try:
        app.hub.start(scripts.producer({}), stream_id="at-import", owner=1)
    except RuntimeError as refusal:
        scripts.record("refused", str(refusal), threading.active_count())
    return app


def unknown_gunicorn():
    """As if a later gunicorn had renamed a part of its response."""
    from gunicorn.http.wsgi import Response

    from tests.apps.flask_app import app

    del Response.force_close
    return app
