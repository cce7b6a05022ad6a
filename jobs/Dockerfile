# From the repository's root: docker build --file jobs/Dockerfile --tag raytrain:0.2.0 .
# torch's wheel brings its own CUDA libraries.
FROM python:3.11-slim-bookworm

# The autoscaler needs ssh and rsync, KubeRay's probes need wget, and torch.compile needs a compiler.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /raytrain
COPY pyproject.toml constraints.txt LICENSE README.md ./
COPY raytrain raytrain
RUN pip install --no-cache-dir --constraint constraints.txt '.[deepspeed,mlflow,onnx,serve,wandb]' boto3
COPY jobs jobs
