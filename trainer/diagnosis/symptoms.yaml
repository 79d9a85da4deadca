# In order of likelihood. Patterns run on the log as one line with single spaces, and the first is quoted as evidence.
- title: The ranks timed out while one of them was preprocessing
  shows: "`Watchdog caught collective operation timeout` with `NumelIn=1`, after a progress bar such as `Map: 12%`"
  patterns:
    - 'Watchdog caught collective operation timeout.{0,120}?NumelIn=1,'
    - '(Map|Caching|caching|Encoding|Filter|Preprocess)[^%]{0,60}(?<!\d)\d?\d%((?!100%).){0,3000}?Watchdog caught'
  cause: >-
    An all-reduce of one element is a barrier. The other ranks sat in it while rank 0 preprocessed the data, for longer
    than NCCL's timeout.
  remedy: >-
    Preprocess before the process group exists, or as a separate job. SteadyTune always does. A longer timeout only
    moves the limit.

- title: A rank asked for a GPU that its host does not have
  shows: "`Invalid device id` or `invalid device ordinal`"
  patterns: ['(AssertionError: )?Invalid device id|invalid device ordinal']
  cause: >-
    If only the second and later nodes fail, the global rank was used as a device index. Otherwise the host shows fewer
    GPUs than it has ranks, such as 7 of 8.
  remedy: >-
    Take the device from the local rank (LOCAL_RANK), and compare `nvidia-smi -L` and CUDA_VISIBLE_DEVICES on every host.

- title: NCCL cannot read the host's network adapters
  shows: "`Attribute busid of node nic not found`"
  patterns: ['Attribute busid of node nic not found']
  cause: NCCL 2.18.5 to 2.19.4 fail on a host that has a USB network adapter.
  remedy: Upgrade to NCCL 2.20.3 or later, which torch ships from 2.3.

- title: A send or receive between two GPUs hung
  shows: "A timeout with `OpType=SEND`, or a wait in `batch_isend_irecv`"
  patterns:
    - 'OpType=(SEND|RECV)|batch_isend_irecv'
    - '[Tt]imeout|[Tt]imed out'
  cause: >-
    On PCIe hosts the suspect is NCCL's shared-memory transport (`via SHM/direct` in its log). The pair's communicator is
    also created only at its first use, so a rank that is late or stuck shows as a wait for `ncclUniqueId`.
  remedy: >-
    Set NCCL_SHM_DISABLE=1, and if that fails NCCL_P2P_DISABLE=1. Create communicators at start, by passing `device_id`
    to `init_process_group`. `--phase check` finds the setting that works.

- title: Two ranks share a GPU
  shows: "`Duplicate GPU detected` or `Multiple Ranks are using the same GPU`"
  patterns: ['Duplicate GPU detected|Multiple Ranks are using the same GPU']
  cause: More ranks were started than there are GPUs, or the device was never set from the local rank.
  remedy: Start one rank for each GPU, and set the device from LOCAL_RANK before the first collective.

- title: The hosts have different NCCL versions
  shows: "`Mismatched NCCL version detected`"
  patterns: ['Mismatched NCCL version detected']
  cause: The hosts have different builds of torch, or one loads a system NCCL.
  remedy: Install the same torch on every host, and check LD_LIBRARY_PATH.

- title: Shared memory is too small
  shows: "`failed to extend /dev/shm/nccl-`"
  patterns: ['failed to extend /dev/shm/nccl-|Error while creating shared memory segment /dev/shm/nccl-|insufficient shared memory']
  cause: A container's /dev/shm is small by default, and NCCL and data loaders keep buffers there.
  remedy: Start the container with `--shm-size=1g --ulimit memlock=-1`, or more.

- title: InfiniBand cannot lock its buffers
  shows: "`ibv_reg_mr failed`"
  patterns: ['ibv_reg_mr(_iova2)? failed']
  cause: Locked memory is limited.
  remedy: Set `ulimit -l unlimited`, or start the container with `--ulimit memlock=-1`.

- title: RoCE has the wrong address
  shows: "`ibv_modify_qp failed` with `Invalid argument`"
  patterns: ['ibv_modify_qp failed.{0,80}?Invalid argument']
  cause: The GID index does not name a working RoCE address.
  remedy: From NCCL 2.21, unset NCCL_IB_GID_INDEX. Before it, set that to a RoCE v2 entry of `show_gids`.

- title: RTX 40 cards with an old driver
  shows: "`Using RTX 4000 series doesn't support`"
  patterns: ['Using RTX 4000 series doesn.t support']
  cause: These cards have no working peer-to-peer link, and drivers before 550.40.07 report one.
  remedy: Upgrade the driver, or set NCCL_P2P_DISABLE=1 and NCCL_IB_DISABLE=1.

- title: The ranks chose the wrong network interface
  shows: "`connectFullMesh failed`, or NCCL's `Connect to … failed`"
  patterns: ['connectFullMesh failed|socket(Start|Poll)Connect: [Cc]onnect.{0,120}?(failed|returned)']
  cause: A rank offered an address that the others cannot reach, such as loopback or a container bridge.
  remedy: Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME on each host, and open the firewall between the hosts.

- title: The port is taken
  shows: "`EADDRINUSE`"
  patterns: ['EADDRINUSE|[Aa]ddress already in use']
  cause: Another job, or a rank left over from an earlier one, is listening on the master's port.
  remedy: End that process, or choose another `--main_process_port`.

- title: A node never arrived
  shows: "`Timed out after … waiting for clients`, or `The client socket has timed out`"
  patterns: ['Timed out after \d+ seconds waiting for clients.{0,30}|client socket has timed out|RendezvousTimeoutError']
  cause: Not every node was started, two have the same machine rank, or one cannot reach the master's address and port.
  remedy: Check `--num_machines`, each node's `--machine_rank`, and the route and firewall to `--main_process_ip`.

- title: A GPU ran out of memory
  shows: "`CUDA out of memory`"
  patterns: ['CUDA out of memory|CUDA error: out of memory|torch\.(cuda\.)?OutOfMemoryError']
  cause: The weights, the optimizer's state and one micro-batch's activations do not fit.
  remedy: >-
    Turn on gradient checkpointing, lower the micro-batch or the resolution, quantise the frozen model, or shard with
    FSDP2 or ZeRO. `steadytune plan --gpu-memory GB` suggests settings. Check with `nvidia-smi` that nothing else is on
    the GPU.

- title: The disk is full
  shows: "`No space left on device`"
  patterns: ['No space left on device|Disk quota exceeded|the disk is full']
  cause: Checkpoints, caches or downloads have filled it.
  remedy: Free some space or keep fewer checkpoints, and run the same command again.

- title: A GPU has failed
  shows: "`uncorrectable ECC error` or `fallen off the bus`"
  patterns: ['uncorrectable (ECC|NVLink) error|fallen off the bus']
  cause: This is a hardware fault.
  remedy: Look for `Xid` in the host's `dmesg`, and reboot or replace the host.

- title: SteadyTune named the rank that stopped
  shows: "`Rank … died`, `went silent` or `made no progress`"
  patterns: ['Ranks? \d[^.]{0,80}? on \S+ (died|went silent|made no progress|failed while|or its launcher died)[^.]{0,160}']
  cause: The other ranks only waited for that one.
  remedy: Read that host's log and incident.json. The same command resumes from the last checkpoint.

- title: A process was killed
  shows: "`Signal 9 (SIGKILL)`, or exit code -9"
  patterns: ['exitcode ?: -9|Signal 9 \(SIGKILL\)|<Signals.SIGKILL: 9>|return code = -9|oom[-_]kill']
  is_consequence: true
  cause: Most often the kernel's OOM killer, when every rank loads the whole model into host memory.
  remedy: Look in `dmesg`. Give the job more host memory, or load with sharding.

- title: The ranks timed out at a barrier
  shows: "`Watchdog caught collective operation timeout` with `NumelIn=1`"
  patterns: ['Watchdog caught collective operation timeout.{0,120}?NumelIn=1,']
  is_consequence: true
  cause: >-
    An all-reduce of one element is a barrier. A rank that is missing from these lines was busy alone, usually rank 0
    with preprocessing, downloading or saving.
  remedy: Do that work before the process group exists, or have the others wait outside any collective.

- title: A collective timed out
  shows: "`Watchdog caught collective operation timeout`"
  patterns: ['Watchdog caught collective operation timeout.{0,160}?\)|Timed out waiting \d+ms for (recv|send) operation|retrieving ncclUniqueId from']
  is_consequence: true
  cause: >-
    The ranks that report it are the ones that waited. The culprit is a rank that is missing from these lines, or has a
    lower `SeqNum`. If all have `SeqNum=1`, a transport does not work.
  remedy: >-
    Run `py-spy dump` on the silent rank. For a transport, try NCCL_P2P_DISABLE=1, or NCCL_NVLS_ENABLE=0 on NVSwitch
    hosts. `--phase check` finds the setting that works.

- title: Another rank exited
  shows: "`Connection closed by peer` or `remote process exited`"
  patterns: ['Connection (closed|reset) by peer|remote process exited']
  is_consequence: true
  cause: This rank only lost its connection. Another rank crashed or was killed first.
  remedy: Look for the earliest error in the logs of the other hosts.
