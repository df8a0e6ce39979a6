# TLS ports for consumers on other machines. The plain ports stay on loopback.
services:
  rabbitmq:
    ports: ["${SHARDFLEET_PUBLIC_BIND:?run `make up` with --public HOST}:${RABBITMQ_TLS_PORT}:5671"]

  broker-setup:
    depends_on:
      redis-tls: {condition: service_started}

  # It ends TLS, so that no port of Redis's own is open to the network.
  redis-tls:
    image: ${COMPOSE_PROJECT_NAME}-app
    pull_policy: never
    command: [python3, -m, shardfleet.servers.tls_proxy, 0.0.0.0, "6380", redis, "6379", /etc/shardfleet]
    ports: ["${SHARDFLEET_PUBLIC_BIND}:${REDIS_TLS_PORT}:6380"]
    volumes: [{type: bind, source: ./.compose/servers, target: /etc/shardfleet, read_only: true}]
    labels:
      shardfleet.config: ${SHARDFLEET_CONFIG_DIGEST}  # a new certificate recreates it
    init: true
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    depends_on: [redis]
