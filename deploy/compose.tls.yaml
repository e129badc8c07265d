# Opens Redis to other hosts over TLS, on port 6380. The plain port stays inside Compose's network.
services:
  redis:
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?publishing Redis needs a password; make one with openssl rand -hex 32}
    # The image runs Redis as a user who cannot read the host's key file, hence the copy in the container.
    command:
      - sh
      - -ec
      - >-
        install -m 444 /tls/redis.crt /tls/redis.key /tmp;
        exec docker-entrypoint.sh redis-server --appendonly yes --save "" --dir /data
        --requirepass "$$REDISCLI_AUTH" --tls-port 6380 --tls-auth-clients no
        --tls-cert-file /tmp/redis.crt --tls-key-file /tmp/redis.key
    volumes:
      - type: bind
        source: ${REDIS_TLS:?set it to the folder that holds redis.crt and redis.key}
        target: /tls
        read_only: true
    ports:
      - ${REDIS_BIND:-0.0.0.0}:6380:6380
