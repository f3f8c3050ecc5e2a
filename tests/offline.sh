#!/bin/sh
# Runs a command that can reach only loopback, because the defaults of vLLM, SGLang and verl contact outside addresses.
export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 VLLM_HOST_IP=127.0.0.1 HF_HUB_OFFLINE=1 GLOO_SOCKET_IFNAME=lo
export SGLANG_HOST_IP=127.0.0.1 WANDB_MODE=disabled HF_HUB_DISABLE_TELEMETRY=1
export PATH="$PATH:/usr/sbin:/sbin"
exec unshare --net --map-root-user sh -c 'ip link set lo up && exec "$@"' sh "$@"
