"""The README's one line. `app()` is a factory for gunicorn."""

import os

import openai
from flask import Flask, request

from benchmarks import real_job
from essessey_sync.flask import FlaskHub, sse_response
from essessey_sync.providers import relay


def app(client="OpenAI"):
    site = Flask(__name__)
    hub = FlaskHub(site, store=os.environ["STORE"], max_turns=10_000)
    http = openai.DefaultHttpxClient if client == "OpenAI" else openai.DefaultAsyncHttpxClient
    llm = getattr(openai, client)(**real_job.client_options(http))

    @site.get("/")
    def ask():
        question = real_job.request(request.args)

        def produce(pub):
            relay(pub, llm.chat.completions.create(**question))

        return sse_response(hub.start(produce, owner=1))

    return site
