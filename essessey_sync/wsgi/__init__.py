"""From a request to a status, headers and a body, written once for every framework."""
