# The order of this file means nothing: `level` decides between symptoms (see symptoms.py). Patterns ignore case and
# white space, and `…` skips up to 200 characters. Begin each with literal text, which is what keeps a search fast.
Drivers and GPUs:
  - title: The NVIDIA driver is too old for this torch
    level: cause
    shows: "`The NVIDIA driver on your system is too old`, or `CUDA driver version is insufficient`"
    wordings:
      - 'NVIDIA driver on your system is too old( \(found version \d+\))?'
      - 'CUDA driver version is insufficient'
      - 'cudaErrorInsufficientDriver'
      - 'provided PTX was compiled with an unsupported toolchain'
      - 'API call is not supported in the installed CUDA driver'
    cause: >-
      Torch, or a library beside it, was built for a newer CUDA than the driver supports. CUDA 12 needs driver 525 or
      later, and CUDA 13 needs 580.
    remedy: >-
      Upgrade the host's driver, or install a torch built for a CUDA no newer than the one that `nvidia-smi` shows.
      Installing a CUDA toolkit does not help.

  - title: The driver's libraries do not match its kernel module
    level: cause
    shows: "`Driver/library version mismatch`, or CUDA's `Error 803` or `Error 804`"
    wordings:
      - 'Driver/library version mismatch'
      - 'NVML_?Error_LibRmVersionMismatch'
      - 'unsupported display driver / cuda driver combination'
      - 'forward compatibility was attempted on non supported HW'
    cause: >-
      The driver was upgraded while its old kernel module stayed loaded, or a container loads its own libcuda from
      /usr/local/cuda/compat in place of the host's.
    remedy: >-
      If `nvidia-smi` fails on the host, reboot it. Otherwise take the compat folder out of the image and out of
      LD_LIBRARY_PATH.

  - title: The NVSwitch fabric is not ready
    level: cause
    shows: "`Error 802: system not yet initialized`"
    wordings: ['system not yet initialized']
    cause: On a host with NVSwitches, CUDA starts only once Fabric Manager runs, in the same version as the driver.
    remedy: Install that version on the host, and run `systemctl restart nvidia-fabricmanager`.

  - title: There is no NVIDIA driver
    level: cause
    shows: "`Found no NVIDIA driver on your system`, or `libcuda.so.1: cannot open shared object file`"
    wordings:
      - 'Found no NVIDIA driver on your system'
      - 'NVIDIA-SMI has failed because it couldn.?t communicate with the NVIDIA driver'
      - 'NVIDIA Driver was not detected'
      - 'Error:(?<!dlerror:) libcuda\.so\.1: cannot open shared object file'
      - 'Failed to open libnvidia-ml\.so'
    cause: The driver is not installed or not loaded, as after a kernel upgrade, or the container was given no GPU.
    remedy: >-
      Make `nvidia-smi` work on the host. Start a container with `--gpus all`, which needs the NVIDIA Container Toolkit.

  - title: Torch can use no GPU
    level: error
    shows: "`No CUDA GPUs are available`, `CUDA unknown error` or `no GPUs found`"
    wordings:
      - 'No CUDA GPUs are available'
      - 'no CUDA-capable(?<!NO_DEVICE: no CUDA-capable) device is detected'
      - 'CUDA unknown error'
      - 'cuda runtime error \((30|999)\) : unknown error'
      - 'CUDA driver initialization failed'
      - 'Unexpected error from cudaGetDeviceCount'
      - 'ProcessGroupNCCL is only supported with GPUs'
      - 'CUDA-capable device.{1,3} (is/)?are busy or unavailable'
      - 'deserialize object on a CUDA device but torch\.cuda\.is_available\(\) is False'
    warnings: ['Warning: Can.?t initialize NVML']
    cause: The job was given no GPU, CUDA_VISIBLE_DEVICES hides them, another process holds them, or the driver is stuck.
    remedy: >-
      In the job's own environment, check `nvidia-smi` and CUDA_VISIBLE_DEVICES. Ask for GPUs (`--gpus all`,
      `--gres=gpu:N`). If they are listed and idle, run `rmmod nvidia_uvm && modprobe nvidia_uvm` as root, or reboot.

  - title: A rank asked for a GPU that its host does not have
    level: cause
    shows: "`Invalid device id` or `invalid device ordinal`"
    wordings:
      - 'Invalid device id'
      - 'invalid device ordinal'
      - 'device >= 0 && device < num_gpus'
    cause: >-
      If only the second and later nodes fail, the global rank was used as a device index. Otherwise the host shows
      fewer GPUs than it has ranks, such as 7 of 8.
    remedy: >-
      Take the device from the local rank (LOCAL_RANK), and compare `nvidia-smi -L` and CUDA_VISIBLE_DEVICES on every
      host.

  - title: A GPU has failed
    level: cause
    shows: "`uncorrectable ECC error` or `fallen off the bus`"
    wordings:
      - 'uncorrectable (ECC|NVLink) error'
      - 'fallen off the bus'
      - 'Unable to determine the device handle for GPU'
    cause: This is a hardware fault.
    remedy: Look for `Xid` in the host's `dmesg`, and reboot or replace the host.

  - title: A GPU kernel failed
    level: operation
    shows: "`an illegal memory access was encountered`, `device-side assert triggered` or `unspecified launch failure`"
    wordings:
      - 'an illegal (memory access|instruction) was encountered'
      - 'device-side assert triggered'
      - 'unspecified launch failure'
    cause: >-
      An index is out of range, a kernel has a bug, or the GPU is faulty. Kernels run behind the host, so the traceback
      may show a later line.
    remedy: >-
      Run again with CUDA_LAUNCH_BLOCKING=1 to find the operation. If it differs each time and the GPU does not, look
      for `Xid` in `dmesg`.

  - title: cuDNN's attention kernel does not work here
    level: cause
    shows: "`cuDNN Frontend error`"
    wordings: ['Error: cuDNN Frontend error']
    cause: Torch chose cuDNN for attention, as 2.5.0 did by default on recent GPUs, and it has no plan for these inputs.
    remedy: >-
      Upgrade torch, or call `torch.backends.cuda.enable_cudnn_sdp(False)`. In SteadyTune, set `train.attention` to
      `efficient`.

  - title: cuDNN or cuBLAS failed
    level: operation
    shows: "`cuDNN error: CUDNN_STATUS_…`, `CUBLAS_STATUS_…` or `unable to find an engine`"
    wordings:
      - 'Error: cuDNN error: CUDNN_STATUS_'
      - 'CUDA error: CUBLAS_STATUS_'
      - 'was unable to find an engine to execute this computation'
      - 'Unable to find a valid cuDNN algorithm'
    cause: >-
      The GPU is nearly full, the library that was loaded is not torch's own, or an earlier kernel failed unnoticed.
    remedy: >-
      Try a smaller micro-batch, then with LD_LIBRARY_PATH unset, then with CUDA_LAUNCH_BLOCKING=1 to see the first
      failure.

Wheels:
  - title: This build has no kernels for the GPU
    level: cause
    shows: "`no kernel image is available`, or `is not compatible with the current PyTorch installation`"
    wordings:
      - 'no kernel image is available'
      - 'CUDA capability sm_\d+ is not compatible with the current PyTorch'
      - 'PyTorch no longer supports this GPU'
      - 'Minimum and Maximum cuda capability supported by this version of PyTorch'
      - 'list shows the CCs this version of PyTorch was built for'
    cause: >-
      The GPU is newer or older than those that torch, or an extension such as xformers, was compiled for. RTX 50 and
      B200 cards need a build for CUDA 12.8 or later. V100 and older cards are not in builds for CUDA 13.
    remedy: >-
      Install a torch whose `torch.cuda.get_arch_list()` covers `torch.cuda.get_device_capability()`, such as one for
      CUDA 12.6 on a V100. Then reinstall the extensions.

  - title: This torch was built without CUDA
    level: cause
    shows: "`Torch not compiled with CUDA enabled`"
    wordings:
      - 'Torch not compiled with CUDA enabled'
      - 'PyTorch was compiled without CUDA support'
      - 'module .?torch\._C.? has no attribute .?_cuda_'
      - 'with CUDA \d+ \(you have [\d.]{3,9}\+cpu\)'
    cause: The wheel is for CPUs only, as pip's default is on Windows and macOS.
    remedy: Uninstall torch and install a CUDA build, for which `torch.version.cuda` is not None.

  - title: This torch was built without NCCL or libuv
    level: cause
    shows: "`Distributed package doesn't have NCCL built in`, or `without libuv support`"
    wordings:
      - 'Distributed package doesn.?t have NCCL built in'
      - 'use_libuv was requested but PyTorch was buil[dt] without libuv support'
    cause: Only the CUDA builds for Linux have NCCL, and those for Windows may lack libuv too.
    remedy: >-
      Use a CUDA build on Linux or WSL 2, or start one process. On Windows, several need the gloo backend and
      USE_LIBUV=0.

  - title: An extension was built for another torch
    level: cause
    shows: "`undefined symbol: _ZN3c10…`, or `operator torchvision::nms does not exist`"
    wordings:
      # Torchvision's warning about its image reader is harmless, and ends with a quote or with "If you".
      - 'undefined symbol: _ZNK?(2at|3c10|5torch|6caffe2)(?!\w{0,300}.?(If you don.?t plan|warn\())\w{0,60}'
      - 'operator torchvision::nms does not exist'
      - 'Could not find the operator torchvision::nms'
      - 'Couldn.?t load custom C\+\+ ops'
      - 'PyTorch and torch(vision|audio) were compiled with different CUDA'
      - 'xFormers wasn.?t buil[dt] with CUDA support'
      - 'DeepSpeed ops were compiled and installed with a different version'
    cause: >-
      Torchvision, xformers, flash-attn and DeepSpeed's ops each work only with the torch and CUDA that they were
      compiled against.
    remedy: >-
      Install the build of that package that matches `torch.__version__`, or uninstall it if it is not needed. Delete
      ~/.cache/torch_extensions for one that is compiled on first use.

  - title: A package needs another version of torch
    level: error
    shows: "`module 'torch' has no attribute`"
    wordings: ['AttributeError: module .?torch(\.(amp|compiler|library|nn|utils)[\w.]{0,20})?.? has no attribute']
    cause: >-
      The package in the traceback uses a name that this torch lacks, most often because torch is older. A file or folder
      of your own that is named `torch` has the same effect.
    remedy: Upgrade torch, or install the release of that package that was made for `torch.__version__`.

  - title: Torch loaded another installation's CUDA libraries
    level: cause
    shows: "`undefined symbol: __nvJitLink…` or `nccl…`, or `cuDNN version incompatibility`"
    wordings:
      - 'undefined symbol: _{0,2}(nvJitLink|nccl|cublas|cudnn|cuda|cupti|cusparse)\w{0,40}'
      - 'undefined symbol: \w{1,200}, version lib(cu|nv)\w{1,30}'
      - 'symbol \w{1,100},? version lib(cu|nv)[\w.]{1,30} not defined in file'
      - 'cuDNN version incompatibility'
    cause: >-
      Torch's wheels bring their own CUDA libraries, cuDNN and NCCL. An older copy came first on LD_LIBRARY_PATH, or
      another package replaced one.
    remedy: Run with LD_LIBRARY_PATH unset. If that does not help, install torch into a new virtual environment.

  - title: A CUDA library is missing
    level: error
    shows: "`ImportError: libcudnn.so.9: cannot open shared object file`"
    wordings:
      # TensorFlow, which TensorBoard loads, reports a `dlerror` for libraries that torch does not need.
      - 'Error:(?<!dlerror:) lib(cu|nccl|nv|torch_cuda|c10_cuda)\w{0,20}\.so[.\d]{0,10}: cannot open shared object file'
      - 'Could not load library libcudnn\w{0,20}'
      - 'libcu\w{1,12}\.so[^/]{0,12} not found in the system path'
    cause: >-
      A package was built for another CUDA than torch, as the number after `.so` shows, or torch's `nvidia-*` packages
      are incomplete.
    remedy: Install torch and its extensions for one CUDA version, into a new virtual environment.

  - title: Torch's installation is damaged
    level: operation
    shows: "An `ImportError` right after `from torch._C import *`"
    wordings: ['from torch\._C import \* … ImportError']
    cause: Its files are incomplete or from two versions, as after mixing pip and conda, or a library it needs is missing.
    remedy: Install torch into a new virtual environment, and run with LD_LIBRARY_PATH unset.

  - title: Windows cannot load one of a package's libraries
    level: error
    shows: "`[WinError 126] … Error loading`, or `DLL load failed while importing`"
    wordings: ['\[WinError (126|127|1114)\] … Error loading']
    warnings: ['DLL load failed while importing']
    cause: The Visual C++ runtime is missing or old, or the package was built for another torch or CUDA.
    remedy: Install the current Visual C++ Redistributable, then torch and its extensions into a new virtual environment.

  - title: A process crashed in native code
    level: operation
    shows: "`Segmentation fault`, `Signal 11 (SIGSEGV)` or exit code -11"
    wordings:
      - 'Segmentation fault (\(core dumped\)|: address not mapped|: invalid permissions)'
      - 'Fatal Python error: Segmentation fault'
      - 'SIGSEGV(\)|: 11)'
      - 'signal SIGSEGV'
      - 'exit code ?: -11(?!\d)'
      - 'return code =? -11(?!\d)'
    cause: Most often a compiled package that does not fit this torch, or a CUDA library or NCCL from elsewhere.
    remedy: >-
      Run again with PYTHONFAULTHANDLER=1 to see which package it is, and with LD_LIBRARY_PATH unset. Reinstall that
      package for this torch.

  - title: bitsandbytes has no library for this CUDA
    level: operation
    shows: "`CUDA Setup failed despite GPU being available`"
    wordings:
      - 'CUDA Setup failed despite (GPU|CUDA) being available'
      - 'libbitsandbytes_cpu\.so: undefined symbol'
    cause: Its version is older than torch's CUDA, or it cannot find the CUDA runtime.
    remedy: Run `pip install -U bitsandbytes`, and check it with `python -m bitsandbytes`.

  - title: A package was built for another NumPy
    level: cause
    shows: "`Numpy is not available`, or `numpy.dtype size changed`"
    wordings:
      - 'Error: Numpy is not available'
      - 'Error: numpy\.dtype size changed'
      - 'Error: numpy\.core\.multiarray failed to import'
    cause: Packages that were compiled against NumPy 1, such as torch before 2.3, do not work with NumPy 2.
    remedy: Upgrade the package in the traceback. For a trainer that needs the old one, run `pip install "numpy<2"`.

  - title: The system's C or C++ library is too old
    level: cause
    shows: "`GLIBCXX_3.4.30' not found`, or `GLIBC_2.32' not found`"
    wordings: ['version .?(GLIBCXX|CXXABI|GLIBC)_[\d.]{3,9}.? not found']
    cause: The package was compiled against a newer libstdc++ or glibc than the one loaded, which is often conda's own.
    remedy: >-
      For GLIBCXX or CXXABI under conda, run `conda install -c conda-forge libstdcxx-ng`. Otherwise use a newer system
      image, or build the package on this one.

Building DeepSpeed's ops and other extensions:
  - title: The CUDA toolkit does not match torch
    level: cause
    shows: "`Installed CUDA version … does not match the version torch was compiled with`"
    wordings:
      - 'Installed CUDA version [\d.]{1,8} does not match the version torch was compiled with [\d.]{1,8}(?=, unable)'
      - 'detected CUDA version \([^)]{1,8}\) mismatches the version that was used to compile'
      - 'Cuda extensions are being compiled with a version of Cuda that does not match'
    cause: Extensions are compiled with the system's `nvcc`, which is of another CUDA version than torch.
    remedy: >-
      Install the toolkit that `torch.version.cuda` names and point CUDA_HOME at it, or install a torch built for the
      version of `nvcc --version`. An older DeepSpeed refuses a minor difference too, unless DS_SKIP_CUDA_CHECK=1 is set.

  - title: The CUDA toolkit is missing or incomplete
    level: cause
    shows: "`CUDA_HOME does not exist`, `cuda_runtime.h: No such file` or `cannot find -lcurand`"
    wordings:
      - 'CUDA_HOME does not exist'
      - 'CUDA_HOME environment variable is not set'
      - 'No such file or directory: .?[\w/.:-]{0,120}?nvcc'
      - 'nvcc: (command )?not found'
      - 'fatal error: (cu|nv/|thrust/)[\w/]{1,30}(\.h)?: No such file'
      - 'can not find -lcu(rand|dart|blas)'
    cause: Torch's wheels hold CUDA's runtime, but compiling needs a whole toolkit, with `nvcc`, headers and libraries.
    remedy: >-
      Install the toolkit that `torch.version.cuda` names, or use a `devel` image, and point CUDA_HOME at it. If the
      linker still misses a library, add its folder to LIBRARY_PATH; under conda that is $CONDA_PREFIX/lib.

  - title: The CUDA toolkit does not know this GPU
    level: cause
    shows: "`nvcc fatal : Unsupported gpu architecture`, or `Unknown CUDA arch`"
    wordings:
      - 'Unsupported gpu architecture( .?compute_\d+.?)?'
      - 'Unknown CUDA arch \('
      - 'is not defined for option .?gpu-(name|architecture)'
    cause: >-
      The compiler is older than the GPU, or has dropped it. `compute_86` needs CUDA 11.1, `compute_89` and `compute_90`
      11.8, and `compute_120` 12.8.
    remedy: >-
      Use a toolkit and a torch that support the GPU, and point CUDA_HOME at the toolkit. Set TORCH_CUDA_ARCH_LIST to
      your own GPU's capability alone, such as 8.6.

  - title: The C++ compiler's version does not fit
    level: cause
    shows: "`unsupported GNU version`, or `too old version of GCC`"
    wordings:
      - 'unsupported (GNU|clang|Microsoft Visual Studio) version'
      - 'Unsupported NVHPC compiler'
      - 'No supported gcc/g\+\+ host compiler found'
      - 'build PyTorch with a too old version of GCC'
      - 'than the (minimum|maximum) required version by CUDA'
      - 'C\+\+\d\d or later compatible compiler is required'
      - 'unrecognized command.?line option .?-std=c\+\+\d\d'
      - 'parameter packs not expanded with'
    cause: Each CUDA toolkit accepts a range of GCC versions, and torch's headers need a recent one.
    remedy: >-
      Install a GCC in the range that the message or the toolkit's guide gives, and select it, as with
      `CC=gcc-12 CXX=g++-12`.

  - title: A build tool is missing
    level: cause
    shows: "`Ninja is required to load C++ extensions`, `Python.h: No such file` or `Failed to find C compiler`"
    wordings:
      - 'Ninja is required to load C\+\+ extensions'
      - 'due to ninja not being installed'
      - 'Python\.h: No such file'
      - 'Failed to find C compiler'
      - 'No working C\+\+ compiler found'
      - 'Command .?\[.?(which|where).?, .?(c\+\+|cl).?\].? returned non-zero'
      - 'exec(ute)? .?cc1plus'
    cause: DeepSpeed's ops, Triton and `torch.compile` compile code on first use.
    remedy: >-
      Install a compiler and Python's headers (`apt install build-essential python3-dev`, for your Python's version), and
      `pip install ninja`. Activate the environment, so that `ninja` is on PATH.

  - title: DeepSpeed cannot build one of its ops on this system
    level: error
    shows: "`Unable to JIT load the async_io op due to it not being compatible`"
    wordings:
      - 'Unable to JIT load the \w{1,30} op due to it not being compatible'
      - 'Unable to pre-compile \w{1,16}'
    cause: The op needs something that is missing. For `async_io`, which NVMe offload uses, that is libaio.
    remedy: >-
      `ds_report` says what each op lacks; libaio comes with `apt install libaio-dev`. Install DeepSpeed with
      DS_BUILD_OPS=0, so that only the ops in use are built.

  - title: DeepSpeed is older than torch
    level: cause
    shows: "`cannot import name 'log' from 'torch.distributed.elastic…`, or `No module named 'torch._six'`"
    wordings:
      - 'cannot import name .?(log|_get_socket_with_port).? from .?torch\.distributed\.elastic'
      - 'No module named .?torch\._six'
    cause: DeepSpeed, or the package in the traceback, imports a private name that torch has removed.
    remedy: Run `pip install -U deepspeed`, or upgrade that package.

  - title: Torch is not installed where it is needed
    level: cause
    shows: "`No module named 'torch'`, also while pip builds a package"
    wordings:
      - 'No module named .{1,2}torch\\?[''"]'
      - 'Unable to pre-compile ops without torch'
    cause: The wrong environment is active, or pip builds the package in an isolated one, which has no torch.
    remedy: Activate the environment and install torch first. Then install the package with `--no-build-isolation`.

  - title: pip could not build a package
    level: hint
    shows: "`did not run successfully`, or `Failed building wheel for`"
    wordings:
      - '(?:wheel|egg_info|\.toml\)) did not run successfully'
      - 'Failed building wheel for'
      - 'The build backend returned an error'
    cause: There is no wheel for this Python, system and torch, and building from source failed. The reason is further up.
    remedy: >-
      Choose a version that has a wheel, or install torch and the CUDA toolkit and pass `--no-build-isolation`. For
      DeepSpeed, set DS_BUILD_OPS=0; on Windows, use WSL 2.

  - title: An extension failed to build
    level: operation
    shows: "`Error building extension`, or `'DeepSpeedCPUAdam' object has no attribute 'ds_opt_adam'`"
    wordings:
      - 'Error building extension( .?(cpu|fused)_adam.?)?'
      - 'Error compiling objects for extension'
      - 'ninja: build stopped'
      - 'nvcc(\.exe)?.? failed with exit (code|status)'
      - 'Command .?\[.?ninja.?, .?-v.{0,20}?\].? returned non-zero'
      - 'object has no attribute .?ds_opt_adam'
      - 'torch_extensions/[\w/.]{1,60}\.so: cannot open shared object file'
    cause: The compiler's own message is further up, after `FAILED:`. The other ranks only miss the file that it left out.
    remedy: >-
      Delete ~/.cache/torch_extensions, and build in one process to see that message, as with
      `python -c "from deepspeed.ops.op_builder import CPUAdamBuilder; CPUAdamBuilder().load()"`. `ds_report` compares
      the versions.

Memory and disk:
  - title: Shared memory is too small
    level: cause
    shows: "`failed to extend /dev/shm/nccl-`, `posix_fallocate failed`, `out of shared memory` or `unable to write to file </torch_`"
    wordings:
      - 'Error: failed to extend /dev/shm/nccl-'
      - 'Call to posix_fallocate failed'
      - 'Error while creating shared memory segment'
      - 'Unexpected bus error encountered in worker'
      - 'insufficient shared memory \(shm\)'
      - 'workers are out of shared memory'
      - 'DataLoader worker \(pid \d+\) is killed by signal: Bus error'
      - 'unable to (write to|resize) file .{0,4}/torch_\w{0,30}'
      - 'unable to allocate shared memory ?\(shm\)'
      - 'SemLock\( … No space left on device'
      - 'No space left on device: .?/(dev/shm|psm_)'
    cause: >-
      NCCL and data loaders keep buffers in /dev/shm, which has only 64 MB in a container by default. Any message about
      space means that, and not the disk.
    remedy: >-
      Start the container with `--shm-size=8g --ulimit memlock=-1`, or with `--ipc=host`. In Kubernetes, mount an
      `emptyDir` with `medium: Memory` at /dev/shm. On a host, run `mount -o remount,size=8G /dev/shm`. Where you
      cannot, use no data loader workers and set NCCL_SHM_DISABLE=1.

  - title: A rank cannot open another's shared memory
    level: error
    shows: "`Error while attaching to shared memory segment`"
    wordings:
      - 'Error while attaching to shared memory segment'
      - 'WARN unlink shared memory /dev/shm/nccl-\w{1,10} failed'
    cause: The rank that made the segment has exited, or systemd removed it because its user is not logged in.
    remedy: >-
      Look for an earlier error on that host. Under Slurm or mpirun, have `RemoveIPC=no` set in
      /etc/systemd/logind.conf. NCCL_SHM_DISABLE=1 avoids such segments.

  - title: A process got a bus error
    level: error
    shows: "`Bus error`, `Signal 7 (SIGBUS)` or exit code -7"
    wordings:
      - 'Bus error (\(core dumped\)|\(signal 7\)|: nonexistent physical address)'
      - 'Fatal Python error: Bus error'
      - 'SIGBUS(\)|: 7)'
      - 'signal SIGBUS'
      - 'exit code ?: -7(?!\d)'
      - 'return code = -7(?!\d)'
    cause: Most often /dev/shm is full. Otherwise a memory-mapped file was cut short, or its network disk went away.
    remedy: Check `df -h /dev/shm` in the job's container, and start that with `--shm-size=8g` or `--ipc=host`.

  - title: The disk is full
    level: error
    shows: "`No space left on device`"
    wordings:
      - 'No space left on device'
      - 'Disk quota exceeded'
      - 'the disk is full'
      - 'not enough space on the disk'
      - 'PytorchStreamWriter failed writing file'
    cause: Checkpoints, caches or downloads have filled it.
    remedy: >-
      Free some space or keep fewer checkpoints, and run the same command again. `df -h` and `df -i` show which disk it
      is: the output's, the home folder's or /tmp.

  - title: A GPU ran out of memory
    level: cause
    shows: "`CUDA out of memory`"
    wordings:
      - 'CUDA out of memory'
      - 'HIP out of memory'
      - 'CUDA (runtime )?(error|failure)[ :(\d)]{0,6}.?out of memory'
      - 'OutOfMemoryError: Allocation on device'
      - 'CUBLAS_STATUS_ALLOC_FAILED'
    cause: The weights, the optimizer's state and one micro-batch's activations do not fit.
    remedy: >-
      Turn on gradient checkpointing, lower the micro-batch or the resolution, quantise the frozen model, or shard with
      FSDP2 or ZeRO. `steadytune plan --gpu-memory GB` suggests settings. Check with `nvidia-smi` that nothing else is
      on the GPU.

  - title: The host ran out of memory
    level: cause
    shows: "`oom-kill`, or `DefaultCPUAllocator: can't allocate memory`"
    wordings:
      - 'oom[-_]kill(?!_disable)'
      - 'OOMKilled(?!.?: false)'
      - 'Out of memory: Kill(ed)? process'
      - 'DefaultCPUAllocator: (can.?t allocate|not enough) memory'
      - '\[Errno 12\] Cannot allocate memory'
      - 'paging file is too small'
    cause: Often every rank loads the whole model into host memory, or offloading or data loader workers fill it.
    remedy: Give the job more host memory (`--mem` in Slurm), use fewer workers or less offloading, or load with sharding.

  - title: A process was killed
    level: operation
    shows: "`Signal 9 (SIGKILL)`, or exit code -9"
    wordings:
      - 'exit code ?: -9(?!\d)'
      - 'Signal 9 \(SIGKILL\)'
      - 'Signals\.SIGKILL: 9'
      - 'terminated with signal SIGKILL'
      - 'return code = -9(?!\d)'
      - 'is killed by signal: Killed'
      - 'exited on signal 9 \(Killed\)'
    cause: Most often the kernel's OOM killer, when every rank loads the whole model into host memory.
    remedy: Look in `dmesg`. Give the job more host memory, or load with sharding.

  - title: A data loader's worker died
    level: consequence
    shows: "`DataLoader worker … exited unexpectedly`, or `is killed by signal`"
    wordings:
      - 'DataLoader worker \(pid\(s\) [\d,]{1,300}\) exited unexpectedly'
      - 'DataLoader worker \(pid \d+\) is killed by signal'
    cause: The worker ran out of /dev/shm or of host memory, or crashed on a sample.
    remedy: >-
      In a container, check `df -h /dev/shm` and start it with `--shm-size=8g`. Otherwise run with no workers, which
      shows the error itself.

  - title: A process has too many open files
    level: cause
    shows: "`Too many open files`, or `received 0 items of ancdata`"
    wordings:
      - 'Too many open files(?<!watcher: too many open files)'
      - 'received 0 items of ancdata'
    cause: Each tensor from a data loader's worker and each of NCCL's connections takes a file descriptor.
    remedy: Raise the limit with `ulimit -n 65536`, or start the container with `--ulimit nofile=65536`.

DDP and ZeRO:
  - title: Some parameters got no gradient under DDP
    level: cause
    shows: "`Expected to have finished reduction in the prior iteration`"
    wordings:
      - 'Expected to have finished reduction in the prior iteration'
      - 'Parameter(s| indices) which did not receive grad for rank'
    cause: >-
      DDP waits for the gradient of every trainable parameter, and some took no part in the loss, such as the last layer
      of a text encoder whose output is taken earlier.
    remedy: >-
      Freeze them with `requires_grad_(False)` before wrapping the model; TORCH_DISTRIBUTED_DEBUG=DETAIL names them. If
      they vary from step to step, pass `find_unused_parameters=True`.

  - title: A parameter got two gradients in one step under DDP
    level: cause
    shows: "`Expected to mark a variable ready only once`"
    wordings:
      - 'Expected to mark a variable ready only once'
      - 'has been marked as ready twice'
    cause: >-
      Usually reentrant gradient checkpointing, together with `find_unused_parameters=True` or with a block that runs
      twice in a step.
    remedy: Checkpoint with `use_reentrant=False`, or set `find_unused_parameters=False`.

  - title: The ranks have different models
    level: cause
    shows: "`DDP expects same model across all ranks`, or `appears not to match sizes of the same param`"
    wordings:
      - 'DDP expects same model across all ranks, but Rank \d+ has \d+ params, while rank \d+ has inconsistent [1-9]\d{0,4} params'
      - 'appears not to match (sizes|strides) of the same param'
    cause: The ranks differ in code, config or weights, or only some of them added or froze layers.
    remedy: Build and freeze the model in the same way on every rank before wrapping it, and compare the hosts' files.

  - title: DDP's first collective failed
    level: operation
    shows: "`DDP expects same model across all ranks`, with `inconsistent 0 params`"
    wordings: ['DDP expects same model across all ranks']
    cause: >-
      A count of 0, or an absurd one, usually means that the ranks never exchanged their counts: one was still busy, or
      the link between the GPUs does not work.
    remedy: >-
      See that every rank gets as far as wrapping the model, with its own device set. Then try NCCL_P2P_DISABLE=1;
      `--phase check` finds the setting that works.

  - title: The script uses the model through DDP's wrapper
    level: cause
    shows: "`'DistributedDataParallel' object has no attribute`"
    wordings: ['DistributedDataParallel.? object has no attribute']
    cause: With several ranks the model is wrapped, and the wrapper does not pass on its attributes.
    remedy: Use `model.module`, or `accelerator.unwrap_model(model)`, on the line in the traceback.

  - title: Tensors are on different devices
    level: error
    shows: "`Expected all tensors to be on the same device`"
    wordings:
      - 'Error: Expected all tensors to be on the same device'
      - 'to have the same device as tensor for argument'
    cause: >-
      With two GPUs in the message, something went to `cuda:0` on every rank, or `device_map="auto"` spread the model.
      With `cpu`, a module or an input was never moved.
    remedy: Call `torch.cuda.set_device(local_rank)` first, load without `device_map`, and move everything to that device.

  - title: A model was sharded by ZeRO-3 but runs outside it
    level: cause
    shows: "`'weight' must be 2-D`"
    wordings: ['Error: .?weight.? must be 2-D']
    cause: >-
      Under `zero.Init` every model that is loaded gets sharded, frozen text encoders too, but only the engine's own is
      gathered again.
    remedy: Set `zero3_init_flag` to false in Accelerate's config, or use ZeRO-2.

  - title: The ranks ran different collectives
    level: cause
    shows: "`Detected mismatch between collectives`, or timeouts with one `SeqNum` and different `OpType` or `NumelIn`"
    wordings:
      - 'Detected mismatch between collectives on ranks'
      - >-
        Watchdog caught collective operation timeout: WorkNCCL\(SeqNum=(\d+),
        (OpType=(?:ALLREDUCE|BROADCAST|_?ALLGATHER\w{0,9}|_?REDUCE_SCATTER\w{0,9}), (?:NumelIn=\d+,)?+)
        (?:(?!Watchdog caught).){0,9000}+
        Watchdog caught collective operation timeout: WorkNCCL\(SeqNum=\1, (?!\2) OpType=\w{3,30}, (?:NumelIn|Timeout)
    cause: >-
      The ranks took different paths: one had fewer batches, skipped a step, or ran the wrapped model alone to validate
      or save.
    remedy: >-
      Give every rank the same number of batches, and call each collective on all of them.
      TORCH_DISTRIBUTED_DEBUG=DETAIL stops at the first that differs.

Starting a job:
  - title: The script was started without its launcher
    level: cause
    shows: "`environment variable RANK expected, but not set`, or `Default process group has not been initialized`"
    wordings:
      - 'environment variable (RANK|WORLD_SIZE|MASTER_ADDR|MASTER_PORT) expected, but not set'
      - 'KeyError: .?(LOCAL_RANK|WORLD_SIZE)'
      - 'from None KeyError: .?RANK'
      - 'Default process group has not been initialized'
    cause: It needs a process group, and either the launcher's variables are missing or the group was never created.
    remedy: Start it with `torchrun --nproc-per-node N`, even for one GPU, and see that it calls `init_process_group`.

  - title: The script does not take the launcher's rank flag
    level: cause
    shows: "`unrecognized arguments: --local-rank`"
    wordings: ['unrecognized arguments: --local[-_]rank']
    cause: >-
      `torch.distributed.launch` and `deepspeed` pass the rank as a flag, and the former spells it with a hyphen from
      torch 2.0.
    remedy: Start it with `torchrun` and read LOCAL_RANK, or accept both `--local-rank` and `--local_rank`.

  - title: The port is taken
    level: cause
    shows: "`EADDRINUSE`, or `Address already in use`"
    wordings:
      - 'EADDRINUSE'
      - 'RuntimeError: Address already in use'
      - 'Error: The server socket has failed to listen … Address already in use'
      - 'launch distributed communication on port .?\d+.?, but another process is utilizing it'
    warnings: ['Address already in use']
    cause: Another job, or a rank left over from an earlier one, is listening on the master's port.
    remedy: End that process, or choose another `--main_process_port` (`--master-port` for torchrun).

  - title: A node never arrived
    level: operation
    shows: "`Timed out after … waiting for clients`, or `The client socket has timed out`"
    wordings:
      - 'Timed out after \d+ seconds waiting for clients(\. \d+/\d+ clients joined)?'
      - 'Error: The client socket has (timed out|failed to connect)'
      - 'RendezvousTimeoutError'
      - 'Timed out initializing process group in store based barrier'
      - 'Error: connect\(\) timed out'
    warnings: ['client socket has timed out']
    cause: Not every node was started, two have the same machine rank, or one cannot reach the master's address and port.
    remedy: Check `--num_machines`, each node's `--machine_rank`, and the route and firewall to `--main_process_ip`.

  - title: Two ranks share a GPU
    level: cause
    shows: "`Duplicate GPU detected` or `Multiple Ranks are using the same GPU`"
    wordings:
      - 'Duplicate GPU detected'
      - 'Multiple Ranks are using the same GPU'
    cause: More ranks were started than there are GPUs, or the device was never set from the local rank.
    remedy: Start one rank for each GPU, and set the device from LOCAL_RANK before the first collective.

NCCL and the network:
  - title: The network interface does not exist
    level: cause
    shows: "`no socket interface found`, or gloo's `Unable to find address for`"
    wordings:
      - 'no socket interface found'
      - 'No usable listening interface found'
      - 'Unable to find address for: \w{1,12}'
    cause: NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME names an interface that this host lacks, or that has no address.
    remedy: Unset them, or set them on each host to an interface that `ip -br addr` shows there.

  - title: The ranks chose the wrong network interface
    level: operation
    shows: "`connectFullMesh failed`, or NCCL's `Connect to … failed`"
    wordings:
      - 'connectFullMesh failed'
      - 'Connect to [\w.:%-]{1,60}<\d+> failed'
      - 'socketPollConnect: Connect to [\w.:%<>-]{1,70} returned \d+\('
      - 'exceeded error retry count'
      - 'Connect: exceeded (retries|timeouts)'
    cause: A rank offered an address that the others cannot reach, such as loopback or a container bridge.
    remedy: Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME on each host, and open the firewall between the hosts.

  - title: NCCL cannot read the host's network adapters
    level: cause
    shows: "`Attribute busid of node nic not found`"
    wordings: ['Attribute busid of node nic not found']
    cause: NCCL 2.18.5 to 2.19.4 fail on a host that has a USB network adapter.
    remedy: Upgrade to NCCL 2.20.3 or later, which torch ships from 2.3.

  - title: The hosts have different NCCL versions
    level: cause
    shows: "`Mismatched NCCL version detected`"
    wordings:
      - 'Mismatched NCCL version detected'
      - 'NCCL version mismatch with remote peer'
    cause: The hosts have different builds of torch, or one loads a system NCCL.
    remedy: Install the same torch on every host, and check LD_LIBRARY_PATH.

  - title: RTX 40 cards with an old driver
    level: cause
    shows: "`Using RTX 4000 series doesn't support`"
    wordings: ['Using RTX (3090 or )?4000 series doesn.?t support']
    cause: These cards have no working peer-to-peer link, and drivers before 550.40.07 report one.
    remedy: Upgrade the driver, or set NCCL_P2P_DISABLE=1 and NCCL_IB_DISABLE=1.

  - title: The GPUs have no direct link
    level: cause
    shows: "`peer access is not supported between these two devices`"
    wordings: ['peer access is not supported between these two devices']
    cause: NCCL tried peer-to-peer copies between GPUs that cannot make them.
    remedy: Set NCCL_P2P_DISABLE=1. If that is not enough, upgrade torch, which brings a newer NCCL.

  - title: NVLink SHARP does not work
    level: cause
    shows: "`Failed to bind NVLink SHARP (NVLS) Multicast memory`"
    wordings:
      - 'Failed to bind NVLink SHARP \(NVLS\) Multicast memory(?! … Proceeding without)'
      - 'nvls\.cc:\d+ NCCL WARN Cuda failure'
    cause: Fabric Manager or the NVSwitches are in a bad state, as after a restart of Fabric Manager alone.
    remedy: Set NCCL_NVLS_ENABLE=0, or reboot the host.

  - title: InfiniBand cannot lock its buffers
    level: cause
    shows: "`ibv_reg_mr failed` or `ibv_create_qp failed`"
    wordings: ['ibv_(reg_mr(_iova2)?|create_qp|create_cq) failed(?! with error (Bad address|Invalid argument))']
    cause: Locked memory is limited.
    remedy: Set `ulimit -l unlimited`, or start the container with `--ulimit memlock=-1`.

  - title: RoCE has the wrong address
    level: cause
    shows: "`ibv_modify_qp failed` with `Invalid argument`"
    wordings: ['ibv_modify_qp failed with (error|\d+) (Invalid argument|No data available|Network is unreachable)']
    cause: The GID index does not name a working RoCE address.
    remedy: From NCCL 2.21, unset NCCL_IB_GID_INDEX. Before it, set that to a RoCE v2 entry of `show_gids`.

  - title: InfiniBand or RoCE does not work
    level: operation
    shows: "`NET/IB : Got completion with error`, or another `ibv_` call that failed"
    wordings:
      - 'NET/IB ?: Got completion (from peer|with error)'
      - '(?:WARN|Last error:) Call to ibv_(reg_mr|modify_qp)\w{0,6} failed'
    cause: The other rank has exited, a link is down, or NCCL chose an adapter that does not reach the other host.
    remedy: >-
      Look for an earlier error on the other host. Check the ports with `ibstat`, and name the right adapters in
      NCCL_IB_HCA. NCCL_IB_DISABLE=1 falls back to TCP, which is slower.

  - title: NCCL failed without saying why
    level: hint
    shows: "`unhandled system error`, `unhandled cuda error`, `ncclInternalError` or `ncclInvalidUsage`"
    wordings:
      - 'unhandled (system|cuda) error'
      - 'nccl(System|UnhandledCuda|Internal)Error'
      - 'ncclInvalid(Usage|Argument)'
      - 'NCCL error (in: … (internal error|invalid usage)|\d:)'
    cause: This is only NCCL's error code. The reason is in its own log, which is off by default.
    remedy: >-
      Run again with NCCL_DEBUG=INFO, and read the first `NCCL WARN`. In a container, check `df -h /dev/shm` first.
      `--phase check` tries the transports one by one.

Timeouts and lost ranks:
  - title: The ranks timed out while one of them was preprocessing
    level: cause
    shows: "`Watchdog caught collective operation timeout`, after an unfinished progress bar such as `Map: 12%`"
    wordings:
      - 'Watchdog caught collective operation timeout: … OpType=(BARRIER|ALLREDUCE), (NumelIn=1,|Timeout)'
      - 'Timed out waiting \d+ms for (recv|send) operation'
      - 'retrieving ncclUniqueId from'
    during: '(Map|Filter)(:| \(num_proc)|Caching|Encoding|Preprocess|Tokeniz|Generating \w{1,12} split'
    cause: The other ranks sat in a barrier while rank 0 preprocessed the data, for longer than the group's timeout.
    remedy: >-
      Preprocess before the process group exists, or as a separate job. SteadyTune always does. A longer timeout only
      moves the limit.

  - title: The ranks timed out at a barrier
    level: operation
    shows: "`Watchdog caught collective operation timeout` with `NumelIn=1`"
    wordings:
      - 'Watchdog caught collective operation timeout: … OpType=(BARRIER|ALLREDUCE, NumelIn=1),'
      - 'failed to pass monitoredBarrier'
    cause: >-
      An all-reduce of one element is a barrier. A rank that is missing from these lines was busy alone, usually rank 0
      with preprocessing, downloading or saving.
    remedy: Do that work before the process group exists, or have the others wait outside any collective.

  - title: A send or receive between two GPUs hung
    level: operation
    shows: "A timeout with `OpType=SEND`, or a wait in `batch_isend_irecv`"
    wordings:
      - 'Watchdog caught collective operation timeout: … OpType=(SEND|RECV)'
      - 'in batch_isend_irecv(?:(?!in batch_isend).){0,1000}?(retrieving ncclUniqueId|timed out|timeout)'
    cause: >-
      On PCIe hosts the suspect is NCCL's shared-memory transport (`via SHM/direct` in its log). The pair's communicator
      is also created only at its first use, so a rank that is late or stuck shows as a wait for `ncclUniqueId`.
    remedy: >-
      Set NCCL_SHM_DISABLE=1, and if that fails NCCL_P2P_DISABLE=1. Create communicators at start, by passing
      `device_id` to `init_process_group`. `--phase check` finds the setting that works.

  - title: A collective timed out
    level: consequence
    shows: "`Watchdog caught collective operation timeout`"
    wordings:
      - 'Watchdog caught collective operation timeout(: WorkNCCL\([^)]{0,160}\)(=\d+\))?)?'
      - 'Timeout at NCCL work'
      - 'Some NCCL operations have failed or timed out'
      - 'Timed out waiting \d+ms for (recv|send) operation'
      - 'retrieving ncclUniqueId from'
    cause: >-
      The ranks that report it are the ones that waited. The culprit is a rank that is missing from these lines, or has
      a lower `SeqNum`. If all have `SeqNum=1`, a transport does not work.
    remedy: >-
      Run `py-spy dump` on the silent rank. For a transport, try NCCL_P2P_DISABLE=1, or NCCL_NVLS_ENABLE=0 on NVSwitch
      hosts. `--phase check` finds the setting that works.

  - title: SteadyTune named the rank that stopped
    level: operation
    shows: "`Rank … died`, `went silent` or `made no progress`"
    wordings:
      - >-
        Ranks? \d[\d,]{0,40} (and [\d,]{1,6} more)? on [\w.,;-]{1,200}?
        (died|went silent|made no progress|failed while)[^.]{0,160}
    cause: The other ranks only waited for that one.
    remedy: Read that host's log and incident.json. The same command resumes from the last checkpoint.

  - title: Another rank exited
    level: consequence
    shows: "`Connection closed by peer` or `remote process exited`"
    wordings:
      - 'Connection closed by (remote peer|peer \[)'
      - 'Read error … Connection reset by peer'
      - '(?:Runtime|DistNetwork)Error: (Connection reset by peer|Failed to recv)'
      - 'remote process exited'
    cause: This rank only lost its connection. Another rank crashed or was killed first, or the network failed.
    remedy: Look for the earliest error in the logs of the other hosts.
