"""SimpleTuner's conditioning backends, which hold masks, references or a ControlNet's conditions."""

from pathlib import Path
from typing import Any

from trainer.commands.importing.draft import BLANK, Draft
from trainer.commands.importing.keys import Key, Table, inherited
from trainer.commands.importing.pairs import NONE, put_controlnet, put_references
from trainer.commands.importing.refusals import Job, unsupported
from trainer.commands.importing.simpletuner.tables import LEFTOVERS

_REFERENCES = ("controlnet", "reference_strict", "reference_loose")
_SIZING = "resolution resolution_type crop crop_* minimum_* maximum_* target_downsample_size"


class Conditioning:
    """The enabled conditioning backends, which are attached to the sources whose backends name them."""

    def __init__(self, draft: Draft, args: Table, backends: list[Table]) -> None:
        self._draft, self._args, self._backends = draft, args, backends
        self._masks: dict[str, Table] = {}
        self._references: dict[str, tuple[Table, Key]] = {}
        for backend in backends:
            name, kind = backend.get("id", str).value, backend.get("conditioning_type", str, "controlnet")
            if kind.value == "mask" and backend.has("instance_data_dir"):
                self._masks[name] = backend
            elif kind.value in _REFERENCES:
                self._check_job(backend, kind)
                self._references[name] = backend, self._location(backend)

    def attach(self, source: dict[str, Any], backend: Table) -> list[dict[str, Any]]:
        """The source with its mask and references. References that take turns each get a copy of it."""
        link = backend.get("conditioning_data")
        names = [
            name for name in (link.value if isinstance(link.value, list) else [link.value]) if isinstance(name, str)
        ]
        if len(masks := [self._masks[name] for name in names if name in self._masks]) == 1:
            folder = masks[0].get("instance_data_dir", Path)
            self._draft.put_in_source(source, "mask", folder.value, folder, link)
        partners = [self._references[name] for name in names if name in self._references]
        sampling = self._args.get("conditioning_multidataset_sampling", str, "random")
        groups = [partners]
        if len(partners) > 1 and sampling.value != "combined":
            groups = [[partner] for partner in partners]
            sampling.lose("an epoch has each image with each of its references in turn here, and with its own caption")
        sampling.ignore("an image has all of its references here")
        sources = [dict(source) for _ in groups]
        for copy, group in zip(sources, groups, strict=True):
            entries = [_entry(backend, *partner) for partner in group]
            put_references(self._draft, copy, entries, backend, *(key for _, key in group), link)
        return sources

    def report(self) -> None:
        """Say what became of the backends' other keys."""
        for backend in self._backends:
            _, location = self._references.get(backend.get("id").value, (None, backend.get("instance_data_dir")))
            if not location.targets:
                backend.lose_all("only masks in a folder, and references, that an image backend names are used here")
            elif backend in self._masks.values():
                backend.ignore_all("masks follow their images")
            else:
                if backend.has("resolution") and self._draft.get("method") != "controlnet":
                    backend.get("resolution").lose("see model.reference_resolution")
                backend.ignore_among(f"type dataset_name conditioning_type source_dataset_id caption_* {_SIZING}")

    def _check_job(self, backend: Table, kind: Key) -> None:
        if self._draft.reference_counts == NONE:
            advice = "For a ControlNet, set controlnet to true. For an editing model, set its model_flavour."
            raise unsupported(backend, kind, Job.UNUSED_REFERENCES, advice)
        if kind.value == "controlnet" and not self._args.has("model_family") and not self._draft.needs_references:
            put_controlnet(self._draft, self._args.get("controlnet_model_name_or_path", Path), kind)
            self._draft.notes.append(f"Because of {kind.name}, a full ControlNet is trained, not a LoRA of one.")

    def _location(self, backend: Table) -> Key:
        """The key of the references' folder, or of their column."""
        if backend.get("type", str, "local").value != "huggingface":
            return backend.get("instance_data_dir", Path)
        options = self._draft.section(backend, "huggingface", LEFTOVERS)
        column = inherited((options, backend), "image_column", str)
        if options.has("composite_image_config"):
            column.value = None
        return column


def _entry(images: Table, partner: Table, location: Key) -> str:
    """The entry of `references` for a backend: a folder, or a column of the images' own data set."""
    kind = partner.get("type", str, "local")
    is_column = kind.value == "huggingface" and partner.get("dataset_name").value == images.get("dataset_name").value
    if location.value and (is_column or kind.value == "local"):
        return str(location.value)
    (location if location.is_given else kind).lose("name a folder, or a column of the source, in its `references`")
    return BLANK
