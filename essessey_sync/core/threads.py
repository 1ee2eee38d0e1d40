"""How the library starts a thread."""

import threading
from collections.abc import Callable


def start_thread(role: str, target: Callable[[], object]) -> threading.Thread:
    """Start a daemon: at exit, whoever owns the thread decides how long to wait for it."""
    thread = threading.Thread(target=target, name=f"essessey-{role}", daemon=True)
    thread.start()
    return thread
