# Opens Redis to other hosts, unencrypted: for a private network only. Otherwise use compose.tls.yaml.
services:
  redis:
    environment:
      # compose.yaml gives this same variable to the server, so the port never opens without a password.
      REDISCLI_AUTH: ${REDIS_PASSWORD:?publishing Redis needs a password; make one with openssl rand -hex 32}
    ports:
      - ${REDIS_BIND:-0.0.0.0}:6379:6379
