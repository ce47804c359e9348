"""The tables of docs/teaching.md, from stored records: `python -m benchmarks.field [TABLE ...]`.

Examples come from the even half of the test images, and the odd half is judged.
With HALF=design, both come from the even one.
"""

import logging
import os
import sys
import time
from functools import cache

import numpy as np
import torch

from benchmarks.accuracy import Rows, correct, half, head, judged, percent, print_table, records, unlabelled
from benchmarks.suite import PAIRS
from detector_ood import OODHead, Records, discover
from detector_ood.records.matching import Outcome

NAMES = [*PAIRS, "aquarium"]
DRAWS = 5


@cache
def halves(name: str) -> tuple[Records, Records]:
    test = records(name, "test")
    if os.environ.get("HALF") != "design":
        return half(test, 0), half(test, 1)
    quarter = test.image_ids[test.image] % 4
    return test[quarter == 0], test[quarter == 2]


def drawn(boxes: Records, count: int, seed: int) -> Records:
    return boxes[np.random.default_rng(seed).permutation(len(boxes))[:count]]


def unknown(name: str) -> Records:
    return halves(name)[0][halves(name)[0].outcome == Outcome.UNKNOWN]


@cache
def taught(name: str, count: int, wrong: int = 0) -> list[OODHead]:
    def examples(seed: int) -> dict[str, Records]:
        return {
            "right": drawn(unknown(name), count - wrong, seed),
            "wrong": drawn(correct(halves(name)[0]), wrong, seed),
        }

    return [head(name).teach(examples(seed)) for seed in range(DRAWS)]


def teaching() -> Rows:
    """Mean of five draws, %"""

    def cell(name: str, heads: list[OODHead], figure: str = "caught", digits: int = 0) -> str:
        return percent(np.mean([judged(each, halves(name)[1])[figure] for each in heads]), digits)

    def as_taught(name: str) -> str:
        strange, fine = drawn(unknown(name), 50, 0), drawn(correct(halves(name)[0]), 50, 0)
        new = head(name).teach(strange, fine)
        flags = new(strange.views, strange.labels).is_ood, ~new(fine.views, fine.labels).is_ood
        return percent(torch.cat(flags).float().mean().item())

    def untaught(name: str) -> str:
        """Each common unknown class is taught in turn, and the others are judged."""
        pool, test = unknown(name), halves(name)[1]
        changes = []
        for kind in np.flatnonzero(np.bincount(pool.truth) >= 5):
            others = test[test.truth != kind]
            after = [head(name).teach(drawn(pool[pool.truth == kind], 20, seed)) for seed in range(2)]
            changes.append(
                np.mean([judged(each, others)["caught"] for each in after]) - judged(head(name), others)["caught"]
            )
        return f"{100 * np.nanmean(changes):+.0f}"

    def named(name: str) -> str:
        test, new = halves(name)[1], head(name).teach(drawn(unknown(name), 20, 0))
        test = test[test.outcome == Outcome.UNKNOWN]
        names = new(test.views, test.labels).looks_like
        return percent((names == np.array(test.truth_names)[test.truth])[names != ""].mean())

    def seconds(name: str) -> str:
        boxes, start = drawn(halves(name)[0], 100, 0), time.process_time()
        head(name).teach(boxes)
        return f"{time.process_time() - start:.1f}"

    yield "Caught, untaught", lambda name: cell(name, [head(name)])
    for count in (1, 5, 20):
        yield f"Caught after {count} unknown box{'es' * (count > 1)}", lambda name, n=count: cell(name, taught(name, n))
    yield "Caught after 20, of which 2 are in fact familiar", lambda name: cell(name, taught(name, 20, 2))
    yield "Unknown flagged after 20", lambda name: cell(name, taught(name, 20), "unknown_flagged")
    yield "Familiar flagged after 20", lambda name: cell(name, taught(name, 20), "correct_flagged", 1)
    yield "Names that are right after 20", named
    yield "Examples judged as taught, of 50 unknown and 50 fine", as_taught
    yield "Change in caught for the classes not taught", untaught
    yield "Seconds to teach 100 boxes", seconds


def discovery() -> Rows:
    """Best group for each animal: its place; its purity, %, among boxes on an animal (among all its boxes)"""

    def cell(name: str, choice: str) -> str:
        field = half(records(name, "test"), int(os.environ.get("HALF") != "design"))
        blind = unlabelled(field if choice == "words" else field.only(head(name).info.view_sizes))
        truths = [
            field.truth[group.rows]
            for group in discover(blind, head(name), second_network=choice)
            if not group.is_mixed
        ]
        found = []
        for animal in ("rhino", "buffalo"):
            counts = [(each == field.truth_names.index(animal)).sum() for each in truths]
            place = int(np.argmax(counts))
            purities = (percent(counts[place] / total) for total in ((truths[place] >= 0).sum(), len(truths[place])))
            found.append("{} {}.; {} ({}) of {} boxes".format(animal, place + 1, *purities, len(truths[place])))
        return "<br>".join(found) + f"<br>{len(truths)} groups"

    for choice in ("words", "encoder", "none"):
        yield f"`{choice}`", lambda name, choice=choice: cell(name, choice)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    tables = {"teaching": (teaching, NAMES, NAMES), "discovery": (discovery, NAMES[:2], ())}
    for each in sys.argv[1:] or tables:
        print_table(*tables[each])
