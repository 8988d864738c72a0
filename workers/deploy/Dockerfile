# CUDA comes from pip, so the host needs only NVIDIA's driver and container toolkit.
ARG PYTHON=3.12

FROM python:${PYTHON}-slim AS build
ARG EXTRAS=cuda
WORKDIR /source
COPY pyproject.toml README.md ./
COPY packaging packaging
COPY tffrun tffrun
COPY workers/tffrun_worker workers/tffrun_worker
RUN python -m venv /opt/tffrun \
    && /opt/tffrun/bin/pip install --no-cache-dir ".${EXTRAS:+[$EXTRAS]}"

FROM python:${PYTHON}-slim
COPY --from=build /opt/tffrun /opt/tffrun
# Some clusters, such as GKE, mount the GPU's driver in /usr/local/nvidia.
ENV PATH=/opt/tffrun/bin:$PATH \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PYTHONUNBUFFERED=1
RUN useradd --create-home --uid 10001 tffrun
USER 10001
WORKDIR /home/tffrun
EXPOSE 8000
ENTRYPOINT ["tffrun-worker", "--host=0.0.0.0"]
