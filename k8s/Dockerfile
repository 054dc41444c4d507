# From the repository's root:
#   docker build -f k8s/Dockerfile --build-arg DEVICE=cpu -t raytrainer:cpu .    # or gpu
ARG DEVICE=cpu

FROM python:3.11-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/opt/constraints.txt
# For torch.compile.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*
COPY constraints.txt /opt/

FROM base AS cpu
RUN pip install torch --no-deps --index-url https://download.pytorch.org/whl/cpu

# PyPI's torch brings CUDA 13 and NCCL, which need NVIDIA's driver 580 or later on the node.
FROM base AS gpu
# NCCL loads these for InfiniBand, and falls back to TCP without them.
RUN apt-get update && apt-get install -y --no-install-recommends libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*
# Some clouds mount the node's driver here.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
RUN pip install torch

FROM $DEVICE
COPY pyproject.toml README.md /tmp/source/
COPY raytrainer /tmp/source/raytrainer
RUN pip install '/tmp/source[lm]' && rm -r /tmp/source && useradd --create-home --uid 1000 ray
WORKDIR /app
COPY jobs jobs
USER 1000
# Without this file, Ray's head asks the cloud's metadata addresses where it is.
RUN echo '{}' > /home/ray/ray_bootstrap_config.yaml
