"""Where boxes came from: which weights found them, how they were prepared, and in which images."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np

from detector_ood.core.errors import OODError, listing
from detector_ood.core.fingerprint import difference
from detector_ood.core.recipe import EncoderSpec

log = logging.getLogger(__name__)


class DetectorInfo(msgspec.Struct, frozen=True):
    name: str
    class_names: list[str]
    activation: str
    class_columns: tuple[int, int]  # the range of logits that are classes
    fingerprint: list[list[float]]
    preparation: dict[str, str] = {}  # the settings that turned images into its input; empty if they are not known

    @property
    def first_class(self) -> int:
        """The lowest label that is a class, and not the background."""
        start, stop = self.class_columns
        return len(self.class_names) - (stop - start)


@dataclass(frozen=True)
class Provenance:
    """Of a head or of records. What is None is not known, and agrees with anything."""

    subject: str  # for messages: "the head", "the test records"
    detector: DetectorInfo | None = None
    encoder: EncoderSpec | None = None
    images: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # hashes of their files

    @property
    def _opening(self) -> str:
        return self.subject[0].upper() + self.subject[1:]

    def has_weights(self, fingerprint: Sequence[Sequence[float]] | np.ndarray) -> bool:
        return self.detector is not None and not difference(self.detector.fingerprint, fingerprint)

    def check_weights(self, fingerprint: Sequence[Sequence[float]] | np.ndarray, subject: str = "this one") -> None:
        if self.detector and (reason := difference(self.detector.fingerprint, fingerprint)):
            raise OODError(
                f"{self._opening} came from another detector ({self.detector.name} with the classes "
                f"{listing(self.detector.class_names, 5)}) than {subject}: {reason}. Use the same weights for both."
            )

    def other_preparation(self, preparation: Mapping[str, str], subject: str) -> str | None:
        """In words, how images were prepared otherwise, or None if they were not."""
        own = self.detector.preparation if self.detector else {}
        if not (changed := [name for name in own if own[name] != preparation.get(name, own[name])]):
            return None
        ours, theirs = (", ".join(f"{name}={each[name]}" for name in changed) for each in (own, preparation))
        return f"Images were prepared with {ours} for {self.subject}, but with {theirs} for {subject}."

    def check_preparation(self, preparation: Mapping[str, str], subject: str) -> None:
        if reason := self.other_preparation(preparation, subject):
            raise OODError(f"{reason} Use one setting for both, or extract anew into another folder.")

    def note_preparation(self, preparation: Mapping[str, str], subject: str) -> None:
        """For a head, which may be tried on anything."""
        if reason := self.other_preparation(preparation, subject):
            log.warning("%s The false-alarm rate holds for the first only, until you calibrate.", reason)

    def check_alike(self, other: "Provenance", any_preparation: bool = False) -> None:
        """Raise unless the views of both mean the same."""
        if other.detector:
            self.check_weights(other.detector.fingerprint, other.subject)
            if not any_preparation:
                self.check_preparation(other.detector.preparation, other.subject)
        if self.encoder and other.encoder and self.encoder != other.encoder:
            raise OODError(
                f"{self._opening} came from {self.encoder}, but {other.subject} from {other.encoder}. "
                "Extract both with one recipe."
            )

    def check_apart(self, other: "Provenance", harm: str = "would flatter the figures") -> None:
        """Raise if the two share an image, even under another name."""
        if shared := int(np.isin(other.images, self.images).sum()):
            raise OODError(
                f"{shared:,} of the {len(other.images):,} images of {other.subject} also went into {self.subject}, "
                f"which {harm}. Use other images."
            )
