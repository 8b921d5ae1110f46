# One image for every role, and a base for your own code:
#   docker build -t REGISTRY/byways . && docker push REGISTRY/byways
ARG PYTHON_IMAGE=python:3.12-slim
FROM ${PYTHON_IMAGE}

ARG EXTRAS=all
COPY pyproject.toml README.md LICENSE /tmp/byways/
COPY src /tmp/byways/src
RUN pip install --no-cache-dir "/tmp/byways[${EXTRAS}]" \
    && rm -r /tmp/byways \
    && useradd --create-home --uid 1000 byways \
    && install -d -o byways /app

# GKE mounts NVIDIA's driver here, and does not put it on the library path.
ENV LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64

USER 1000
WORKDIR /app
# With Google's flags and no subcommand, `byways` finds its role from the flags.
ENTRYPOINT ["byways"]
CMD ["--help"]
