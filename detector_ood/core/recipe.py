"""Recipes: which views a head reads, and how it models them. The named ones are the YAML files of `configs/`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from detector_ood.core.errors import OODError, listing
from detector_ood.core.files import StrPath, read_yaml
from detector_ood.core.flow_spec import Amount, FlowSpec, Rate, TrainingSpec
from detector_ood.core.views import JOINT, LOGITS, SIZE

# The paper's seven flows, as (base, loss).
VARIANTS = {
    "gaussian": ("gaussian", "ml"),
    "mog": ("mog", "ml"),
    "rsb": ("rsb", "ml"),
    "mog_cls": ("mog", "cls"),
    "mog_ib": ("mog", "ib"),
    "crsb_cls": ("crsb", "cls"),
    "crsb_ib": ("crsb", "ib"),
}
_TRUTH = {"yes": True, "no": False, "on": True, "off": False}
_MAX_EXTENDS = 8


class EncoderSpec(Struct, frozen=True, forbid_unknown_fields=True):
    name: str = "facebook/dinov2-small"
    revision: str | None = None
    crop_size: Annotated[int, Meta(ge=14, le=1024)] = 98
    context: bool = False  # crop a little more than the box, and never a sliver or a speck
    reads_text: bool = False  # a vision-language model, whose vector for the crop can be compared with words


class Recipe(Struct, frozen=True, forbid_unknown_fields=True):
    name: str = "custom"
    view: str = LOGITS  # what the single flow reads, where there are no terms
    terms: dict[str, dict[str, Amount]] = msgspec.field(default_factory=dict)  # each view's terms, with their weights
    learn: list[str] = msgspec.field(default_factory=list)  # the views whose terms' weights are learnt when fitting
    fallback: dict[str, dict[str, Amount]] = msgspec.field(default_factory=dict)  # the terms for classes without boxes
    few_classes: dict[str, Amount] = msgspec.field(
        default_factory=dict
    )  # factors on views' weights, for such detectors
    credit: Annotated[float, Meta(ge=0, le=10)] = 0.0  # up to how many deviations a term can speak for a box
    relief: Annotated[float, Meta(ge=0, le=10)] = 0.0  # a factor on what a poor picture is expected to cost a box
    doubt: Rate = 1.0  # the share of familiar boxes, lowest first, for which a second network is asked
    rank: Annotated[int, Meta(ge=1, le=256)] = 256  # the leading directions that are kept of a view
    subspace: Annotated[int, Meta(ge=1, le=256)] = 32  # the dimensions of a term's flow
    flow: FlowSpec = FlowSpec()
    training: TrainingSpec = TrainingSpec()
    encoder: EncoderSpec = EncoderSpec()
    variants: dict[str, dict[str, dict[str, str]]] = msgspec.field(
        default_factory=dict
    )  # settings that differ by variant

    @property
    def has_terms(self) -> bool:
        return any(any(terms.values()) for terms in self.terms.values())

    @property
    def weights(self) -> dict[str, dict[str, float]]:
        """The terms in use, by view. The paper's single flow is the case of one term."""
        used = {view: {term: weight for term, weight in each.items() if weight} for view, each in self.terms.items()}
        return {view: each for view, each in used.items() if each} or {self.view: {"likelihood": 1}}

    @property
    def views(self) -> list[str]:
        fallback = (view for view, each in self.fallback.items() if any(each.values()))
        names = dict.fromkeys([*self.weights, *fallback, *([SIZE] if self.has_terms else [])])
        return [name for name in names if name != JOINT]

    def changed(self, changes: Mapping[str, Any]) -> "Recipe":
        return _checked(_merged(msgspec.to_builtins(self), changes), f"The recipe {self.name!r}")

    def variant(self, name: str) -> "Recipe":
        """The same recipe with one of the paper's seven pairs of base and loss."""
        if name not in VARIANTS:
            raise OODError(f"There is no flow variant {name!r}. Choose from {listing(VARIANTS)}.")
        base, loss = VARIANTS[name]
        flow = {"base": base, "loss": loss} | ({} if name == "crsb_ib" else {"class_term": "equation"})
        return self.changed(_merged({"flow": flow}, self.variants.get(name, {})))


def named_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(str(files("detector_ood_configs"))).glob("*.yaml"))}


def load_recipe(recipe: StrPath | Recipe, settings: Sequence[str] = ()) -> Recipe:
    """A recipe by name or from a YAML file, changed by `settings` such as `flow.beta=10`."""
    if not isinstance(recipe, Recipe):
        recipe = _checked(_content(str(recipe), Path(), _MAX_EXTENDS) | {"name": Path(recipe).stem}, str(recipe))
    changes: dict[str, Any] = {}
    for setting in settings:
        key, separator, value = setting.partition("=")
        if not separator:
            raise OODError(f"The setting {setting!r} should look like flow.beta=10.")
        change: Any = list(filter(None, value.split(","))) if key == "learn" else value
        for part in reversed(key.split(".")):
            change = {part: change}
        changes = _merged(changes, change)
    return recipe.changed(changes)


def _content(name: str, folder: Path, depth: int) -> dict[str, Any]:
    path = named_recipes().get(name, folder / name)
    if not path.is_file():
        raise OODError(f"There is no recipe {name!r}. Give a YAML file, or one of {listing(named_recipes())}.")
    content = read_yaml(path)
    if (parent := content.pop("extends", None)) is None:
        return content
    if not isinstance(parent, str) or not depth:
        raise OODError(f"{path}: `extends` should name one recipe, at most {_MAX_EXTENDS} deep and not in a circle.")
    return _merged(_content(parent, path.parent, depth - 1), content)


def _merged(old: Mapping[str, Any], new: Mapping[str, Any], depth: int = 3) -> dict[str, Any]:
    merged = dict(old)
    if "name" in new and "revision" in old:  # a revision belongs to one model
        merged["revision"] = None
    for key, value in new.items():
        both_nest = depth and isinstance(value, Mapping) and isinstance(old.get(key), Mapping)
        merged[key] = _merged(old[key], value, depth - 1) if both_nest else value
    return merged


def _typed(value: Any, key: str = "", depth: int = 3) -> Any:
    """YAML is read as text. Numbers and truth values are then taken as people write them: `.5`, `1e3`, `yes`."""
    if isinstance(value, Mapping) and depth and key != "variants":
        return {name: _typed(each, name, depth - 1) for name, each in value.items()}
    if isinstance(value, str) and key == "revision":
        return None if value in ("", "null", "~") else value
    if isinstance(value, str) and key not in ("name", "view"):
        with suppress(ValueError):
            return int(number) if (number := float(value)).is_integer() else number
        return _TRUTH.get(value.lower(), value)
    return value


def _checked(content: Mapping[str, Any], source: str) -> Recipe:
    try:
        return msgspec.convert(_typed(content), Recipe, strict=False)
    except msgspec.ValidationError as error:
        raise OODError(f"{source} is not a valid recipe: {error}. docs/recipes.md lists the settings.") from error
