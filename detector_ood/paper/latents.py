"""t-SNE of the logits and of two flows' latents (Figures 5 and 10 to 12)."""

import numpy as np

from detector_ood.api.fit import fit_ood
from detector_ood.core.boxes import even_sample
from detector_ood.core.errors import OODError, require
from detector_ood.core.recipe import Recipe
from detector_ood.records.matching import Outcome
from detector_ood.records.records import Records
from detector_ood.records.selection import familiar_rows
from detector_ood.reports.plots import as_png, panels, plain

_POINTS = 1500
_LEGEND_CLASSES = 20


def tsne_figure(train: Records, test: Records | None, recipe: Recipe, seed: int = 0) -> bytes:
    """Training boxes by class above, by log-likelihood below. Crosses are the unknown boxes of `test`."""
    if recipe.has_terms:
        raise OODError("t-SNE shows the latents of a single flow. Choose one of the paper's recipes.")
    tsne = require("sklearn.manifold", "scikit-learn").TSNE
    shown = train[familiar_rows(train.outcome, train.scores)]
    shown = shown[even_sample(shown.labels, _POINTS, seed)]
    known = len(shown)
    if test:
        shown = shown.join(test[np.flatnonzero(test.outcome == Outcome.UNKNOWN)[: _POINTS // 5]])
    features, spaces = shown.views[recipe.view], {}
    for variant in ("crsb_ib", "gaussian"):
        flow = fit_ood(train, recipe=recipe.variant(variant), seed=seed).score.sum.views[0].terms.likelihood.flow
        spaces[f"latents, {variant}"] = flow.to_latent(features)[0], flow.score(features)
    spaces = {recipe.view: (features, spaces["latents, crsb_ib"][1]), **spaces}

    figure, axes = panels(2, len(spaces), 4.2, 3.8)
    for (top, bottom), (title, (points, scores)) in zip(axes.T, spaces.items(), strict=True):
        x, y = tsne(perplexity=min(30, len(points) // 4), random_state=seed).fit_transform(points.numpy()).T
        for index, label in enumerate(np.unique(shown.labels[:known])):
            own = np.flatnonzero(shown.labels[:known] == label)
            name = plain(shown.detector.class_names[label]) if index < _LEGEND_CLASSES else None
            top.scatter(x[own], y[own], 6, f"C{index}", marker="os"[index // 10 % 2], label=name)
        if len(shown) > known:
            top.scatter(x[known:], y[known:], 12, "black", marker="x", linewidths=0.6, label="unknown")
        dots = bottom.scatter(x, y, 6, scores.clamp(min=scores.quantile(0.02)))
        figure.colorbar(dots, ax=bottom, label="log-likelihood")
        top.set(title=title, xticks=[], yticks=[])
        bottom.set(xticks=[], yticks=[])
    axes[0, -1].legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8, markerscale=2)
    return as_png(figure)
