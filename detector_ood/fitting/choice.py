"""Which terms and classes some boxes can support."""

from collections import Counter
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from detector_ood.core.boxes import Boxes
from detector_ood.core.errors import OODError, listing
from detector_ood.core.recipe import Recipe
from detector_ood.core.views import JOINT, Source, evidence, from_source, needs_encoder
from detector_ood.fitting.cross_fit import Weights
from detector_ood.terms import term_class
from detector_ood.terms.parts.flow_term import FlowTerm
from detector_ood.terms.parts.prototypes import PrototypeTerm
from detector_ood.terms.parts.term import Setting

_MIN_CLASS_BOXES, _MIN_CLASS_IMAGES, _MIN_COVERED = 10, 5, 20
_SOME_RIVALS = 7  # with so many, the weights are halfway between those for few classes and for many


def check_terms(recipe: Recipe) -> None:
    for terms in (*recipe.terms.values(), *recipe.fallback.values()):
        for name in terms:
            term_class(name)


def for_views_at_hand(recipe: Recipe, boxes: Boxes) -> Recipe:
    """A lone view gets all of the recipe's terms. If the recipe names none of the views, each of them does."""
    named = [name for name in recipe.weights if name in boxes.views]
    if not recipe.has_terms or len(named) > 1 or needs_encoder(recipe.views):
        return recipe
    all_terms: Any = sum(map(Counter, recipe.terms.values()), Counter())
    return replace(recipe, terms={name: dict(all_terms) for name in named or evidence(boxes.views)})


def serving_terms(wanted: Weights, boxes: Boxes, setting: Setting, required_by: Recipe | None = None) -> Weights:
    """The wanted terms of the views at hand, each as far as it can serve here."""
    weights: dict[str, dict[str, float]] = {}
    at_hand = [view for view in wanted if view in boxes.views]
    for view in (*at_hand, JOINT) if JOINT in wanted and at_hand else at_hand:
        for term, weight in wanted[view].items():
            for name, share in term_class(term).serving(term, view, setting).items():
                if weight * share:
                    own = weights.setdefault(view, {})
                    own[name] = own.get(name, 0) + weight * share
    if required_by and not (weights and weights.keys() >= set(from_source(Source.PICTURE, wanted))):
        raise OODError(
            f"The recipe {required_by.name!r} reads the views {listing(required_by.views)}, but there is only "
            f"{listing(boxes.views)}. Extract with that recipe's views (--recipe), or choose another recipe."
        )
    return weights


def for_class_count(weights: Weights, recipe: Recipe, setting: Setting) -> Weights:
    """A strange object shows in the logits as a likeness to other classes. With few of those, features must tell."""
    rivals = (setting.logits.class_count if setting.logits else setting.class_count) - 1
    few = _SOME_RIVALS**2 / (rivals**2 + _SOME_RIVALS**2)
    factors = {view: 1 + few * (recipe.few_classes.get(view, 1) - 1) for view in weights}
    return {view: {name: weight * factors[view] for name, weight in terms.items()} for view, terms in weights.items()}


def without_memory(weights: Weights) -> dict[str, Any]:
    """With a Gaussian in place of each term that could learn a cluster of unknowns by heart."""
    plain: dict[str, Any] = {view: Counter() for view in weights if view != JOINT}
    for view, terms in plain.items():
        for name, weight in weights[view].items():
            terms["gaussian" if issubclass(term_class(name), FlowTerm | PrototypeTerm) else name] += weight
    return plain


def covered_labels(boxes: Boxes, label_count: int, has_fallback: bool) -> Tensor:
    """(L + 1,) Where there is a fallback, a class needs enough boxes, in images that are not copies of each other."""
    counts = boxes.labels.bincount(minlength=label_count + 1)
    if not has_fallback:
        return counts > 0
    images = torch.stack([boxes.labels, boxes.groups]).unique(dim=1)[0].bincount(minlength=label_count + 1)
    covered = (counts >= _MIN_CLASS_BOXES) & (images >= _MIN_CLASS_IMAGES)
    return covered & (counts[covered].sum() >= _MIN_COVERED)
