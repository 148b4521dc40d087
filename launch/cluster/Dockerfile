# From the top of the clone: docker build -f launch/cluster/Dockerfile -t distreplay .
FROM python:3.11-slim-bookworm

ARG EXTRAS=cluster,robotics,atari

# g++ compiles the learner's update, KubeRay's probes call wget, and OSMesa renders MuJoCo with no display.
# Versions follow the base image's release.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ libosmesa6 wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 ray

WORKDIR /opt/distreplay
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY launch launch
COPY distreplay distreplay
RUN pip install --no-cache-dir --constraint constraints.txt ".[${EXTRAS}]"

USER 1000
WORKDIR /home/ray
ENV RAY_USAGE_STATS_ENABLED=0
CMD ["distreplay", "--help"]
