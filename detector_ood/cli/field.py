"""The commands that learn from the field: `discover` and `teach`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from detector_ood.cli.heads import Checkpoint
from detector_ood.cli.options import BatchSize, Detector, Device, Head, Rate, check_output, show
from detector_ood.core.defaults import DEFAULT_RATE
from detector_ood.core.errors import printable
from detector_ood.core.files import refuse_overwriting
from detector_ood.core.outputs import GROUPS, HEAD, PAGE


def discover(
    data: Annotated[Path, Argument(help="Photos, a video, or a folder of records.")],
    flow: Annotated[Path | None, Option(help="A head's checkpoint. One for DETR ships with the package.")] = None,
    detector: Detector = None,
    out: Annotated[Path, Option("--out", "-o", help="The folder for the page, the COCO file and the records.")] = Path(
        "runs/discover"
    ),
    second_network: Annotated[str, Option(help="auto, words (which also names the groups), encoder or none.")] = "auto",
    max_boxes: Annotated[int, Option(min=1, help="The most that the page shows.")] = 5000,
    false_alarm_rate: Rate = DEFAULT_RATE,
    batch_size: BatchSize = 1,
    device: Device = None,
) -> None:
    """Group the flagged boxes, and write a page on which to say what they are."""
    from detector_ood.api.discover import discover
    from detector_ood.api.scorer import shipped_head
    from detector_ood.cli.sources import Sources

    page, coco, sources = out / "review.html", out / "groups.json", Sources(detector, None, None, device)
    PAGE.check(page)
    GROUPS.check(coco)
    source, adapter = (data, None) if sources.are_records(data) else (sources.dataset(data, None), sources.adapter)
    groups = discover(
        source,
        flow or shipped_head(sources.adapter),
        adapter,
        false_alarm_rate=false_alarm_rate,
        second_network=second_network,
        out=out / "records",
        batch_size=batch_size,
    )
    print(printable(f"Of {len(groups.records):,} boxes, {sum(map(len, groups)):,} are flagged.\n\n{groups!r}\n"))
    if not groups:
        return
    groups.save_page(page, max_boxes)
    print(printable(f"Open {page}, save your answers, and give them to `detector-ood teach`."))
    print(printable(f"For a labelling tool, {coco} names the images from {groups.save_coco(coco)}."))
    print(printable(f"To teach from that tool's export, add --records {out / 'records' if adapter else data}."))


def teach(
    checkpoint: Head,
    answers: Annotated[Path, Argument(help="The file that the review page saved, or a labelled COCO file.")],
    out: Checkpoint,
    records: Annotated[Path | None, Option(help="For a COCO file: the records of its images.")] = None,
) -> None:
    """Make a new head that flags things like the unknown examples, and accepts things like the fine ones."""
    from detector_ood.api.head import OODHead
    from detector_ood.reports.tables import head_tables

    check_output(out, HEAD, ".safetensors")
    refuse_overwriting([out], [checkpoint])
    head = OODHead.load(checkpoint).teach(answers=answers, records=records)
    head.save(out)
    show(*head_tables(head.info, head.score, head.taught))
    print(f"\nThe head is in {out}")
