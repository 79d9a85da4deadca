"""Ring attention for sampling, by diffusers. Keys and values go round the ranks, so any number of heads works."""

from typing import Any

from diffusers import ContextParallelConfig, ParallelConfig

from trainer.parallel.group import Group


def split_in_ring(denoiser: Any, group: Group) -> None:
    control = group.control
    context = ContextParallelConfig(ring_degree=group.mesh.context, ring_anything=True)  # lengths need not divide
    parallel = ParallelConfig(context_parallel_config=context)
    mesh = group.device_mesh(**dict(zip(context.mesh_dim_names, context.mesh_shape, strict=True)))
    parallel.setup(control.rank, control.size, control.device, mesh=mesh)
    denoiser.set_attention_backend("_native_cudnn")  # the default does not give the log-sum-exp that ring needs

    def already_resolved(_: object) -> Any:
        denoiser._parallel_config = parallel
        return parallel

    denoiser._resolve_parallel_config = already_resolved  # diffusers' own takes the device from the global rank
    denoiser.enable_parallelism(config=parallel)
