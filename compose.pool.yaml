# Makes the consumers a standing pool, which serves whatever is published to it. docs/guides/pool.md explains it.
services:
  consumer:
    command:
      - python3
      - /app/consumers/consume.py
      - --pool=${SHARDFLEET_POOL:?run `shardfleet services configure --pool NAME`}
      - --health-file=/tmp/shardfleet-healthy
      - --consumers=${SHARDFLEET_CONSUMERS_EACH:-1}
    environment:
      SHARDFLEET_SECRET: ${SHARDFLEET_SECRET:?run `shardfleet services configure --pool NAME`}
      # These are passed on if they are set, in the shell or in .env.
      SHARDFLEET_POOL_DISK:
      UV_DEFAULT_INDEX:
      UV_INDEX:
      UV_TORCH_BACKEND:
