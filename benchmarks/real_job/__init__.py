"""The job that users have: a model's stream comes in over TLS, and goes out as SSE.

`host` is the model. `ours` and `peers` are the sites, which answer any GET with one turn. Its
`count` and `rate` say how many tokens the model is asked for, and how many a second. The model
sends one more at once, and holds the others back until `together` such requests have come.
"""

import os

import httpx2


def request(query):
    """Return the keywords of the call to the model, which finds its orders in the question."""
    orders = f"{query['count']} {query['rate']} {query['together']}"
    return {"model": "m", "messages": [{"role": "user", "content": orders}], "stream": True}


def client_options(http_client):
    """The SDK's own limit is 1,000 connections. It trusts the host through SSL_CERT_FILE."""
    roomy = http_client(limits=httpx2.Limits(max_connections=10_000, max_keepalive_connections=100))
    return {"base_url": os.environ["MODEL_URL"], "api_key": "none", "http_client": roomy}
