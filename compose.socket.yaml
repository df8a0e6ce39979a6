# Lets the monitor restart a frozen consumer's container. The socket is as good as root on this machine.
services:
  monitor:
    command:
      - python3
      - /app/monitoring/monitor.py
      - --bind=0.0.0.0
      - --port=9410
      - --restart-containers=shardfleet.consumer-of=${COMPOSE_PROJECT_NAME}
    group_add: ["${DOCKER_SOCKET_GROUP:?run `make up ARGS=--socket`}"]
    volumes:
      - {type: bind, source: "${DOCKER_SOCKET}", target: /var/run/docker.sock}
