# For each symptom's title, logs that must be explained by it alone. They are written from the libraries' message formats.
The NVIDIA driver is too old for this torch:
  - "UserWarning: CUDA initialization: The NVIDIA driver on your system is too old (found version 12020). Please update"
  - "a:7:7 [0] init.cc:90 NCCL WARN Cuda failure 'CUDA driver version is insufficient for CUDA runtime version'\nncclUnhandledCudaError: Call to CUDA function failed."
  - "Search for `cudaErrorInsufficientDriver' in the documentation"
  - "RuntimeError: CUDA error: the provided PTX was compiled with an unsupported toolchain."
  - "RuntimeError: CUDA error: API call is not supported in the installed CUDA driver"
The driver's libraries do not match its kernel module:
  - "Failed to initialize NVML: Driver/library version mismatch"
  - "pynvml.NVMLError_LibRmVersionMismatch: RM has detected an NVML/RM version mismatch."
  - "RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 803: system has unsupported display driver / cuda driver combination"
  - "RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 804: forward compatibility was attempted on non supported HW"
The NVSwitch fabric is not ready:
  - "RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized"
There is no NVIDIA driver:
  - "RuntimeError: Found no NVIDIA driver on your system. Please check that you have an NVIDIA GPU"
  - "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver."
  - "WARNING: The NVIDIA Driver was not detected.  GPU functionality will not be available."
  - "ImportError: libcuda.so.1: cannot open shared object file: No such file or directory"
  - "a:7:7 [0] misc/nvmlwrap.cc:66 NCCL WARN Failed to open libnvidia-ml.so.1"
Torch can use no GPU:
  - "RuntimeError: No CUDA GPUs are available"
  - "RuntimeError: cuda runtime error (100) : no CUDA-capable device is detected"
  - "RuntimeError: CUDA unknown error - this may be due to an incorrectly set up environment"
  - "RuntimeError: cuda runtime error (999) : unknown error at THCGeneral.cpp:50"
  - "RuntimeError: CUDA driver initialization failed, you might not have a CUDA gpu."
  - "RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 304: OS call failed"
  - "ValueError: ProcessGroupNCCL is only supported with GPUs, no GPUs found!"
  - "RuntimeError: CUDA error: all CUDA-capable devices are busy or unavailable"
  - "RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable"
  - "RuntimeError: Attempting to deserialize object on a CUDA device but torch.cuda.is_available() is False."
A rank asked for a GPU that its host does not have:
  - "[rank9]: AssertionError: Invalid device id"
  - "RuntimeError: CUDA error: invalid device ordinal"
  - "RuntimeError: device >= 0 && device < num_gpus INTERNAL ASSERT FAILED"
A GPU has failed:
  - "RuntimeError: CUDA error: uncorrectable ECC error encountered"
  - "NVRM: Xid (PCI:0000:41:00): 79, GPU has fallen off the bus."
  - "Unable to determine the device handle for GPU0000:41:00.0: Unknown Error"
A GPU kernel failed:
  - "RuntimeError: CUDA error: an illegal memory access was encountered"
  - "torch.AcceleratorError: CUDA error: device-side assert triggered"
  - "RuntimeError: CUDA error: unspecified launch failure"
cuDNN's attention kernel does not work here:
  - "RuntimeError: cuDNN Frontend error: [cudnn_frontend] Error: No execution plans support the graph."
cuDNN or cuBLAS failed:
  - "RuntimeError: cuDNN error: CUDNN_STATUS_NOT_INITIALIZED"
  - "RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx`"
  - "RuntimeError: GET was unable to find an engine to execute this computation"
  - "RuntimeError: Unable to find a valid cuDNN algorithm to run convolution"

This build has no kernels for the GPU:
  - "RuntimeError: CUDA error: no kernel image is available for execution on the device"
  - "NVIDIA GeForce RTX 5080 with CUDA capability sm_120 is not compatible with the current PyTorch installation."
  - "Found GPU0 Tesla K40c which is of cuda capability 3.5.\nPyTorch no longer supports this GPU because it is too old."
  - "Minimum and Maximum cuda capability supported by this version of PyTorch is\n(7.5) - (12.0)"
  - "The following list shows the CCs this version of PyTorch was built for and the hardware CCs it supports:"
This torch was built without CUDA:
  - "AssertionError: Torch not compiled with CUDA enabled"
  - "RuntimeError: PyTorch was compiled without CUDA support"
  - "AttributeError: module 'torch._C' has no attribute '_cuda_setDevice'"
  - "xFormers was built for:\n    PyTorch 2.1.2+cu121 with CUDA 1201 (you have 2.1.2+cpu)"
This torch was built without NCCL or libuv:
  - "RuntimeError: Distributed package doesn't have NCCL built in"
  - "RuntimeError: use_libuv was requested but PyTorch was build without libuv support"
An extension was built for another torch:
  - "ImportError: /env/flash_attn_2_cuda.cpython-311-x86_64-linux-gnu.so: undefined symbol: _ZN3c107WarningC1Ev"
  - "RuntimeError: operator torchvision::nms does not exist"
  - "ValueError: Could not find the operator torchvision::nms."
  - "RuntimeError: Couldn't load custom C++ ops."
  - "RuntimeError: Detected that PyTorch and torchvision were compiled with different CUDA major versions."
  - "`cutlassF` is not supported because:\n    xFormers wasn't build with CUDA support"
  - "RuntimeError: PyTorch version mismatch! DeepSpeed ops were compiled and installed with a different version than"
Torch loaded another installation's CUDA libraries:
  - "ImportError: /env/libcusparse.so.12: undefined symbol: __nvJitLinkGetErrorLog_12_6, version libnvJitLink.so.12"
  - "ImportError: /env/torch/lib/libtorch_cuda.so: undefined symbol: ncclCommRegister"
  - "Could not load library libcudnn_cnn_train.so.8. Error: /cuda/libcudnn_cnn_train.so.8: undefined symbol: _ZN5cudnn3cnn4initEv, version libcudnn_cnn_infer.so.8"
  - "OSError: /env/libcublas.so.11: symbol cublasLtGetStatusString version libcublasLt.so.11 not defined in file libcublasLt.so.11"
  - "RuntimeError: cuDNN version incompatibility: PyTorch was compiled  against (9, 10, 2) but found runtime version (9, 1, 0)."
A CUDA library is missing:
  - "ImportError: libcudnn.so.9: cannot open shared object file: No such file or directory"
  - "Could not load library libcudnn_ops_infer.so.8."
  - "ValueError: libcublas.so.*[0-9] not found in the system path ['/env']"
Torch's installation is damaged:
  - "    from torch._C import *  # noqa: F403\nImportError: /env/torch/lib/libtorch_cpu.so: undefined symbol: iJIT_NotifyEvent"
Windows cannot load one of a package's libraries:
  - "OSError: [WinError 126] The specified module could not be found. Error loading \"fbgemm.dll\" or one of its dependencies."
A process crashed in native code:
  - "run.sh: line 3:    41 Segmentation fault      (core dumped) python main.py"
  - "Fatal Python error: Segmentation fault"
  - "traceback : Signal 11 (SIGSEGV) received by PID 41"
  - "ProcessExitedException: process 1 terminated with signal SIGSEGV"
  - "failed (exitcode: -11) local_rank: 0 (pid: 41)"
  - "['python', 'main.py'] exits with return code = -11"
bitsandbytes has no library for this CUDA:
  - "RuntimeError:\n    CUDA Setup failed despite GPU being available."
  - "AttributeError: /env/bitsandbytes/libbitsandbytes_cpu.so: undefined symbol: cadam32bit_grad_fp32"
A package was built for another NumPy:
  - "RuntimeError: Numpy is not available"
  - "ValueError: numpy.dtype size changed, may indicate binary incompatibility."
  - "ImportError: numpy.core.multiarray failed to import"
The system's C or C++ library is too old:
  - "ImportError: /conda/lib/libstdc++.so.6: version `GLIBCXX_3.4.32' not found (required by /cache/cpu_adam.so)"

The CUDA toolkit does not match torch:
  - "CUDAMismatchException: >- DeepSpeed Op Builder: Installed CUDA version 11.8 does not match the version torch was compiled with 12.1, unable to compile\nAttributeError: 'DeepSpeedCPUAdam' object has no attribute 'ds_opt_adam'"
  - "The detected CUDA version (12.4) mismatches the version that was used to compile\nPyTorch (11.8)."
  - "RuntimeError: ('The detected CUDA version (%s) mismatches the version that was used to compilePyTorch (%s).', '12.4', '13.0')"
  - "RuntimeError: Cuda extensions are being compiled with a version of Cuda that does not match the version used"
The CUDA toolkit is missing or incomplete:
  - "MissingCUDAException: CUDA_HOME does not exist, unable to compile CUDA op(s)"
  - "OSError: CUDA_HOME environment variable is not set. Please set it to your CUDA install root."
  - "FileNotFoundError: [Errno 2] No such file or directory: '/usr/local/cuda/bin/nvcc'"
  - "/bin/sh: 1: /cuda/bin/nvcc: not found"
  - "context.h:9:10: fatal error: cuda_runtime_api.h: No such file or directory\nninja: build stopped: subcommand failed."
  - "FAILED: cpu_adam.so\n/usr/bin/ld: cannot find -lcurand\nRuntimeError: Error building extension 'cpu_adam'"
The CUDA toolkit does not know this GPU:
  - "nvcc fatal   : Unsupported gpu architecture 'compute_90'"
  - "ValueError: Unknown CUDA arch (12.0) or GPU not supported"
  - "ptxas fatal   : Value 'sm_120' is not defined for option 'gpu-name'"
The C++ compiler's version does not fit:
  - "#error -- unsupported GNU version! gcc versions later than 11 are not supported!"
  - "#error -- unsupported pgc++ configuration! Unsupported NVHPC compiler found."
  - "nvcc fatal   : No supported gcc/g++ host compiler found."
  - "#error \"You're trying to build PyTorch with a too old version of GCC. We need GCC 9 or later.\""
  - "RuntimeError: The current installed version of g++ (13.2.0) is greater than the maximum required version by CUDA 11.8."
  - "#error C++17 or later compatible compiler is required to use PyTorch."
  - "c++: error: unrecognized command line option ‘-std=c++17’"
  - "std_function.h:435:145: error: parameter packs not expanded with ‘...’:"
A build tool is missing:
  - "RuntimeError: Ninja is required to load C++ extensions"
  - "RuntimeError: Unable to JIT load the fused_adam op due to ninja not being installed."
  - "main.c:5:10: fatal error: Python.h: No such file or directory"
  - "RuntimeError: Failed to find C compiler. Please specify via CC environment variable."
  - "InvalidCxxCompiler: No working C++ compiler found in torch._inductor.config.cpp.cxx: (None, 'g++')"
  - "subprocess.CalledProcessError: Command '['which', 'c++']' returned non-zero exit status 1."
  - "gcc: fatal error: cannot execute ‘cc1plus’: execvp: No such file or directory"
DeepSpeed cannot build one of its ops on this system:
  - "RuntimeError: Unable to JIT load the async_io op due to it not being compatible due to hardware/software issue."
  - "AssertionError: Unable to pre-compile sparse_attn"
DeepSpeed is older than torch:
  - "ImportError: cannot import name 'log' from 'torch.distributed.elastic.agent.server.api'"
  - "ModuleNotFoundError: No module named 'torch._six'"
A package needs another version of torch:
  - "AttributeError: module 'torch' has no attribute 'float8_e4m3fn'"
  - "AttributeError: module 'torch.library' has no attribute 'register_fake'"
Torch is not installed where it is needed:
  - "Getting requirements to build wheel did not run successfully.\nModuleNotFoundError: No module named 'torch'"
  - "AssertionError: Unable to pre-compile ops without torch installed."
pip could not build a package:
  - "python setup.py egg_info did not run successfully."
  - "ERROR: Failed building wheel for deepspeed"
  - "Failed to build `deepspeed`\nThe build backend returned an error"
An extension failed to build:
  - "RuntimeError: Error building extension 'fused_adam'"
  - "RuntimeError: Error compiling objects for extension"
  - "ninja: build stopped: subcommand failed."
  - "error: command '/opt/cuda/bin/nvcc' failed with exit status 1\nFailed building wheel for deepspeed"
  - "subprocess.CalledProcessError: Command '['ninja', '-v']' returned non-zero exit status 1."
  - "AttributeError: 'DeepSpeedCPUAdam' object has no attribute 'ds_opt_adam'"
  - "ImportError: /u/.cache/torch_extensions/py311_cu124/cpu_adam/cpu_adam.so: cannot open shared object file"

Shared memory is too small:
  - "misc/shmutils.cc:87 NCCL WARN Error: failed to extend /dev/shm/nccl-a1B2c3 to 4194660 bytes, error: No space left on device (28)"
  - "include/shm.h:28 NCCL WARN Call to posix_fallocate failed : No space left on device"
  - "ncclSystemError: System call failed.\nLast error:\nError while creating shared memory segment nccl-shm-send-1-0-1-2 (size 4104)"
  - "ERROR: Unexpected bus error encountered in worker. This might be caused by insufficient shared memory (shm)."
  - "It is possible that dataloader's workers are out of shared memory."
  - "RuntimeError: DataLoader worker (pid 12) is killed by signal: Bus error."
  - "RuntimeError: unable to write to file </torch_12_345_0>: No space left on device (28)"
  - "RuntimeError: unable to allocate shared memory(shm) for file </torch_12_345_0>: No space left on device (28)"
  - "    sl = self._semlock = _multiprocessing.SemLock(\n                         ^^^^^^^^^^^^^^^^^^^^^^^^^\nOSError: [Errno 28] No space left on device"
  - "OSError: [Errno 28] No space left on device: '/dev/shm/batch'"
A rank cannot open another's shared memory:
  - "NCCL WARN Error while attaching to shared memory segment /dev/shm/nccl-a1B2c3 (size 4096)"
  - "NCCL WARN unlink shared memory /dev/shm/nccl-a1B2c3 failed, error: No such file or directory"
A process got a bus error:
  - "run.sh: line 3:    41 Bus error               (core dumped) python main.py"
  - "Caught signal 7 (Bus error: nonexistent physical address)"
  - "Fatal Python error: Bus error"
  - "traceback : Signal 7 (SIGBUS) received by PID 41"
  - "ProcessExitedException: process 1 terminated with signal SIGBUS"
  - "failed (exitcode: -7) local_rank: 0 (pid: 41)"
  - "['python', 'main.py'] exits with return code = -7"
The disk is full:
  - "OSError: [Errno 28] No space left on device: 'out/model.safetensors'"
  - "OSError: [Errno 122] Disk quota exceeded"
  - "Cannot write out/a: the disk is full."
  - "OSError: [WinError 112] There is not enough space on the disk"
  - "RuntimeError: [enforce fail at inline_container.cc:778] . PytorchStreamWriter failed writing file data/3: file write failed"
A GPU ran out of memory:
  - "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
  - "torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB."
  - "RuntimeError: cuda runtime error (2) : out of memory"
  - "include/alloc.h:99 NCCL WARN Cuda failure 2 'out of memory'\nncclUnhandledCudaError: Call to CUDA function failed."
  - "torch.OutOfMemoryError: Allocation on device"
  - "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"
The host ran out of memory:
  - "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0."
  - "Reason:       OOMKilled"
  - "Out of memory: Killed process 41 (python)"
  - "RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to allocate 1024 bytes."
  - "OSError: [Errno 12] Cannot allocate memory"
  - "OSError: [WinError 1455] The paging file is too small for this operation to complete."
A data loader's worker died:
  - "RuntimeError: DataLoader worker (pid(s) 41, 42) exited unexpectedly"
  - "RuntimeError: DataLoader worker (pid 41) is killed by signal: Aborted."
A process was killed:
  - "failed (exitcode: -9) local_rank: 0 (pid: 41)"
  - "traceback : Signal 9 (SIGKILL) received by PID 41"
  - "CalledProcessError: Command '['python']' died with <Signals.SIGKILL: 9>."
  - "ProcessExitedException: process 1 terminated with signal SIGKILL"
  - "['python', 'main.py'] exits with return code = -9"
  - "RuntimeError: DataLoader worker (pid 12) is killed by signal: Killed."
  - "mpirun noticed that process rank 1 with PID 0 on node b exited on signal 9 (Killed)."
A process has too many open files:
  - "OSError: [Errno 24] Too many open files"
  - "RuntimeError: received 0 items of ancdata"

Some parameters got no gradient under DDP:
  - "RuntimeError: Expected to have finished reduction in the prior iteration before starting a new one."
  - "Parameter indices which did not receive grad for rank 1: 4 5"
A parameter got two gradients in one step under DDP:
  - "RuntimeError: Expected to mark a variable ready only once."
  - "Parameter at index 3 with name proj.weight has been marked as ready twice."
The ranks have different models:
  - "RuntimeError: DDP expects same model across all ranks, but Rank 0 has 12 params, while rank 1 has inconsistent 10 params."
  - "RuntimeError: params[0] in this process with sizes [8, 4] appears not to match sizes of the same param in process 0."
DDP's first collective failed:
  - "RuntimeError: DDP expects same model across all ranks, but Rank 0 has 12 params, while rank 1 has inconsistent 0 params."
The script uses the model through DDP's wrapper:
  - "AttributeError: 'DistributedDataParallel' object has no attribute 'config'"
Tensors are on different devices:
  - "RuntimeError: Expected all tensors to be on the same device, but found at least two devices, cuda:1 and cuda:0!"
  - "RuntimeError: Expected tensor for argument #1 'input' to have the same device as tensor for argument #2 'weight'"
A model was sharded by ZeRO-3 but runs outside it:
  - "RuntimeError: 'weight' must be 2-D"
The ranks ran different collectives:
  - "RuntimeError: Detected mismatch between collectives on ranks. Rank 0 is running collective: CollectiveFingerPrint("
  - |
    [Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=90, OpType=BROADCAST, NumelIn=64, NumelOut=64, Timeout(ms)=600000)
    [Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=90, OpType=ALLREDUCE, NumelIn=512, NumelOut=512, Timeout(ms)=600000)

The script was started without its launcher:
  - "ValueError: Error initializing torch.distributed using env:// rendezvous: environment variable RANK expected, but not set"
  - "KeyError: 'LOCAL_RANK'"
  - "    raise KeyError(key) from None\nKeyError: 'RANK'"
  - "ValueError: Default process group has not been initialized, please make sure to call init_process_group."
The script does not take the launcher's rank flag:
  - "main.py: error: unrecognized arguments: --local-rank=0"
The port is taken:
  - "port: 29500, useIpv6: false, code: -98, name: EADDRINUSE, message: address already in use"
  - "RuntimeError: Address already in use"
  - "RuntimeError: The server socket has failed to listen on any local network address. The server socket has failed to bind to [::]:29500 (errno: 98 - Address already in use)."
  - "ConnectionError: Tried to launch distributed communication on port `29500`, but another process is utilizing it."
A node never arrived:
  - "DistStoreError: Timed out after 901 seconds waiting for clients. 1/2 clients joined."
  - "TimeoutError: The client socket has timed out after 900s while trying to connect to (a, 29500)."
  - "torch.distributed.elastic.rendezvous.api.RendezvousTimeoutError"
  - "RuntimeError: Timed out initializing process group in store based barrier on rank: 0"
  - "RuntimeError: connect() timed out."
Two ranks share a GPU:
  - "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.\nLast error:\nDuplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000"
  - "NCCL WARN Multiple Ranks are using the same GPU/Partition."

The network interface does not exist:
  - "ncclInternalError: Internal check failed.\nLast error:\nBootstrap : no socket interface found"
  - "NCCL WARN NET/Socket : No usable listening interface found"
  - "RuntimeError: [enforce fail at device.cc:83] ifa != nullptr. Unable to find address for: eth0"
The ranks chose the wrong network interface:
  - "RuntimeError: Gloo connectFullMesh failed with [pair.cc:144] no error"
  - "NCCL WARN Net : Connect to 172.17.0.1<40001> failed : Connection refused"
  - "NCCL WARN socketStartConnect: Connect to fe80::1%veth0<40001> failed : Software caused connection abort"
  - "NCCL WARN socketPollConnect: Connect to 172.17.0.1<40001> returned 113(No route to host) errno 115(Operation now in progress)"
  - "NCCL WARN socketPollConnect: connect to 172.17.0.1<40001> returned Connection refused, exceeded error retry count after 35 attempts"
  - "NCCL WARN socketStartConnect: exceeded retries (20000)"
NCCL cannot read the host's network adapters:
  - "NCCL version 2.18.5\nncclInternalError: Internal check failed.\nAttribute busid of node nic not found"
The hosts have different NCCL versions:
  - "NCCL WARN Mismatched NCCL version detected : rank 8 version 22705 rank 0 version 22602"
  - "NCCL WARN NCCL version mismatch with remote peer 10.0.0.2<28028>"
RTX 40 cards with an old driver:
  - "NotImplementedError: Using RTX 4000 series doesn't support faster communication broadband via P2P or IB."
  - "NotImplementedError: Using RTX 3090 or 4000 series doesn't support faster communication broadband via P2P or IB."
The GPUs have no direct link:
  - "transport/p2p.cc:275 NCCL WARN Cuda failure 217 'peer access is not supported between these two devices'"
NVLink SHARP does not work:
  - "NCCL WARN Failed to bind NVLink SHARP (NVLS) Multicast memory of size 2097152 : CUDA error 1 'invalid argument'."
  - "transport/nvls.cc:158 NCCL WARN Cuda failure 1 'invalid argument'"
InfiniBand cannot lock its buffers:
  - "NCCL WARN Call to ibv_reg_mr failed"
  - "NCCL WARN Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory"
  - "NCCL WARN Call to ibv_create_qp failed"
RoCE has the wrong address:
  - "NCCL WARN Call to ibv_modify_qp failed with error Invalid argument"
  - "NCCL WARN Call to ibv_modify_qp failed with 22 Invalid argument, on dev mlx5_0:1"
InfiniBand or RoCE does not work:
  - "NCCL WARN NET/IB : Got completion with error 12, opcode 0, len 0, vendor err 129"
  - "NCCL WARN NET/IB: Got completion from peer 10.0.0.2<40001> with status=12 opcode=0 len=0 vendor err 129 (Recv)"
  - "NCCL WARN Call to ibv_reg_mr failed with error Bad address"
NCCL failed without saying why:
  - "RuntimeError: NCCL error in: ProcessGroupNCCL.cpp:825, unhandled system error, NCCL version 2.7.8"
  - "ncclUnhandledCudaError: Call to CUDA function failed."
  - "ncclInvalidUsage: This usually reflects invalid usage of NCCL library."
  - "RuntimeError: NCCL Error 3: internal error"

The ranks timed out while one of them was preprocessing:
  - "Map:  12%|█▏   | 290/2365 [09:51<1:10:36]\r[Rank 2] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=2, OpType=ALLREDUCE, NumelIn=1, NumelOut=1, Timeout(ms)=600000)"
  - "100%|██| 90/90\ncaching latents...\n  0%|  | 0/90\r 40%|█ | 36/90 [30:01<45:00][Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=4, OpType=ALLREDUCE, Timeout(ms)=1800000)"
  - "Map (num_proc=8):  40%|█ | 36/90\nRuntimeError: Timed out waiting 1800000ms for recv operation to complete"
  - "Tokenizing:  40%|█ | 36/90\nDistBackendError: [1] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via c10d key-value store"
The ranks timed out at a barrier:
  - "Map:  50%|█ | 45/90\rMap: 100%|██| 90/90\n[Rank 2] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=900, OpType=ALLREDUCE, NumelIn=1, NumelOut=1, Timeout(ms)=600000)"
  - "RuntimeError: [Rank 0]: Ranks 1 failed to pass monitoredBarrier in 60000 ms"
A send or receive between two GPUs hung:
  - "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=SEND, NumelIn=4096, NumelOut=4096, Timeout(ms)=600000)"
  - "File \"distributed_c10d.py\", line 2370, in batch_isend_irecv\nDistBackendError: [1] is setting up NCCL communicator and retrieving ncclUniqueId from [0]"
A collective timed out:
  - "Map:  50%|█ | 45/90\rsteps:  3%| | 3/90 loss=0.1\n[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=70, OpType=ALLREDUCE, Timeout(ms)=1800000)"
  - |
    [Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=90, OpType=ALLREDUCE, NumelIn=512, NumelOut=512, Timeout(ms)=600000)
    [Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=90, OpType=ALLREDUCE, NumelIn=512, NumelOut=512, Timeout(ms)=600000)
    [Rank 2] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=91, OpType=BROADCAST, NumelIn=64, NumelOut=64, Timeout(ms)=600000)
  - "[PG 0 Rank 2] Timeout at NCCL work: 14, last enqueued NCCL work: 14, last completed NCCL work: 13."
  - "[E ProcessGroupNCCL.cpp:455] Some NCCL operations have failed or timed out."
  - "RuntimeError: Timed out waiting 1800000ms for send operation to complete"
  - "DistBackendError: [1] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via c10d key-value store"
SteadyTune named the rank that stopped:
  - "Rank 3 on b died while training at step 7."
  - "Ranks 2, 3 on gpu-2.cluster.local; 4 on c went silent for 60 s while saving."
  - "Rank 0 on a or its launcher died, froze or was cut off from this host while training."
Another rank exited:
  - "RuntimeError: [pair.cc:534] Connection closed by peer [10.0.0.2]:4411"
  - "ncclSystemError: System call failed.\nLast error:\nNet : Connection closed by remote peer b<40001>"
  - "RuntimeError: [pair.cc:525] Read error [10.0.0.2]:4411: Connection reset by peer"
  - "torch.distributed.DistNetworkError: Failed to recv, got 0 bytes."
  - "ncclRemoteError: A call failed possibly due to a network error or a remote process exited prematurely."
