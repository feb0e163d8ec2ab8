# One image for A100 to GB300, on x86-64 and arm64. See docs/installing.md.
#   docker build -t archspan .                    InfiniBand, RoCE or TCP
#   docker build -t archspan:efa --target efa .   AWS's EFA

# The smallest CUDA image: torch's wheels bring cuBLAS, cuDNN and NCCL, and Triton brings ptxas.
FROM nvidia/cuda:13.0.2-base-ubuntu24.04 AS common
ARG DEBIAN_FRONTEND=noninteractive
# Triton compiles each kernel's launcher when it first runs, so the compiler and the headers stay.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates gcc libc6-dev python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
# torch has a layer of its own, which a change of the code leaves alone.
COPY constraints.txt /opt/archspan/
RUN pip install --no-cache-dir -c /opt/archspan/constraints.txt torch \
    && python -c "import sys, torch; sys.exit(0 if str(torch.version.cuda).startswith('13.') else 'Not CUDA 13.')"
COPY . /opt/archspan
ARG EXTRAS=tensorboard,wandb,optuna
RUN pip install --no-cache-dir -c /opt/archspan/constraints.txt "/opt/archspan[$EXTRAS]"
CMD ["archspan", "doctor"]

# AWS's installer brings its own rdma-core, libfabric and NCCL's plugin.
FROM common AS efa
ARG DEBIAN_FRONTEND=noninteractive
ARG EFA_VERSION=1.51.0
RUN apt-get update \
    && apt-get install -y --no-install-recommends curl \
    && mkdir /tmp/efa && cd /tmp/efa \
    && curl -fsS -o efa.tar.gz "https://efa-installer.amazonaws.com/aws-efa-installer-$EFA_VERSION.tar.gz" \
    && tar -xf efa.tar.gz && cd aws-efa-installer \
    && ./efa_installer.sh -y --skip-kmod --skip-limit-conf --no-verify \
    && ls /opt/amazon/ofi-nccl/lib/libnccl-net.so \
    && rm -rf /tmp/efa /var/lib/apt/lists/*
ENV LD_LIBRARY_PATH=/opt/amazon/efa/lib:/opt/amazon/ofi-nccl/lib:$LD_LIBRARY_PATH \
    NCCL_SOCKET_IFNAME=^docker,lo,veth

# The last stage is the default. Without these libraries NCCL falls back to TCP.
FROM common AS infiniband
ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get update \
    && apt-get install -y --no-install-recommends ibverbs-providers libibverbs1 \
    && rm -rf /var/lib/apt/lists/*
