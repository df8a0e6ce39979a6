# This project's part of the stack. After a change to requirements.txt: docker compose build consumer

x-own-variables: &own-variables
  env_file: [.env]  # every variable there reaches your handler, except these
  environment:
    RABBITMQ_PASSWORD: ""
    REDIS_PASSWORD: ""
    GRAFANA_PASSWORD: ""
    SLACK_WEBHOOK_URL: ""
    ALERT_WEBHOOK_URL: ""

services:
  producer: *own-variables
  consumer:
    <<: *own-variables
    build:
      dockerfile: Dockerfile.shardfleet
      args:
        EXTRAS: ${SHARDFLEET_EXTRAS:-s3,docker,pool}
        SERVERS: "no"
