"""Pascal VOC XML files. Coordinates are taken as written, as labelling tools and converters do."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers.expat import ExpatError, ParserCreate

from detector_ood.core.errors import OODError
from detector_ood.core.files import MIB, check_size, read_lines
from detector_ood.data.dataset import Annotation, DatasetBuilder, turned
from detector_ood.data.images import files_below, images_among, is_image
from detector_ood.data.locate import ImageFinder, Namesakes

MAX_XML_BYTES = 16 * MIB


def _text(element: Element, tag: str) -> str:
    return (element.findtext(tag) or "").strip()


def _number(element: Element, tag: str, default: str = "") -> float:
    text = _text(element, tag) or default
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"<{tag}> holds {text[:40]!r}, not a number") from None


def parse_object(element: Element, where: str) -> Annotation:
    """One `<object>`. Only its own `<bndbox>` counts, not those of its parts."""
    try:
        if not (name := _text(element, "name")):
            raise ValueError("it has no <name>")
        x0, y0, x1, y1 = (_number(element, f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax"))
        rotation = _number(element, "attributes/attribute[name='rotation']/value", "0")
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None
    box = min(x0, x1), min(y0, y1), max(x1, x0), max(y1, y0)  # a box dragged backwards is the same box
    return Annotation(
        where, name, turned(box, rotation), difficult=_text(element, "difficult").lower() in ("1", "1.0", "true")
    )


def _tree(content: bytes) -> Element:
    def refuse(*declaration: object) -> None:
        raise ValueError("it declares an entity, which could expand without bound")

    builder, parser = TreeBuilder(), ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler = builder.start, builder.end
    parser.CharacterDataHandler, parser.EntityDeclHandler = builder.data, refuse
    parser.Parse(content, True)
    return builder.close()


def _parse(path: Path) -> tuple[str, tuple[float, float], list[Annotation]]:
    check_size(path, MAX_XML_BYTES)
    try:
        root = _tree(path.read_bytes())
        if root.tag != "annotation":
            raise ValueError(f"its root is <{root.tag}>, not <annotation>. Export as Pascal VOC, COCO or YOLO")
        size = _number(root, "size/width", "0"), _number(root, "size/height", "0")
        objects = [parse_object(each, f"object {n}") for n, each in enumerate(root.iterfind("object"), 1)]
    except (ExpatError, ValueError, LookupError) as error:
        raise OODError(f"{path} is not a valid Pascal VOC file: {error}.") from error
    return _text(root, "filename"), size, objects


def read_voc(root: Path, files: Sequence[Path], builder: DatasetBuilder) -> set[Path]:
    """Read XML files whose images lie below `root`. Returns those images."""
    finder = ImageFinder(root, [root / "JPEGImages", root / "images"])
    missing, images = [], set()
    for path in files:
        written, size, objects = _parse(path)
        # Files are renamed in pairs and <filename> goes stale, so the XML file's own name comes first.
        suffix = Path(written).suffix if is_image(Path(written)) else ".jpg"
        twin = path.relative_to(root).with_suffix(suffix)
        if image := finder.find(str(twin), path) or (finder.find(written, path) if written else None):
            builder.add(image, path, objects, stated_size=size)
            images.add(image)
        else:
            missing.append(written or path.stem)
    builder.lack(files[0].parent if files else root, missing, len(files), root)
    return images


def read_voc_folder(root: Path, files: Sequence[Path], builder: DatasetBuilder) -> None:
    labelled = read_voc(root, files, builder)
    folders = {image.parent for image in labelled}
    # labelImg writes no file for an image without objects.
    for image in images_among([file for file in files_below(root) if file.parent in folders], builder.notes):
        if image not in labelled:
            builder.add(image, image)
            builder.notes["images without a label file (read as holding no object)"] += 1


def read_voc_image_sets(files: Sequence[Path], image_sets: Sequence[Path], builder: DatasetBuilder) -> None:
    """One split, from each `ImageSets/Main/SPLIT.txt`: a VOCdevkit has one a year."""
    for image_set in image_sets:
        root, chosen = image_set.parents[2], []
        own = Namesakes(path for path in files if path.is_relative_to(root))
        for line in read_lines(image_set):
            written = PurePosixPath("Annotations", line.replace("\\", "/"))
            if len(found := own.of(written, written.stem if is_image(Path(written)) else written.name)) != 1:
                raise OODError(
                    f"{image_set}: {line!r} has {len(found)} XML files, not one. Correct or remove the line."
                )
            chosen += found
        read_voc(root, chosen, builder)
