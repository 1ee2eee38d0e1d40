"""The sites and the client of the `sockets` suite."""
