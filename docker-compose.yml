services:
  redis:
    image: redis:7.4-alpine
    command: [redis-server, --port, "6379", --appendonly, "yes", --appendfsync, always]
    volumes:
      - redis-data:/data
    networks: [store]
    healthcheck:
      test: [CMD-SHELL, "redis-cli -p 6379 ping | grep -q PONG"]
      interval: 2s
      timeout: 2s
      retries: 30
    restart: unless-stopped

  banditd:
    build: .
    command: [serve]
    environment:
      BANDITD_LISTEN: 0.0.0.0:50051
      BANDITD_HTTP: 0.0.0.0:8080
      BANDITD_REDIS: redis://redis:6379
      # With no token, whoever reaches the ports below is an admin. They are published on loopback,
      # but before Docker Engine 28 on Linux, hosts on the same network segment can reach them all
      # the same: there, set BANDITD_ADMIN_TOKEN. A token, if set, is required.
      BANDITD_ALLOW_ANONYMOUS: "true"
      BANDITD_ADMIN_TOKEN: ${BANDITD_ADMIN_TOKEN:-}
      BANDITD_CLIENT_TOKEN: ${BANDITD_CLIENT_TOKEN:-}
      BANDITD_VIEWER_TOKEN: ${BANDITD_VIEWER_TOKEN:-}
      BANDITD_ALLOW_HOST: ${BANDITD_ALLOW_HOST:-}
      BANDITD_CORS_ORIGIN: ${BANDITD_CORS_ORIGIN:-}
      BANDITD_WEBHOOK: ${BANDITD_WEBHOOK:-}
      BANDITD_WEBHOOK_SECRET: ${BANDITD_WEBHOOK_SECRET:-}
      BANDITD_WORKERS: ${BANDITD_WORKERS:-}
    networks: [default, store]
    ports:
      - 127.0.0.1:50051:50051
      - 127.0.0.1:8080:8080
    healthcheck:
      test:
        - CMD
        - python
        - -c
        # Unlike urllib, this ignores the proxy that Docker may set in every container.
        - |
          from http.client import HTTPConnection
          connection = HTTPConnection("127.0.0.1:8080", timeout=2)
          connection.request("GET", "/healthz")
          raise SystemExit(connection.getresponse().status != 200)
      interval: 5s
      timeout: 5s
      retries: 6
    depends_on:
      redis:
        condition: service_healthy
    restart: unless-stopped

  # docker compose run --rm load [--mode batch ...]
  load:
    profiles: [load]
    build: .
    entrypoint: [banditd, load]
    command: [--duration, 10s]
    environment:
      BANDITD_SERVER: banditd:50051
      BANDITD_TOKEN: ${BANDITD_ADMIN_TOKEN:-}
      no_grpc_proxy: banditd
    depends_on:
      banditd:
        condition: service_healthy

networks:
  store:
    internal: true # so that no other host can reach Redis, whatever this one forwards

volumes:
  redis-data:
