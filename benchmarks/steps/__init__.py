"""One job of several steps, in shardfleet, Ray Data and Daft. Each program takes the job's folder."""
