# One image for heads and nodes. Build it in the repository's root:
#   docker build -f deploy/Dockerfile -t your-image .
ARG PYTHON=3.13

FROM python:${PYTHON}-slim AS build
ARG EXTRAS=grpc,kubernetes,postgres
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY actors actors
COPY runtime runtime
RUN python -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir -c constraints.txt ".[${EXTRAS}]"
# Install your own packages here.

FROM python:${PYTHON}-slim
COPY --from=build /opt/venv /opt/venv
RUN useradd --create-home --uid 1000 runtime
ENV PATH=/opt/venv/bin:$PATH
# A number, so that Kubernetes can tell that it is not root.
USER 1000
WORKDIR /home/runtime
EXPOSE 7420 7480 8000 9000
CMD ["runtime", "start", "--block", "--host=0.0.0.0", "--grpc-port=9000"]
