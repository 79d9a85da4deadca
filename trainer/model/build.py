from trainer.memory.fitting import choose_checkpointing  # noqa FORWARD
from trainer.model.networks import load_networks, place_model  # noqa FORWARD
