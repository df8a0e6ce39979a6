"""On PYTHONPATH, this stops or kills a consumer at one step. TRIPWIRE is "before|after module:function SIGNAL"."""

import importlib
import os
import signal
import sys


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
        os.killpg(0, getattr(signal, signal_name))

    def tripping(*args, **kwargs):
        if when == "before":
            trip()
        result = original(*args, **kwargs)
        trip()
        return result

    setattr(owner, name, tripping)


if "TRIPWIRE" in os.environ and "shardfleet.consumers" in sys.orig_argv:
    _arm(*os.environ["TRIPWIRE"].split())
