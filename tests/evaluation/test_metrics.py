import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from detector_ood import OODError
from detector_ood.evaluation.metrics import Ranking, auroc_by_class, same_class_auroc

ROWS = st.lists(st.tuples(st.integers(-6, 6), st.booleans(), st.integers(0, 3)), max_size=120)


@given(ROWS)
def test_figures_agree_with_scikit_learn_under_ties_and_weights(rows):
    scores, familiar, weights = np.array([(0, True, 1), (1, False, 1), *rows], dtype=float).T
    scores, familiar, figures = (
        *(each[weights > 0] for each in (scores, familiar)),
        Ranking(scores, familiar > 0).figures(weights),
    )
    options = {"sample_weight": weights[weights > 0]}
    fpr, tpr, _ = metrics.roc_curve(familiar, scores, drop_intermediate=False, **options)
    expected = {
        "auroc": metrics.roc_auc_score(familiar, scores, **options),
        "aupr": metrics.average_precision_score(familiar, scores, **options),
        **{f"tpr_at_{percent}_fpr": tpr[fpr <= percent / 100].max() for percent in (5, 10, 20)},
        "fpr_at_95_tpr": fpr[tpr >= 0.95].min(),
    }
    assert figures == pytest.approx(expected)


def test_nan_is_not_dropped():
    with pytest.raises(OODError, match="1 of 2 scores are NaN"):
        Ranking(np.array([0, np.nan]), np.array([True, False]))


def test_class_mix_wins_the_pooled_figure_but_not_the_same_class_one():
    labels, familiar = np.repeat([0, 0, 1, 1], [90, 10, 10, 90]), np.repeat([True, False] * 2, [90, 10, 10, 90])
    assert Ranking(-labels * 1.0, familiar).figures()["auroc"] == pytest.approx(0.9)
    assert same_class_auroc(auroc_by_class(-labels * 1.0, familiar, labels), familiar, labels) == 0.5
