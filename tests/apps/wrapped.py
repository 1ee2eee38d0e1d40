"""The test apps under middleware, as factories for gunicorn."""

import os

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


def unknown_gunicorn():
    """As if a later gunicorn had renamed a part of its response."""
    from gunicorn.http.wsgi import Response

    from tests.apps.flask_app import app

    del Response.force_close
    return app
