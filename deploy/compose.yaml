# PostgreSQL and two replicas of the order service behind HAProxy, at http://127.0.0.1:8080:
#
#   docker compose -f deploy/compose.yaml up --build
#
# Set ADMIN_KEY and DATABASE_PASSWORD before publishing it beyond loopback.

x-replica: &replica
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  command: [serve]
  environment:
    ORDERS_DATABASE_URL: postgres://orders:${DATABASE_PASSWORD:-local-password}@db/orders
    ORDERS_KEYS__ADMIN__SECRET: ${ADMIN_KEY:-local-admin-key-change-me}
    ORDERS_KEYS__ADMIN__ROLE: admin
    # For the proxy's health checks. It is not published.
    ORDERS_ADMIN_LISTEN: 0.0.0.0:9090
    # Longer than the proxy takes to see /readyz fail.
    ORDERS_DRAIN_DELAY: 3s
    ORDERS_HTTP_REQUEST_TIMEOUT: 15s
    ORDERS_DRAIN_TIMEOUT: 15s
  # The drain, then 40 s to record a charge and commit it, then the grace and the logs.
  stop_grace_period: 70s
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  networks: [front, data]
  depends_on:
    db: { condition: service_healthy }

services:
  orders-a: *replica
  orders-b: *replica

  proxy:
    image: ${PROXY_IMAGE:-haproxy:3.2}
    ports: ["${PUBLISH:-127.0.0.1:8080}:8080"]
    volumes: ["./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro"]
    restart: unless-stopped
    read_only: true
    cap_drop: [ALL]
    networks: [front]
    depends_on:
      orders-a: { condition: service_healthy }
      orders-b: { condition: service_healthy }

  db:
    image: ${POSTGRES_IMAGE:-postgres:17}
    # Frees a vanished replica's row locks after 10 s, where the driver's own limit is a minute.
    command:
      - postgres
      - --idle_in_transaction_session_timeout=10s
      - --tcp_keepalives_idle=5
      - --tcp_keepalives_interval=1
      - --tcp_user_timeout=10000
    environment:
      # The image's own place for its data differs between versions.
      PGDATA: /pgdata
      POSTGRES_USER: orders
      POSTGRES_PASSWORD: ${DATABASE_PASSWORD:-local-password}
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=orders]
      interval: 2s
      start_period: 60s
    volumes: ["db:/pgdata"]
    restart: unless-stopped
    networks: [data]

networks:
  front: {}
  data: { internal: true }

volumes:
  db: {}
