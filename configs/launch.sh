#!/usr/bin/env bash
# `accelerate launch`, with the same arguments, for machines that may be preempted.
# After SIGTERM the launcher kills its ranks within 30 s, which is too short to save a large model.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT="${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}"
exec accelerate launch "$@"
