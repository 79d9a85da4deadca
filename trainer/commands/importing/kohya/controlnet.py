"""kohya's ControlNet scripts. A file does not name its script, so the keys have to tell."""

from collections.abc import Sequence
from pathlib import Path

from trainer.commands.importing.draft import Draft
from trainer.commands.importing.keys import Key, Table, is_among
from trainer.commands.importing.kohya.tables import NETWORK_KEYS
from trainer.commands.importing.pairs import put_controlnet
from trainer.commands.importing.refusals import Job, unsupported

_IF_MASKS = "If conditioning_data_dir holds masks, import a training file that sets masked_loss = true."


def detect_controlnet(draft: Draft, args: Table, folders: Sequence[Key], family: str | None) -> None:
    """Set the method if the job is a ControlNet. A data set file on its own has no `family`.

    The `folders` of conditioning_data_dir serve both masks and ControlNets. In a data set file, their names decide.
    """
    signs = [key for name, key in args.keys.items() if is_among(name, "controlnet* control_net*") and not key.is_off]
    if not args.get("masked_loss", bool).value:
        signs += [key for key in folders if key.value and (family or "mask" not in key.value.lower())]
    if not signs:
        return
    if any(map(args.has, NETWORK_KEYS)):
        raise unsupported(args, signs[0], Job.IMAGE_ADAPTER, f"The file has network keys. {_IF_MASKS}")
    if family == "sd3":
        raise unsupported(args, signs[0], Job.CONTROLNET_FAMILY, _IF_MASKS)
    start = args.get(args.first("controlnet_model_name_or_path", "controlnet"), Path)
    put_controlnet(draft, start)
    draft.notes.append(f"Because of {signs[0].name}, a full ControlNet is trained, not an LLLite. {_IF_MASKS}")
    is_sdxl = "xl" in args.get("pretrained_model_name_or_path", Path, "").value.lower()
    if (rate := args.get("control_net_lr", float, 1e-4 if is_sdxl else None)).value:
        rate.lose("a ControlNet's new layers are trained at optimizer.lr here, like the others")
    if family == "flux" and not start.value:
        draft.put("controlnet.layers", 2)
        draft.put("controlnet.single_layers", 0)
        draft.notes.append(
            "The ControlNet has as many blocks as kohya's. Here they begin as copies of the model's, not at random, "
            "and the VAE encodes the condition."
        )
