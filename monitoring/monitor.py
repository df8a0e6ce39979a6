#!/usr/bin/env python3
"""The same as `shardfleet monitor`, with the same arguments."""

import sys

from shardfleet.cli.app import main

if __name__ == "__main__":
    main(["monitor", *sys.argv[1:]])
