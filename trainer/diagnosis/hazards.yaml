# Checked on every host before a job starts, by `steadytune doctor`, and against the NCCL version in a log.
- when: {nccl_from: "2.8.3", nccl_before: "2.10.3"}
  problem: >-
    NCCL 2.8.3 to 2.9.9 can hang at start, with no error, on GPUs joined in an NVLink cube mesh such as a DGX-1's: the
    ranks that are ready enter a collective while the others still need them to finish setting up.
  remedy: >-
    Upgrade to NCCL 2.10.3 or later. Until then, put a store barrier right after the communicator is created, or on
    2.9.9 set NCCL_NVB_DISABLE=1.
  source: NCCL's release commits for 2.8.3, 2.9.9 and 2.10.3

- when: {nccl_from: "2.18.5", nccl_before: "2.20.3"}
  error: ncclInternalError|internal error
  problem: NCCL 2.18.5 to 2.19.4 fail to start on a host that has a USB network adapter.
  remedy: Upgrade to NCCL 2.20.3 or later, which torch ships from 2.3.
  source: https://github.com/NVIDIA/nccl/issues/1051

- when: {nccl_from: "2.24", nccl_before: "2.26.5", lacks_variable: NCCL_CUMEM_HOST_ENABLE}
  error: ncclUnhandledCudaError|unhandled cuda error|ncclCuMemHost
  problem: NCCL from 2.24 and before 2.26.5 can fail to start in a container that has no NUMA support.
  remedy: Upgrade NCCL, or set NCCL_CUMEM_HOST_ENABLE=0.
  source: NCCL's user guide, Troubleshooting

- when: {gpu: RTX 40, gpus_from: 2, driver_before: "550.40.07", lacks_variable: NCCL_P2P_DISABLE}
  problem: RTX 40 cards have no working peer-to-peer link, and drivers before 550.40.07 report one.
  remedy: Upgrade the driver, or set NCCL_P2P_DISABLE=1 and NCCL_IB_DISABLE=1.
  source: Accelerate's `check_cuda_p2p_ib_support`

- when: {nccl_from: "2.21", has_variable: NCCL_IB_GID_INDEX}
  problem: NCCL_IB_GID_INDEX is set. From 2.21 NCCL finds the RoCE address itself, and a wrong index breaks it.
  remedy: Unset it.
  source: NCCL's user guide, Troubleshooting

- when: {has_variable: NCCL_SOCKET_NTIMEO}
  problem: NCCL_SOCKET_NTIMEO is set, but NCCL has no such variable.
  remedy: Unset it. The timeouts are under `distributed` in the config.
  source: NCCL's source, 2.3.5 to 2.30.7

- when: {gpus_from: 2, shared_memory_gb_under: 1}
  problem: /dev/shm has less than 1 GB free, and NCCL keeps buffers there.
  remedy: Start the container with `--shm-size=1g --ulimit memlock=-1`.
  source: NCCL's user guide, Troubleshooting

- when: {gpus_from: 1, rdma_with_memlock_limit: true}
  problem: Locked memory is limited, so InfiniBand and RoCE may fail to register their buffers.
  remedy: Set `ulimit -l unlimited`, or start the container with `--ulimit memlock=-1`.
  source: NCCL's user guide, Troubleshooting
