"""`python kill_injection.py PATTERN N SECONDS SCRIPT FLAGS...` runs a script, then sends SIGKILL.

That happens SECONDS after the Nth of Python's audit events that matches PATTERN, or with 0, just
before the event takes effect. Events include each import, and each file opened, renamed or removed.
"""

import itertools
import os
import re
import runpy
import signal
import sys
import threading

EVENT_PATTERN = re.compile(sys.argv[1])
EVENT_COUNT = int(sys.argv[2])
DELAY_SECONDS = float(sys.argv[3])
sys.argv = sys.argv[4:]
match_counter = itertools.count(1)


def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


def handle_audit_event(event, args):
    if not event.startswith(("import", "open", "os.", "shutil.")):
        return
    description = " ".join([event, *map(str, args[:2])])
    if EVENT_PATTERN.search(description) and next(match_counter) == EVENT_COUNT:
        if DELAY_SECONDS:
            threading.Timer(DELAY_SECONDS, kill_process).start()
        else:
            kill_process()


sys.addaudithook(handle_audit_event)
runpy.run_path(sys.argv[0], run_name="__main__")
