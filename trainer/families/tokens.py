"""Between latents and a transformer's tokens. A token is a patch of 2 x 2 latent cells."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from trainer.families.inputs import Inputs


def pack(latents: Tensor) -> Tensor:
    """(batch, channels, height, width) to (batch, tokens, 4 x channels): a token for each 2 x 2 patch, row by row."""
    return nn.functional.pixel_unshuffle(latents, 2).flatten(2).transpose(1, 2)


def unpack(tokens: Tensor, like: Tensor) -> Tensor:
    """The inverse of `pack`. The tokens past those of the latents `like`, such as references', are dropped."""
    rows, columns = patch_grid(like)
    patches = tokens[:, : rows * columns].transpose(1, 2).unflatten(2, (rows, columns))
    return nn.functional.pixel_shuffle(patches, 2)


def pack_all(images: Sequence[Tensor]) -> Tensor:
    """The tokens of several images' latents in one sequence, such as a target's and then its references'."""
    return _concatenated([pack(latents) for latents in images], dim=1)


def token_count(grid: Sequence[int]) -> int:
    """The number of tokens of a latent whose grid is (height, width) or (frames, height, width)."""
    return math.prod(grid) // 4


def patch_grid(latents: Tensor) -> tuple[int, int]:
    """The rows and columns of tokens of latents that are (batch, channels, height, width)."""
    return latents.shape[2] // 2, latents.shape[3] // 2


def with_references(noisy: Tensor, inputs: Inputs) -> list[Tensor]:
    """The latents whose tokens the denoiser sees: the target's, then each reference's."""
    references = inputs.get("reference", {}).values()
    return [noisy, *(latents.to(noisy.dtype) for latents in references)]


def image_positions(images: Sequence[Tensor], spacing: int, extra_axes: Sequence[int] = ()) -> Tensor:
    """A row (image, row, column, *extra) for each token of `pack_all`. The images are at 0, `spacing`, and so on."""
    grids = [grid_positions((1, *patch_grid(image), *extra_axes), image.device) for image in images]
    for number, grid in enumerate(grids[1:], 1):
        grid[:, 0].fill_(number * spacing)
    return _concatenated(grids, dim=0)


def grid_positions(lengths: Sequence[int], device: torch.device) -> Tensor:
    """The coordinates of every point of a grid, one row each."""
    axes = [torch.arange(length, device=device) for length in lengths]
    return torch.cartesian_prod(*axes)


def _concatenated(parts: list[Tensor], dim: int) -> Tensor:
    """Like `torch.cat`, except that a single part is not copied."""
    return torch.cat(parts, dim) if len(parts) > 1 else parts[0]
