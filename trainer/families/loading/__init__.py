"""From `model.path` to loaded components: hub repositories, diffusers folders, single files and quantised files."""
