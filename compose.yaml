# `make up` writes .env and starts this stack. docs/guides/containers.md explains it.

x-service: &service
  init: true
  restart: unless-stopped
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: json-file
    options: {max-size: 10m, max-file: "3"}

x-server: &server
  <<: *service
  labels:
    shardfleet.config: ${SHARDFLEET_CONFIG_DIGEST:?run `make up` to write .env}  # a change recreates the server

x-server-files: &server-files
  type: bind
  source: ./.compose/servers
  target: /etc/shardfleet
  read_only: true

x-environment: &environment
  SHARDFLEET_AMQP_URL: amqp://consumer:${RABBITMQ_CONSUMER_PASSWORD:?run `make up` to write .env}@rabbitmq:5672/%2F
  SHARDFLEET_REDIS_URL: redis://consumer:${REDIS_CONSUMER_PASSWORD:?run `make up` to write .env}@redis:6379/0
  XDG_CACHE_HOME: ${SHARDFLEET_DATA}/.cache  # models are downloaded once, for all replicas
  HF_HOME: ${SHARDFLEET_HF_HOME:-${SHARDFLEET_DATA}/.cache/huggingface}
  HF_HUB_DISABLE_TELEMETRY: "1"
  # These are passed on if they are set, in the shell or in .env.
  AWS_ACCESS_KEY_ID:
  AWS_SECRET_ACCESS_KEY:
  AWS_SESSION_TOKEN:
  AWS_ENDPOINT_URL:
  AWS_DEFAULT_REGION:
  AWS_EC2_METADATA_DISABLED:
  SHARDFLEET_INPUT_AWS_ACCESS_KEY_ID:
  SHARDFLEET_INPUT_AWS_SECRET_ACCESS_KEY:
  SHARDFLEET_INPUT_AWS_SESSION_TOKEN:
  SHARDFLEET_INPUT_AWS_ENDPOINT_URL:
  SHARDFLEET_INPUT_AWS_DEFAULT_REGION:
  SHARDFLEET_INPUT_AWS_NO_SIGN_REQUEST:
  SHARDFLEET_NOTIFY:
  HF_TOKEN:
  OMP_NUM_THREADS:

x-role: &role
  <<: *service
  image: ${COMPOSE_PROJECT_NAME}-app
  pull_policy: never
  user: ${SHARDFLEET_USER:?run `make up` to write .env}
  cap_drop: [ALL]
  environment: *environment
  # At the host's own paths, so that a path means the same to every command.
  volumes:
    - {type: bind, source: "${SHARDFLEET_CODE}", target: "${SHARDFLEET_CODE}", read_only: true}
    - {type: bind, source: "${SHARDFLEET_DATA}", target: "${SHARDFLEET_DATA}"}

x-often: &often
  interval: 5s
  timeout: 5s
  retries: 10
  start_period: 2m

services:
  rabbitmq:
    <<: *server
    image: ${RABBITMQ_IMAGE:-rabbitmq:4.3.6}
    hostname: rabbitmq  # its data is filed under this name
    environment:
      RABBITMQ_CONFIG_FILE: /etc/shardfleet/rabbitmq.conf
      # Killed just after creating a quorum queue, a lone node brings it back with no leader. This elects one.
      RABBITMQ_SERVER_START_ARGS: >-
        -eval catch[spawn(ra,trigger_election,[amqqueue:get_pid(Q)])||Q<-rabbit_amqqueue:list_by_type(quorum)]
    ports: ["127.0.0.1:${RABBITMQ_PORT}:5672"]
    volumes: [*server-files, "rabbitmq:/var/lib/rabbitmq"]
    stop_grace_period: 30s
    healthcheck:
      <<: *often
      # The port opens last. rabbitmq-diagnostics would start an Erlang VM for every check.
      test: [CMD, bash, -c, "exec 3<>/dev/tcp/127.0.0.1/5672"]

  redis:
    <<: *server
    image: ${REDIS_IMAGE:-redis:8.8.3}
    command: [redis-server, /etc/shardfleet/redis.conf]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run `make up` to write .env}
    ports: ["127.0.0.1:${REDIS_PORT}:6379"]
    volumes: [*server-files, "redis:/data"]
    healthcheck:
      <<: *often
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]

  broker-setup:
    <<: *role
    command: [python3, /app/broker_setup/declare.py, --restricted]
    restart: "no"
    depends_on:
      rabbitmq: {condition: service_healthy}
      redis: {condition: service_healthy}

  # docker compose run --rm producer [--limit 5] [--wait]
  producer:
    <<: *role
    profiles: [publish]
    entrypoint: [python3, /app/producers/publish.py, "${SHARDFLEET_RUN:-}"]
    command: []
    restart: "no"
    depends_on:
      broker-setup: {condition: service_completed_successfully}

  consumer:
    <<: *role
    build:
      context: .
      dockerfile: consumers/Dockerfile
      args:
        BASE_IMAGE: ${BASE_IMAGE:-python:3.11.14-slim-bookworm}
        EXTRAS: ${SHARDFLEET_EXTRAS:-s3,docker,pool,embed}
        CONSTRAINTS: ${SHARDFLEET_CONSTRAINTS:-constraints.txt}
    command:
      - python3
      - /app/consumers/consume.py
      - ${SHARDFLEET_RUN:-}
      - --forever
      - --health-file=/tmp/shardfleet-healthy
      - --consumers=${SHARDFLEET_CONSUMERS_EACH:-1}
    scale: ${SHARDFLEET_REPLICAS:-1}
    labels:
      shardfleet.consumer-of: ${COMPOSE_PROJECT_NAME}  # the monitor restarts only containers that have this
    stop_grace_period: ${SHARDFLEET_STOP_SECONDS}s
    healthcheck:  # the handler can be imported; `docker compose logs consumer` says why not
      <<: *often
      interval: 2s
      retries: 3
      start_period: ${SHARDFLEET_IMPORT_SECONDS:-120}s
      test: [CMD, test, -e, /tmp/shardfleet-healthy]
    shm_size: 1gb  # data loaders pass batches through it
    depends_on:
      broker-setup: {condition: service_completed_successfully}

  monitor:
    <<: *role
    command: [python3, /app/monitoring/monitor.py, --bind=0.0.0.0, --port=9410]
    ports: ["127.0.0.1:${MONITOR_PORT}:9410"]
    depends_on: [rabbitmq, redis]  # started, not healthy: it has to be there to report that they are not
    healthcheck:
      <<: *often
      interval: 10s
      test: [CMD, python3, -Sc, "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:9410/healthz')"]

  prometheus:
    <<: *service
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.13.5}
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=30d
    ports: ["127.0.0.1:${PROMETHEUS_PORT}:9090"]
    volumes: ["./monitoring/prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    healthcheck:
      <<: *often
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]

  grafana:
    <<: *service
    image: ${GRAFANA_IMAGE:-grafana/grafana:12.4.15}
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?run `make up` to write .env}
      GF_SERVER_ROOT_URL: http://127.0.0.1:${GRAFANA_PORT}/
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/shardfleet.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      SLACK_WEBHOOK_URL:
      ALERT_WEBHOOK_URL:
    ports: ["127.0.0.1:${GRAFANA_PORT}:3000"]
    volumes:
      - grafana:/var/lib/grafana
      - ./monitoring/grafana/dashboards:/etc/grafana/dashboards:ro
      - ./monitoring/grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./monitoring/grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./monitoring/grafana/provisioning/alerting/rules.yaml:/etc/grafana/provisioning/alerting/rules.yaml:ro
      # A contact point with an empty URL would stop Grafana from booting, so the file follows the variables.
      - type: bind
        source: ./monitoring/grafana/contacts/notify${SLACK_WEBHOOK_URL:+-slack}${ALERT_WEBHOOK_URL:+-webhook}.yaml
        target: /etc/grafana/provisioning/alerting/notify.yaml
        read_only: true
    depends_on: [prometheus]
    healthcheck:
      <<: *often
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]

volumes:
  rabbitmq:
  redis:
  prometheus:
  grafana:
