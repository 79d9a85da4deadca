"""Context parallelism: ranks share one sample, each with a part of its tokens."""

from typing import Any

from diffusers import ContextParallelConfig, ParallelConfig

from trainer.cluster.control_plane import ControlPlane
from trainer.devices import is_accelerator
from trainer.errors import UsageError
from trainer.parallel.group import Group


def check_context_parallel(kind: str, denoiser_class: Any, image_tokens: int, control: ControlPlane) -> None:
    if not denoiser_class._cp_plan:  # diffusers has no public way to ask
        raise UsageError(
            f"sample.parallel is {kind}, but diffusers cannot split a {denoiser_class.__name__}. Use prompts."
        )
    if kind == "ring" and not is_accelerator(control.device):
        raise UsageError("sample.parallel is ring, which has kernels only for GPUs. Use ulysses.")
    if not is_accelerator(control.device) and image_tokens % control.size:  # gloo gathers only equal parts
        raise UsageError(
            f"On CPU ranks, the image's {image_tokens} tokens must divide by the {control.size} ranks. "
            "Change sample.height or sample.width."
        )


def split_tokens(denoiser: Any, kind: str, group: Group) -> None:
    control = group.control
    # The `anything` forms take lengths and heads that do not divide by the ranks.
    context = ContextParallelConfig(**{f"{kind}_degree": group.mesh.context, f"{kind}_anything": True})
    parallel = ParallelConfig(context_parallel_config=context)
    mesh = group.device_mesh(**dict(zip(context.mesh_dim_names, context.mesh_shape, strict=True)))
    parallel.setup(control.rank, control.size, control.device, mesh=mesh)
    if kind == "ring":
        denoiser.set_attention_backend("_native_cudnn")  # the default does not give the log-sum-exp that ring needs

    def already_resolved(_: object) -> Any:
        denoiser._parallel_config = parallel
        return parallel

    # diffusers' own takes the device from the global rank, and divides by zero on CPU ranks.
    denoiser._resolve_parallel_config = already_resolved
    denoiser.enable_parallelism(config=parallel)
