# One image for every role. From the repository's root:
#   docker build --platform linux/amd64 --file deploy/Dockerfile --tag REGISTRY/tercet:0.1.0 .
# CUDA, NCCL and UCX come in the wheels, and the driver from the node.
FROM python:3.14.8-slim-bookworm@sha256:c8137f4c460908c8763f281c8f22c431eb5c538514ba9553fc3a89c06b7cfb88 AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

FROM base AS source
WORKDIR /source
COPY . .
RUN pip install --constraint requirements.txt hatchling && hatchling build --target wheel
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" > dependencies.txt

FROM base
# Triton compiles its launchers with gcc, at run time.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev ibverbs-providers libcap2-bin \
    && rm -rf /var/lib/apt/lists/*
RUN groupadd --gid 10001 tercet && useradd --uid 10001 --gid 10001 --create-home tercet

# RDMA pins the KV pool, which needs IPC_LOCK. A container that is not root loses that capability as it starts, unless
# its first program has it as a file capability. This one passes it on. It does not run where IPC_LOCK was not granted.
RUN cp /usr/bin/setpriv /usr/local/bin/with-ipc-lock && setcap cap_ipc_lock=ep /usr/local/bin/with-ipc-lock

# The dependencies are a layer of their own, at the versions that the tests run on.
COPY --from=source /source/requirements.txt /source/dependencies.txt /opt/tercet/
RUN pip install --constraint /opt/tercet/requirements.txt --requirement /opt/tercet/dependencies.txt
COPY --from=source /source/dist /opt/tercet/
RUN pip install --no-deps /opt/tercet/*.whl && pip check && tercet --help

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility PYTHONUNBUFFERED=1
USER 10001:10001
ENTRYPOINT ["tercet"]
