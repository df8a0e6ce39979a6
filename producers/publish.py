#!/usr/bin/env python3
"""The same as `shardfleet publish`, with the same arguments."""

import sys

from shardfleet.cli.app import main

if __name__ == "__main__":
    main(["publish", *sys.argv[1:]])
