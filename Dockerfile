# SteadyTune with all its extras. This file has never been built.
#   docker build --tag steadytune .
#   docker run --gpus all --shm-size 16g --stop-timeout 600 --volume "$PWD:/job" steadytune \
#       steadytune run --config sdxl.yaml
# torch's wheel brings CUDA's libraries and NCCL, so the host needs only the driver and NVIDIA's container toolkit.
FROM python:3.11-slim-bookworm

# train.compile builds C and C++ at run time, and NCCL finds InfiniBand through the verbs libraries.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md /source/
COPY configs /source/configs
COPY trainer /source/trainer
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source[all]"

# Downloads outlive the container, and a launcher gives its ranks the time to save after SIGTERM.
ENV HF_HOME=/job/.huggingface TORCH_ELASTIC_SHUTDOWN_TIMEOUT=570
WORKDIR /job
CMD ["steadytune", "--help"]
