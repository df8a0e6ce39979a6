"""On PYTHONPATH, this stops or kills a consumer at one step. TRIPWIRE is "before|after module:function SIGNAL"."""

import importlib
import os
import signal
import sys
import threading


def _arm(when, where, signal_name):
    module, _, path = where.partition(":")
    *owners, name = path.split(".")
    owner = importlib.import_module(module)
    for part in owners:
        owner = getattr(owner, part)
    original = getattr(owner, name)

    def trip():
        try:
            os.close(os.open(os.environ["TRIPWIRE_MARK"], os.O_CREAT | os.O_EXCL))
        except FileExistsError:
            return
        # Aimed at this thread: a signal for the process would let it run on for a moment.
        os.kill(os.getppid(), getattr(signal, signal_name))
        signal.pthread_kill(threading.get_ident(), getattr(signal, signal_name))

    def tripping(*args, **kwargs):
        if when == "before":
            trip()
        result = original(*args, **kwargs)
        trip()
        return result

    setattr(owner, name, tripping)


if "TRIPWIRE" in os.environ and "shardfleet.consumer" in sys.orig_argv:
    _arm(*os.environ["TRIPWIRE"].split())
