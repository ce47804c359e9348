"""Judged boxes, added to those that a head has been taught so far."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import torch
from msgspec.structs import replace

from detector_ood.core.boxes import Boxes, even_sample
from detector_ood.core.errors import OODError, listing
from detector_ood.core.names import name_key
from detector_ood.fitting.teach import metric, taught_score
from detector_ood.score.checkpoint import Checkpoint
from detector_ood.score.lesson import SAME
from detector_ood.score.memory import FAMILIAR, Examples, side_by_side

log = logging.getLogger(__name__)
MAX_EXAMPLES = 2000


class Answer(NamedTuple):
    boxes: Boxes
    name: str | None  # None for boxes that are fine
    places: Sequence[str]  # where each is, for messages


def _key(name: str) -> str:
    """A guess that was confirmed may have kept its question mark."""
    return name_key(name.rstrip("?"))


def taught(checkpoint: Checkpoint, answers: Sequence[Answer]) -> Checkpoint:
    info, score, _, _, memory, earlier = checkpoint
    if memory is None:
        raise OODError(
            "This head is from before teaching, and has kept no familiar boxes to recalibrate on. Calibrate it once on "
            "some ordinary images (`head.calibrate`, `detector-ood calibrate`), or fit it anew, and then teach it."
        )
    if not (answers := [each for each in answers if len(each.boxes)]):
        raise OODError("There is nothing to teach: no box is marked as unknown or as fine.")
    sizes = {name: info.view_sizes[name] for name in score.teachable_views(info.view_sizes)}
    spellings: dict[str, str] = {}
    for name in (*info.taught_names, *(each.name for each in answers if each.name is not None)):
        spellings.setdefault(_key(name), name.rstrip("?") or name)
    names, keys = list(spellings.values()), list(spellings)
    parts = [
        Examples(
            score.known(boxes.labels),
            side_by_side(boxes.views, list(sizes)).clamp(-6e4, 6e4).half(),
            torch.full((len(boxes),), FAMILIAR if name is None else keys.index(_key(name))),
            boxes.images,
        )
        for boxes, name, _ in answers
    ]
    new, places = sum(parts[1:], parts[0]), [place for each in answers for place in each.places]
    centre, scale = metric(memory, sizes)

    def same(first: Examples, second: Examples) -> torch.Tensor:
        """(M, 2) the pairs of rows that a lesson could not tell apart."""
        ours, theirs = ((each.features.float() - centre) * scale for each in (first, second))
        blocks = [torch.cdist(block, theirs).square() < SAME / 10 for block in ours.split(1024)]
        return torch.cat(blocks).nonzero()

    def verdict(row: int) -> str:
        return "fine" if new.names[row] == FAMILIAR else repr(names[new.names[row]])

    pairs = same(new, new)
    pairs = pairs[pairs[:, 0] < pairs[:, 1]]
    if clashes := pairs[new.names[pairs[:, 0]] != new.names[pairs[:, 1]]].tolist():
        told = listing((f"{places[first]} is {verdict(first)} and {verdict(second)}" for first, second in clashes), 3)
        raise OODError(f"Answers contradict each other ({len(clashes):,}): {told}. Keep one answer for each box.")
    if earlier:
        repeated = same(new, earlier)
        if changed := repeated[new.names[repeated[:, 0]] != earlier.names[repeated[:, 1]], 0].unique().tolist():
            told = listing((f"{places[row]} is now {verdict(row)}" for row in changed), 3)
            log.warning("Answers contradict earlier teaching (%d), and replace it: %s", len(changed), told)
        earlier = earlier[~torch.isin(torch.arange(len(earlier)), repeated[:, 1])]
    new = new[~torch.isin(torch.arange(len(new)), pairs[:, 1])]
    examples = earlier + new if earlier else new
    if len(examples) > MAX_EXAMPLES:
        log.warning(
            "Keeping %s of %s examples; the commonest kinds are thinned", f"{MAX_EXAMPLES:,}", f"{len(examples):,}"
        )
        examples = examples[torch.from_numpy(even_sample(examples.names.numpy() - FAMILIAR, MAX_EXAMPLES, 0))]
    score = taught_score(score, memory, examples, sizes)
    return checkpoint._replace(info=replace(info, taught_names=names), score=score, examples=examples)
