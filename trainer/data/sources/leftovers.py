"""The images that trainers leave in a data set: masks, control images, class images, samples and thumbnails."""

import posixpath
import re
from collections.abc import Collection
from typing import Literal, NamedTuple

from trainer.config.schema import SourceConfig
from trainer.data.clips import VIDEO_EXTENSIONS
from trainer.data.sources.base import extension, without_extension
from trainer.data.sources.endings import owner_names

MASK, CONTROL, CLASS, SAMPLE, THUMBNAIL = "mask", "control image", "class image", "generated sample", "thumbnail"


class _Convention(NamedTuple):
    what: str
    pattern: str
    """Searched for in an image's path, in lower case, with a slash in front and without the extension."""
    evidence: Literal["name", "twins", "no caption", "weights"] = "name"
    """What it takes besides the name, for a name that photos may have too. An image with a caption is then kept.

    twins: at least half of such images in a folder have the base name of another image.
    no caption: other images have captions, or there are weights beside the folder.
    weights: there are weights in the same folder.
    """


_MASK_SUFFIX = r"[-_. ]mask(label)?$"
_MASK_FOLDER = r"/(masks?|masklabels?|mattes?|alpha_masks?)(?=/)"
_CONTROLS = r"cond(ition(ing)?)?|control|depth|canny|(open|dw)?pose|lineart|normal[-_]?map|seg(mentation)?|hint"

_CONVENTIONS = (
    _Convention(MASK, r"-masklabel$"),  # OneTrainer
    _Convention(CONTROL, r"-condlabel$"),
    _Convention(CONTROL, r"/_controls/"),  # ai-toolkit
    _Convention(CONTROL, r"/conditioning[-_](images|data)/"),  # diffusers, SimpleTuner
    _Convention(SAMPLE, r"/samples/step-\d+/"),  # ours
    _Convention(SAMPLE, r"/sample/(.*_)?e?\d{6}_\d\d(_\d+)*$"),  # kohya
    _Convention(SAMPLE, r"/samples/\d+__\d{9}_\d+$"),  # ai-toolkit
    _Convention(SAMPLE, r"-training-sample-\d+-\d+-\d+$"),  # OneTrainer
    _Convention(SAMPLE, r"/validation_images/step_\d+_|/benchmarks/base_model/"),  # SimpleTuner
    _Convention(SAMPLE, r"/wandb/.*/media/images/"),
    _Convention(SAMPLE, r"/(images?_\d+|val_imgs_grid)$|/assets/image_\d+_\d+$", "weights"),  # model cards
    _Convention(THUMBNAIL, r"/@eadir/"),  # Synology
    _Convention(CLASS, r"/(reg|regulari[sz]ation|(reg|regulari[sz]ation|class)[-_ ](images?|imgs?|data)(_dir)?)/"),
    _Convention(CLASS, r"/\d+-[0-9a-f]{40}$"),  # diffusers' DreamBooth
    _Convention(MASK, f"{_MASK_SUFFIX}|{_MASK_FOLDER}", "twins"),
    _Convention(CONTROL, rf"[-_.]({_CONTROLS})$|/({_CONTROLS})s?([-_]?(\d|images?|maps?))?/", "twins"),
    _Convention(THUMBNAIL, r"/_?thumb(nail)?s/", "twins"),
    _Convention(SAMPLE, r"/(samples?|sample[-_]images|validation_images)/", "no caption"),
    _Convention(CLASS, r"/(class|prior)/", "no caption"),
)
_SUFFIX = re.compile(rf"{_MASK_SUFFIX}|[-_.]({_CONTROLS})$")
_MODEL_FILES = (".safetensors", ".ckpt", "model_index.json")
_PREVIEW_IMAGE = re.compile(r"(.*/)?images/\d{6}(-mask|-reference-\d+)?\.png")


class Leftovers(NamedTuple):
    sorts: dict[str, str]
    """What each one is, by its path."""
    doubtful: list[str]
    """The images that only their captions keep from being taken for masks or control images."""


def find_leftovers(
    images: list[str], captioned: Collection[str], source: SourceConfig, files: Collection[str] = ()
) -> Leftovers:
    """Find the leftovers among the images. A convention that would leave no image is not applied.

    `files` are all paths in the source, some of which show that a folder is a trainer's output.
    """
    found = {
        path: "preview image"
        for path in images
        if (match := _PREVIEW_IMAGE.fullmatch(path)) and match[1] and f"{match[1]}samples.jsonl" in files
    }
    found = found if len(found) < len(images) else {}
    names = {path: f"/{without_extension(path).lower()}" for path in images if path not in found}
    weights = {f"/{path.lower()}".rpartition("/")[0] for path in files if path.endswith(_MODEL_FILES)}
    doubtful: list[str] = []
    for what, pattern, evidence in _CONVENTIONS:
        search = re.compile(pattern).search
        matches = {path: match for path, name in names.items() if (match := search(name))}
        if not matches or (what == CLASS and source.regularisation):
            continue
        if evidence == "twins":
            others = [name for path, name in names.items() if path not in matches]
            others += [owner for name in others if source.references for owner in owner_names(name)]
            suspects = _with_twins(matches, set(map(_base, others)))
        elif evidence == "name" or (evidence == "no caption" and any(path in captioned for path in names)):
            suspects = list(matches)
        else:
            suspects = [path for path, match in matches.items() if match.string[: match.start()] in weights]
        if evidence != "name":
            bare = [path for path in suspects if path not in captioned]
            if 2 * len(bare) <= len(suspects):
                doubtful += suspects if evidence == "twins" else []
                continue
            suspects = bare
        if len(suspects) < len(names):
            found |= dict.fromkeys(suspects, what)
            names = {path: name for path, name in names.items() if path not in found}
    return Leftovers(found, doubtful)


def masked_by(name: str) -> str | None:
    """The image that a mask with this name belongs to, both without extension. None if it is no mask's name."""
    image = re.sub(f"{_MASK_SUFFIX}|{_MASK_FOLDER}", "", f"/{name}", flags=re.IGNORECASE)[1:]
    return image if image != name else None


def controlled_by(name: str) -> str | None:
    """The image that a control image or reference with this name belongs to, such as `a` for `a_depth`."""
    image = re.sub(rf"[-_.]({_CONTROLS}|condlabel|ref(erence)?|before|source|input)$", "", name, flags=re.IGNORECASE)
    return image if image != name else None


def describe_use(what: str, index: int, folder: str) -> str:
    """One sentence on how to use the leftovers of this sort."""
    key = f"data.sources.{index}"
    better = {
        MASK: f"To weight the loss with them, set {key}.mask={folder}; to",
        CONTROL: f"For an editing model or a ControlNet, name their folder, column or ending in {key}.references; to",
        CLASS: "For prior preservation, give their folder a source with `regularisation: true`; to",
    }
    start = better.get(what, "Their names or the metadata mark them as such; to")
    return f"{start} train on them as ordinary images, set {key}.include_all=true."


def _with_twins(matches: dict[str, re.Match[str]], others: set[str]) -> list[str]:
    by_folder: dict[str, list[str]] = {}
    for path in matches:
        by_folder.setdefault(posixpath.dirname(path), []).append(path)

    def are_twins(paths: list[str]) -> bool:
        return 2 * sum(_SUFFIX.sub("", _base(matches[path].string)) in others for path in paths) >= len(paths)

    return [path for paths in by_folder.values() if are_twins(paths) for path in paths]


def _base(name: str) -> str:
    return name.rpartition("/")[2]


def posters_among(paths: Collection[str]) -> set[str]:
    """The images that are named like a video: the thumbnails of downloaders, and other trainers' first frames."""
    videos = {without_extension(path) for path in paths if extension(path) in VIDEO_EXTENSIONS}
    return {path for path in paths if without_extension(path) in videos and extension(path) not in VIDEO_EXTENSIONS}
