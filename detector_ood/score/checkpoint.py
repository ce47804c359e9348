"""A head as one safetensors file with JSON metadata. Nothing in it is code."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash
from msgspec.structs import replace
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from detector_ood.core.errors import OODError, listing
from detector_ood.core.files import MIB, StrPath
from detector_ood.core.outputs import HEAD
from detector_ood.core.versions import decode_versioned
from detector_ood.score.calibration import Calibration
from detector_ood.score.info import FORMAT_VERSION, HeadInfo
from detector_ood.score.lesson import Lesson
from detector_ood.score.memory import Examples, Memory
from detector_ood.score.migration import from_format_1
from detector_ood.score.relief import Relief
from detector_ood.score.score import Score
from detector_ood.score.sum import TermSum
from detector_ood.terms import NAMES

MAX_CHECKPOINT_BYTES = 1024 * MIB
MAX_SEEN_IMAGES = 50_000  # beyond, the lowest hashes are a random sample, which still finds any sizeable overlap
_KEY = "detector_ood"


class Checkpoint(NamedTuple):
    info: HeadInfo
    score: Score
    fit_images: Tensor  # hashes, so that evaluation can refuse them
    site_images: Tensor  # those of a later calibration
    memory: Memory | None = None  # format 1 has none
    examples: Examples | None = None


class _Layout(msgspec.Struct):
    terms: dict[str, list[str]]
    checksum: str
    fallback: dict[str, list[str]] | None = None
    relief: list[str] | None = None  # its views
    lesson: list[str] | None = None


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    digest = xxhash.xxh3_64()
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].numpy().tobytes())
    return digest.hexdigest()


def write_checkpoint(checkpoint: Checkpoint, path: StrPath) -> None:
    info, score, fit_images, site_images, memory, examples = checkpoint
    state = {**score.state_dict(), "fit_images": fit_images, "site_images": site_images}
    for prefix, rows in (("memory", memory), ("examples", examples)):
        state |= rows.state(prefix) if rows else {}
    tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in state.items()}
    layout = _Layout(
        score.sum.terms,
        _checksum(tensors),
        score.fallback.terms if score.fallback else None,
        *(part.view_names if part else None for part in (score.relief, score.lesson)),
    )
    notes = {_KEY: replace(info, format_version=FORMAT_VERSION), "layout": layout}
    HEAD.write(path, save(tensors, {key: msgspec.json.encode(value).decode() for key, value in notes.items()}))


def read_checkpoint(location: StrPath) -> Checkpoint:
    path = Path(location)
    if not path.is_file():
        raise OODError(
            f"The checkpoint {path} does not exist. Check the path, or make one with `fit_ood` or `detector-ood fit`."
        )
    if path.stat().st_size > MAX_CHECKPOINT_BYTES:
        raise OODError(f"{path} is larger than any head ({MAX_CHECKPOINT_BYTES // MIB:,} MiB). Check the path.")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if _KEY not in metadata:
                raise OODError(f"{path} is not a head; it may be a detector's weights. Give the file that `fit` wrote.")
            info = decode_versioned(metadata[_KEY], HeadInfo, FORMAT_VERSION, path)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        layout = msgspec.json.decode(metadata["layout"], type=_Layout)
        if layout.checksum != _checksum(tensors):
            raise ValueError("its checksum does not match")
        terms, images = layout.terms, (tensors.pop("fit_images"), tensors.pop("site_images"))
        kept = Memory.taken_from(tensors, "memory"), Examples.taken_from(tensors, "examples")
        if info.format_version == 1:
            terms, tensors = from_format_1(info, metadata["layout"], tensors)
        if absent := {name for names in (*terms.values(), *(layout.fallback or {}).values()) for name in names} - set(
            NAMES
        ):
            raise OODError(
                f"{path} has the term {listing(absent)}, which this installation lacks. Upgrade detector-ood."
            )
        term_sum = TermSum(terms, info.recipe, standardised="sum.standardiser.offsets" in tensors)
        fallback = TermSum(layout.fallback, info.recipe, standardised=False) if layout.fallback else None
        score = Score(
            term_sum,
            fallback,
            Calibration(),
            Relief(layout.relief) if layout.relief else None,
            Lesson(layout.lesson) if layout.lesson else None,
        )
        score.load_state_dict(tensors)
        return Checkpoint(info, score, *images, *kept)
    except OODError:
        raise
    except (
        SafetensorError,
        msgspec.DecodeError,
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
        RuntimeError,
    ) as error:
        cause = str(error).partition("\n")[0]
        raise OODError(
            f"{path} is truncated, damaged or not a checkpoint ({cause}). Copy it again, or refit."
        ) from error
