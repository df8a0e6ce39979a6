# One image for every role. Build it from the repository's root:
#   docker build -f consumers/Dockerfile --build-arg BASE_IMAGE=your/cuda-image -t encoder .
# The base needs `python3` (3.10 or later) with pip. shardfleet goes in beside whatever it already has.
ARG BASE_IMAGE=python:3.11.14-slim-bookworm
FROM ${BASE_IMAGE}

ARG EXTRAS=s3,docker,pool
# /dev/null keeps the base image's own versions wherever they will do.
ARG CONSTRAINTS=constraints.txt

USER root
WORKDIR /app
# The dependencies come first, by way of an empty package, so that an edit to the source reuses this layer.
COPY pyproject.toml constraints.txt ./
RUN mkdir -p src/shardfleet && touch README.md src/shardfleet/__init__.py \
 && sed -i '/= "shardfleet\/files\//d' pyproject.toml \
 && PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir -c "${CONSTRAINTS}" ".[${EXTRAS}]"
COPY . .
RUN PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir --no-deps --force-reinstall . \
 && chmod -R a+rX /app

# GKE mounts the driver here, and leaves it to the image to look there.
ENV LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+${LD_LIBRARY_PATH}:}/usr/local/nvidia/lib64 PATH=${PATH}:/usr/local/nvidia/bin
# Compose runs it under the host user's id, which has no account here; torch asks for a name and a home.
# A base image may have put HF_HOME where only root can write.
ENV HOME=/tmp USER=shardfleet PYTHONUNBUFFERED=1 HF_HOME=/tmp/.cache/huggingface
USER 10001:10001
ENTRYPOINT []
CMD ["python3", "/app/consumers/consume.py", "--help"]
