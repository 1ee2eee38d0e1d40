"""Apps for tests to serve. Both frameworks have the same routes:

POST /turn/<id>    starts a turn, as the query says (see `scripts.producer`)
GET /turn/<id>     follows it
DELETE /turn/<id>  stops it
GET /ask/<id>      starts one from an EventSource
GET /ws/<id>       follows it over a WebSocket
GET /ws            watches every turn over a WebSocket
GET /stats         the worker's pid, threads and `hub.stats()`

The environment gives HUB (the hub's options as JSON) and SCRATCH (a folder for gates and records).
"""
