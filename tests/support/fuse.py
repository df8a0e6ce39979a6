"""Source for a script that is killed just before its nth change to an output. Its first argument is n."""

FUSE = """
import os, signal, sys
from shardfleet.output import fence, fence_disk, fence_s3

left = int(sys.argv.pop(1))

def burning(method):
    def one_by_one(self, first, *rest):
        global left
        for each in ([[name] for name in first] if method.__name__ == "delete" else [first]):
            if not (left := left - 1):
                os.kill(os.getpid(), signal.SIGKILL)
            method(self, each, *rest)
    return one_by_one

for store in fence.Fence.__subclasses__():
    store.write, store.delete = burning(store.write), burning(store.delete)
"""

COMMAND = """
from shardfleet.cli.app import main
main(sys.argv[1:])
"""
