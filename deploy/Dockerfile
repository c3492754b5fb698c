# From the repository's root:
#   docker build -f deploy/Dockerfile --target cpu -t burnish:cpu .
#   docker build -f deploy/Dockerfile --target cuda -t burnish:cuda .
ARG PYTHON_IMAGE=python:3.11-slim

FROM ${PYTHON_IMAGE} AS wheel
COPY . /source
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel /source

FROM ${PYTHON_IMAGE} AS worker
# tini passes SIGTERM on, and collects the engines of a pool process that died.
RUN apt-get update && apt-get install --yes --no-install-recommends tini && rm -r /var/lib/apt/lists
RUN useradd --create-home --uid 10001 burnish
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-cache-dir /wheel/*.whl

# Code for a generic CPU, so that the cache that is built here fits whichever host runs the image.
ENV NUMBA_CACHE_DIR=/home/burnish/numba \
    NUMBA_CPU_NAME=generic \
    BURNISH_LOG_FORMAT=json \
    BURNISH_METRICS_HOST=0.0.0.0 \
    BURNISH_METRICS_PORT=9100
USER 10001
WORKDIR /home/burnish
# Fills Numba's cache, and converts a model to show that the image works.
RUN --mount=source=examples,target=/examples python -m burnish.pipeline.io.precompile \
    && burnish optimize /examples/bert.onnx /tmp/trial/ --require-verified && rm -r /tmp/trial

EXPOSE 9100
HEALTHCHECK --interval=15s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "import os, urllib.request as web; web.build_opener(web.ProxyHandler({})).open(f\"http://127.0.0.1:{os.environ['BURNISH_METRICS_PORT']}/healthz\")"]
ENTRYPOINT ["tini", "--", "burnish"]
CMD ["worker"]

# CuPy's wheels bring the CUDA libraries, and the NVIDIA container runtime brings the driver.
FROM worker AS cuda
ARG CUDA_EXTRA=cuda13
USER root
RUN --mount=from=wheel,source=/wheel,target=/wheel pip install --no-cache-dir "$(echo /wheel/*.whl)[${CUDA_EXTRA}]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001

FROM worker AS cpu
