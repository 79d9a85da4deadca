"""Model files in the layouts that people download, made from the tiny models."""

import json
import math
import shutil

import torch
from safetensors.torch import load_file, save_file

from trainer.families import open_family

PREFIX = "model.diffusion_model."


def weights_of(folder):
    (file,) = folder.glob("*.safetensors")
    return load_file(file)


def under(prefix, tensors):
    return {prefix + name: tensor.contiguous() for name, tensor in tensors.items()}


def configs_of(project):
    return shutil.copytree(project.model, project.folder / "configs", ignore=shutil.ignore_patterns("*.safetensors"))


def written(project, tensors, name="single"):
    save_file(under("", tensors), file := project.folder / f"{name}.safetensors")
    return file


def as_single_file(project, tensors, base=None):
    """The overrides that make these tensors the model."""
    return f"model.path={written(project, tensors)}", f"model.base={base or project.model}"


def family_of(project, *overrides):
    return open_family(project.config(*overrides).model)


def opened(project, tensors, base=None):
    return family_of(project, *as_single_file(project, tensors, base))


def assert_holds(family, component, expected):
    """`expected` is a state dict, or a family whose component it should equal."""
    expected = expected if isinstance(expected, dict) else expected.components.load(component).state_dict()
    torch.testing.assert_close(family.components.load(component).state_dict(), expected, rtol=0, atol=0)


def scaled(tensors, suffix="scale_weight"):
    """The tensors with their matrices in scaled fp8, and the values that those stand for."""
    stored, values = dict(tensors), dict(tensors)
    for name, tensor in tensors.items():
        if tensor.ndim == 2 and name.endswith(".weight"):
            scale = tensor.abs().max() / 448
            stored[name] = (tensor / scale).to(torch.float8_e4m3fn)
            stored[name.removesuffix("weight") + suffix] = scale
            values[name] = stored[name].float() * scale
    return stored, {name: tensor.bfloat16() for name, tensor in values.items()}


def write_sparse(file, shapes):
    """A file of zeros in bf16, which takes no disk space whatever its size."""
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": list(shape), "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    text = json.dumps(header).encode()
    with file.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        stream.truncate(stream.tell() + end)
    return file
