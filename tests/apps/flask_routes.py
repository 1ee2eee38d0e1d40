"""The routes that every Flask app here has."""

from essessey_sync.flask import sse_response, websocket_response
from tests.apps import scripts


def add_follow_stop_and_stats(app, hub):
    @app.get("/turn/<id>")
    def follow(id):
        return sse_response(hub.get(id, owner=1))

    @app.route("/ws/<id>", websocket=True)
    def follow_over_websocket(id):
        return websocket_response(hub.find(id, owner=1))

    @app.route("/ws", websocket=True)
    def watch_over_websocket():
        return websocket_response(hub.watch(owner=1))

    @app.delete("/turn/<id>")
    def stop(id):
        hub.get(id, owner=1).cancel()
        return "", 204

    @app.get("/stats")
    def stats():
        return scripts.stats(hub)
