import subprocess
import sys
import time

from essessey_sync.core.process import PerProcess
from tests.support.waiting import in_thread


def test_the_value_is_made_once_and_only_when_it_is_used():
    holder = PerProcess(lambda: time.sleep(0.01) or object())
    assert holder.peek() is None
    values = {getter.result(20) for getter in [in_thread(holder.get) for _ in range(4)]}
    assert values == {holder.peek()}


def test_a_forked_child_makes_its_own_value():
    script = """
import os
from essessey_sync.core.process import PerProcess
holder = PerProcess(os.getpid)
holder.get()
if os.fork() == 0:
    os._exit(holder.peek() is not None or holder.get() != os.getpid())
assert os.wait()[1] == 0 and holder.get() == os.getpid()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
