# An image of gapsum for Apptainer, pyxis and KubeRay. docs/reference/slurm.md shows its use.
#
# UNTRIED: this file has never been built. docs/status.md says what has run.
#
#   docker build --file examples/Dockerfile --tag gapsum .       # in a clone
#   apptainer build gapsum.sif docker-daemon:gapsum:latest
#   enroot import --output gapsum.sqsh dockerd://gapsum:latest   # for pyxis
FROM python:3.12-slim

# torch compiles kernels while it runs, NCCL reaches InfiniBand through libibverbs, and KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ ibverbs-providers libibverbs1 wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY gapsum /source/gapsum
COPY tokenizer /source/tokenizer
COPY pretrain /source/pretrain
COPY finetune /source/finetune
COPY cluster /source/cluster
# This torch brings its own CUDA 13, and needs driver 580 on the nodes.
RUN pip install --no-cache-dir --constraint /source/constraints.txt '/source[crawl,s3]' && rm -rf /source

# enroot passes the driver in only if the image asks for it.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
# The user's home is mounted, and packages in it would hide the image's.
ENV PYTHONNOUSERSITE=1
