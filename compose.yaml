# `docker compose up` trains the quick start on the CPU, and shows it at http://localhost:8765.
# For GPUs or a job of your own, see .env.example.
name: rollstream

x-environment: &environment
  REDIS_URL: redis://:${REDIS_PASSWORD:-}@redis:6379
  ROLLSTREAM_RUN: ${ROLLSTREAM_RUN:-default}
  ROLLSTREAM_HEALTH_FILE: /tmp/rollstream-health

x-role: &role
  build:
    context: .
    additional_contexts:
      project: ${ROLLSTREAM_PROJECT:-.}
  pull_policy: never  # built when missing, or by `up --build`: a rebuild may recreate running containers
  environment: *environment
  env_file:
    - path: ${ROLLSTREAM_PROJECT:-.}/.env  # keys that the user's rewards and tools need
      required: false
    - path: deploy/passed-on.env
  extra_hosts:
    - host.docker.internal:host-gateway  # for a judge or an environment server on the host
  shm_size: ${SHM_SIZE:-256gb}  # a limit, which takes no memory until it is used
  depends_on:
    redis:
      condition: service_healthy
  init: true
  restart: on-failure:${MAX_RESTARTS:-10}  # a finished run exits 0 and stays down
  healthcheck:
    test: find "$$ROLLSTREAM_HEALTH_FILE" -mmin -10 | grep -q .
    interval: 30s
    start_period: 30m  # a model may have to be downloaded
  logging: &logging
    driver: local  # it rotates

x-project: &project
  type: bind
  source: ${ROLLSTREAM_PROJECT:-.}
  target: /project
  read_only: true

services:
  redis:
    image: redis:7.4
    command: [redis-server, --appendonly, "yes", --save, "", --dir, /data, --requirepass, "${REDIS_PASSWORD:-}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:-}
    volumes:
      - redis:/data
    restart: on-failure
    stop_grace_period: 30s
    healthcheck:
      test: redis-cli ping | grep -q PONG
      interval: 2s
      retries: 15
      start_period: 2m
    logging: *logging

  learner:
    <<: *role
    command: learner "${ROLLSTREAM_CONFIG:-examples/arithmetic/config.yaml}" ${ROLLSTREAM_ARGS:-}
    environment:
      <<: *environment
      ROLLSTREAM_LOCAL_GENERATORS: 1  # for the memory plan; fixed, so that scaling leaves the learner alone
    volumes:
      - <<: *project
        read_only: false  # the run folder is in there
      - cache:/root/.cache
    stop_grace_period: ${LEARNER_GRACE:-10m}  # the rest of a step, and a checkpoint

  generator:
    <<: *role
    command: generator
    volumes:
      - *project
      - cache:/root/.cache
    stop_grace_period: 40s  # it hands its work back within 25 s
    deploy:
      replicas: ${GENERATORS:-1}

  reward:
    <<: *role
    command: reward
    volumes:
      - *project
      - cache:/root/.cache
    stop_grace_period: 40s
    deploy:
      replicas: ${REWARD_WORKERS:-1}

  teacher:
    <<: *role
    command: teacher  # It exits 0, having loaded nothing, if the config names no teacher.
    volumes:
      - *project
      - cache:/root/.cache
    stop_grace_period: 40s
    deploy:
      replicas: ${TEACHERS:-1}

  dashboard:
    <<: *role
    # The config tells it where the run folder is. It gets no secrets, and stays up when the run has ended.
    command: >-
      dashboard "${ROLLSTREAM_CONFIG:-examples/arithmetic/config.yaml}" ${ROLLSTREAM_ARGS:-}
      --host 0.0.0.0 --port 8765 --allow-host dashboard --allow-host "${DASHBOARD_NAME:-localhost}"
    environment:
      ROLLSTREAM_RUN: ${ROLLSTREAM_RUN:-default}
    env_file: []
    depends_on: {}
    volumes:
      - *project
    ports:
      - ${DASHBOARD_BIND:-127.0.0.1}:${DASHBOARD_PORT:-8765}:8765
    healthcheck:
      test: python3 -c "from http.client import HTTPConnection as C; C('127.0.0.1', 8765).connect()"
      interval: 30s
      start_period: 1m

volumes:
  redis:
  cache:
