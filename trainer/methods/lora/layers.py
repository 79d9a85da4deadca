"""The layers of a model that can have an adapter, and their names.

A layer of the denoiser goes by its name in diffusers, such as `mid_block.attentions.0.to_q`. A layer of a text encoder
has that component's name in front, as in `text_encoder_2.encoder.layers.0.mlp.fc1`.
"""

from functools import lru_cache

import torch
from torch import nn

from trainer.families import Family


@lru_cache(maxsize=1)  # since `weight_shape` asks again for each layer
def denoiser_layers(family: Family) -> dict[str, torch.Size]:
    """The denoiser's linear and convolutional layers, with the shapes of their weights."""
    modules = family.components.skeleton(family.denoiser).named_modules()
    return {name: layer.weight.shape for name, layer in modules if isinstance(layer, nn.Linear | nn.Conv2d)}


@lru_cache(maxsize=1)
def text_layers(family: Family) -> dict[str, torch.Size]:
    """The linear layers in the text encoders' blocks, with their shapes. Empty if the family cannot train them."""
    if not family.trains_text_encoders:
        return {}
    shapes = {}
    for component in family.components.text_encoders:
        for name, layer in family.components.skeleton(component).named_modules():
            if isinstance(layer, nn.Linear) and ".layers." in name:
                shapes[f"{component}.{name}"] = layer.weight.shape
    return shapes


def weight_shape(family: Family, layer: str) -> torch.Size | None:
    """The shape of a layer's weight, or None if the model has no such layer to adapt."""
    # A host that only trains may lack the text encoders, so they are asked only about their own layers.
    shapes = text_layers(family) if is_text_layer(layer) else denoiser_layers(family)
    return shapes.get(layer)


def is_text_layer(layer: str) -> bool:
    return layer.startswith("text_encoder")


def locate(family: Family, layer: str) -> tuple[str, str]:
    """The name of the component that a layer is in, and the layer's name inside that component."""
    if not is_text_layer(layer):
        return family.denoiser, layer
    component, _, name = layer.partition(".")
    return component, name
