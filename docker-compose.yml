services:
  redis:
    image: redis:7.4-alpine
    command: [redis-server, --port, "6379", --appendonly, "yes", --appendfsync, always]
    volumes:
      - redis-data:/data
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
      # Safe only because the ports below are published on loopback. A token, if set, is required.
      BANDITD_ALLOW_ANONYMOUS: "true"
      BANDITD_ADMIN_TOKEN: ${BANDITD_ADMIN_TOKEN:-}
      BANDITD_CLIENT_TOKEN: ${BANDITD_CLIENT_TOKEN:-}
      BANDITD_VIEWER_TOKEN: ${BANDITD_VIEWER_TOKEN:-}
    ports:
      - 127.0.0.1:50051:50051
      - 127.0.0.1:8080:8080
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request as r; r.urlopen("http://127.0.0.1:8080/healthz", timeout=2)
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
    depends_on:
      banditd:
        condition: service_healthy

volumes:
  redis-data:
