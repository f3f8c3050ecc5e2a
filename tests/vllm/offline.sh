#!/bin/sh
# Runs a command that can reach only loopback, because vLLM's defaults contact outside addresses.
export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 VLLM_HOST_IP=127.0.0.1 HF_HUB_OFFLINE=1 GLOO_SOCKET_IFNAME=lo
export PATH="$PATH:/usr/sbin:/sbin"
exec unshare --net --map-root-user sh -c 'ip link set lo up && exec "$@"' sh "$@"
