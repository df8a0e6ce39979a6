# TLS ports for consumers on other machines. The plain ports stay on loopback.
services:
  rabbitmq:
    ports: ["${SHARDFLEET_PUBLIC_BIND:?run `make up` with --public HOST}:${RABBITMQ_TLS_PORT}:5671"]
  redis:
    ports: ["${SHARDFLEET_PUBLIC_BIND}:${REDIS_TLS_PORT}:6380"]
