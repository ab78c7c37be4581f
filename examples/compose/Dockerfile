FROM python:3.13-slim

# Pipelines in onceproof.toml need git.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends git \
    && rm -rf /var/lib/apt/lists/*

COPY . /opt/onceproof
RUN pip install --no-cache-dir --constraint /opt/onceproof/constraints.txt /opt/onceproof

RUN useradd --create-home shop
USER shop
WORKDIR /home/shop
COPY --chown=shop examples/compose/shop.py .
