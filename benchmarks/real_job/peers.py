"""The same site as others write it. None of them stores a turn, so none can resume one."""

import json
import os
from functools import cache

import aiohttp
import msgspec
import openai
from flask import Flask, Response, request
from sse_starlette import EventSourceResponse
from starlette.applications import Starlette
from starlette.responses import StreamingResponse
from starlette.routing import Route

from benchmarks import real_job
from benchmarks.server import model


@cache
def _sdk(http_client):
    return openai.AsyncOpenAI(**real_job.client_options(http_client))


@cache
def _session():
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))


async def _through_sdk(http_client, question):
    async for chunk in await _sdk(http_client).chat.completions.create(**question):
        if text := chunk.choices[0].delta.content:
            yield model.event(text)


async def _through_aiohttp(decode, encode, question):
    url = f"{os.environ['MODEL_URL']}/chat/completions"
    async with _session().post(url, json=question) as response:
        async for line in response.content:
            if line.startswith(b"data: {") and (
                text := decode(line[6:])["choices"][0]["delta"].get("content")
            ):
                yield encode(text)


def _site(respond, events, *arguments):
    async def ask(request):
        return respond(events(*arguments, real_job.request(request.query_params)))

    return Starlette(routes=[Route("/", ask)])


sdk = _site(EventSourceResponse, _through_sdk, openai.DefaultAsyncHttpxClient)
sdk_on_aiohttp = _site(EventSourceResponse, _through_sdk, openai.DefaultAioHttpClient)
no_sdk = _site(EventSourceResponse, _through_aiohttp, json.loads, model.event)
by_hand = _site(StreamingResponse, _through_aiohttp, msgspec.json.decode, model.frame)


def flask_generator():
    site = Flask(__name__)
    llm = openai.OpenAI(**real_job.client_options(openai.DefaultHttpxClient))

    @site.get("/")
    def ask():
        stream = llm.chat.completions.create(**real_job.request(request.args))
        texts = (chunk.choices[0].delta.content for chunk in stream)
        return Response(map(model.frame, filter(None, texts)), mimetype="text/event-stream")

    return site
