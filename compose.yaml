# Postgres, Redis, the migration, workers and Flower around examples/compose/shop.py.
#
#   docker compose up --build --detach --scale worker=3
#
# Only Flower is published, and only to this machine: http://127.0.0.1:5555/onceproof
name: onceproof

x-app: &app
  build:
    context: .
    dockerfile: examples/compose/Dockerfile
  init: true
  environment:
    ONCEPROOF_DATABASE_URL: postgresql://shop:${POSTGRES_PASSWORD:-shop}@postgres:5432/shop
    CELERY_BROKER_URL: redis://redis:6379/0
    CELERY_RESULT_BACKEND: redis://redis:6379/0

x-after-migration: &after-migration
  migrate:
    condition: service_completed_successfully
  redis:
    condition: service_healthy

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: shop
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-shop}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      # Over TCP: while the image sets a database up, only its socket answers.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=shop]
      interval: 2s
      retries: 30

  # No volume: Postgres holds the truth, and what was enqueued or claimed is sent again.
  redis:
    image: redis:7
    restart: unless-stopped
    healthcheck:
      test: [CMD, redis-cli, -e, ping]
      interval: 2s
      retries: 30

  migrate:
    <<: *app
    command: [celery, -A, shop, onceproof, migrate]
    depends_on:
      postgres:
        condition: service_healthy

  worker:
    <<: *app
    command: [celery, -A, shop, worker, --concurrency=2, --loglevel=INFO]
    restart: unless-stopped
    depends_on: *after-migration
    # An at_most_once job that is still running after this is killed, and ends outcome_unknown.
    stop_grace_period: 2m
    healthcheck:
      test: [CMD-SHELL, "celery -A shop inspect ping --timeout=5 --destination=celery@$$(uname -n)"]
      interval: 30s
      timeout: 20s
      start_period: 30s

  flower:
    <<: *app
    command: [celery, -A, shop, flower]
    restart: unless-stopped
    depends_on: *after-migration
    ports:
      - 127.0.0.1:5555:5555
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - from urllib.request import urlopen; urlopen("http://127.0.0.1:5555/healthcheck")
      interval: 10s
      timeout: 5s
      start_period: 30s

volumes:
  postgres:
