# pdserve on SGLang's own image, which has CUDA 13, Python 3.12, NIXL and Mooncake.
#
#   docker build -f launch/Dockerfile -t pdserve .
#   docker run -d --name pdserve --init --stop-timeout 120 \
#     --gpus all --ipc host --network host --ulimit memlock=-1 --ulimit stack=67108864 \
#     -v "$PWD/qwen.yaml:/etc/pdserve/topology.yaml:ro" -v pdserve:/var/lib/pdserve \
#     -v "$HOME/.cache/huggingface:/root/.cache/huggingface" -e HF_TOKEN pdserve
#
# For RDMA, add: --device /dev/infiniband --cap-add IPC_LOCK
# docs/deploying.md says what each flag is for.
ARG SGLANG_IMAGE=lmsysorg/sglang:v0.5.23
FROM ${SGLANG_IMAGE}

# No extras: they would replace the image's own builds of the engine and the backends.
COPY pyproject.toml README.md LICENSE /opt/pdserve/
COPY pdserve /opt/pdserve/pdserve
RUN python3 -m pip install --no-cache-dir /opt/pdserve \
    && pdserve --version

ENV PDSERVE_HOME=/var/lib/pdserve
# Compiled kernels go on the volume too. SGLang puts FlashInfer's, Triton's and DeepGEMM's under the
# first folder. Its own and PyTorch's do not follow that.
ENV SGLANG_CACHE_DIR=/var/lib/pdserve/.kernels \
    SGLANG_JIT_CACHE_DIR=/var/lib/pdserve/.kernels/jit \
    TORCH_EXTENSIONS_DIR=/var/lib/pdserve/.kernels/torch
VOLUME /var/lib/pdserve
WORKDIR /etc/pdserve

# `ready` means proved. The start period has to cover the download and the loading of the model.
HEALTHCHECK --interval=30s --timeout=15s --start-period=1h \
    CMD pdserve status --json | python3 -c "import json, sys; sys.exit(json.load(sys.stdin)['state'] != 'ready')"

ENTRYPOINT ["pdserve"]
CMD ["up", "/etc/pdserve/topology.yaml"]
