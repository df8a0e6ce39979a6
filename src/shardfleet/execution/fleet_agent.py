"""A controller and a machine's image may be of different releases, so this module's name never changes."""

import sys

from shardfleet.runs.fleet_agent import main

sys.exit(main())
