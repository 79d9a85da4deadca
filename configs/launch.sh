#!/usr/bin/env bash
# `accelerate launch`, with the same arguments and two safer settings.
set -eu

# After SIGTERM the launcher kills its ranks within 30 s, which is too short to save a large model.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT="${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}"

# The number of machines may come from a flag or from a file, so Accelerate's own code has to tell.
count_machines='
import os
from accelerate.commands.config import default_config_file, load_config_from_file
from accelerate.commands.launch import launch_command_parser

args = launch_command_parser().parse_args()
has_file = args.config_file or os.path.isfile(default_config_file)
print(args.num_machines or (load_config_from_file(args.config_file).num_machines if has_file else 1))
'
machines=$(python3 -c "$count_machines" "$@")
if [ "$machines" = 1 ]; then
    # The launcher's store would listen on every address. This one is a file, and rank 0 opens the job's on loopback.
    export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 PET_LOCAL_ADDR=127.0.0.1
    set -- --rdzv_backend c10d --rdzv_conf store_type=file --main_process_port 0 "$@"
fi
exec accelerate launch "$@"
