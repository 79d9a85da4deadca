from trainer.methods.lora.maths import round_merged  # noqa FORWARD
from trainer.methods.trained import Trained  # noqa FORWARD
