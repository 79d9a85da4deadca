"""Model files in the layouts that people download, made from the tiny models."""

import json
import math
import re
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
    return open_family(project.config(*overrides))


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


def renamed(name, table):
    """`table` has a pattern and its replacement on each line."""
    for line in table.strip().splitlines():
        name = re.sub(*line.split(), name)
    return name


_FLUX1 = r"""
^transformer_blocks double_blocks
^single_transformer_blocks single_blocks
(single_blocks.\d+).attn.norm_ \1.norm.
(single_blocks.\d+).(attn.to_.|proj_mlp) \1.linear1
(single_blocks.\d+).proj_out \1.linear2
norm.linear modulation.lin
attn.norm_added_ txt_attn.norm.
attn.norm_ img_attn.norm.
norm\.q\. norm.query_norm.
norm\.k\. norm.key_norm.
attn.to_out.0 img_attn.proj
attn.to_add_out txt_attn.proj
attn.to_. img_attn.qkv
attn.add_._proj txt_attn.qkv
norm1.linear img_mod.lin
norm1_context.linear txt_mod.lin
ff.net.(\d)(.proj)? img_mlp.\1
ff_context.net.(\d)(.proj)? txt_mlp.\1
^x_embedder img_in
^context_embedder txt_in
.*timestep_embedder time_in
.*text_embedder vector_in
.*guidance_embedder guidance_in
linear_1 in_layer
linear_2 out_layer
^proj_out final_layer.linear
^norm_out.linear final_layer.adaLN_modulation.1
"""
_WAN = """
down_blocks downsamples
mid_block.resnets.0 middle.0
mid_block.attentions.0 middle.1
mid_block.resnets.1 middle.2
norm1 residual.0
conv1 residual.2
norm2 residual.3
conv2 residual.6
conv_shortcut shortcut
norm_out head.0
conv_out head.2
post_quant_conv conv2
conv_in|quant_conv conv1
"""


def original_flux1(state, norm_ending):
    stacks = {}
    for name in sorted(state, key=lambda name: ("proj_mlp" in name, "_v" in name, "_k" in name)):
        tensor = state[name].roll(len(state[name]) // 2, 0) if name.startswith("norm_out") else state[name]
        stacks.setdefault(renamed(name, _FLUX1).replace("_norm.weight", f"_norm.{norm_ending}"), []).append(tensor)
    return {name: torch.cat(parts) for name, parts in stacks.items()}


def wan_name(name):
    """The original name of a tensor of Qwen-Image's VAE."""
    name = re.sub(r"up_blocks\.(\d)\.resnets\.(\d)", lambda at: f"upsamples.{4 * int(at[1]) + int(at[2])}", name)
    name = re.sub(r"up_blocks\.(\d)\.upsamplers\.0", lambda at: f"upsamples.{4 * int(at[1]) + 3}", name)
    return renamed(name, _WAN)
