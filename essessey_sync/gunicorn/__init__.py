"""A gunicorn worker on which an open stream holds no thread: `-k essessey_sync.gunicorn.Worker`."""

from essessey_sync.gunicorn.worker import Worker

__all__ = ["Worker"]
