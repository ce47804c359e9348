"""How much of a vision-language model's belief about the crop falls on words that suit the box's class.

    log sum_w suits_yw softmax_w(s / 2 * cos(x, word_w)),   s the model's own scale

The class's name suits it fully. Any other word does as far as the class's familiar boxes get that word, so a synonym
counts, and a name that means nothing (`defect_3`) does no harm. With no box of the class, only its name is left; if
that is not an everyday word, every word suits.

After Ming et al., "Delving into Out-of-Distribution Detection with Vision-Language Representations", 2022.
"""

import torch
from torch import Tensor
from torch.nn.functional import linear

from detector_ood.core.views import Source
from detector_ood.core.views import view as kind_of
from detector_ood.terms.parts.term import Familiar, Reading, Setting, Term, class_means

_TEMPER = 0.5  # the model is surer of itself on small crops than it should be


class Word(Term):
    uses_subspace = False
    words: Tensor  # (V, D), scaled
    suits: Tensor  # (L + 1, V)
    exact_words: Tensor
    exact_suits: Tensor

    @classmethod
    def serving(cls, name: str, view: str, setting: Setting) -> dict[str, float]:
        return {name: 1} if setting.vocabulary and kind_of(view).source is Source.PICTURE else {}

    def fit(self, familiar: Familiar) -> None:
        setting, reading = familiar.setting, familiar.reading
        if (vocabulary := setting.vocabulary) is None:
            raise ValueError("there is no vocabulary")
        words = (vocabulary.vectors * vocabulary.sharpness * _TEMPER).half()
        usual = class_means(linear(reading.values, words.float()).softmax(1), reading.classes, setting.class_count)
        is_covered = setting.classes < setting.class_count
        suits = (usual / usual.amax(1, keepdim=True))[setting.classes] * is_covered[:, None]
        suits[torch.arange(len(vocabulary.own)), vocabulary.own] = 1
        is_everyday = torch.cat([vocabulary.own < vocabulary.everyday, torch.tensor([False])])
        suits[~is_covered & ~is_everyday] = 1
        self.keep(words=words, suits=suits.half())

    def prepare(self) -> None:
        self.cache(exact_words=self.words.float(), exact_suits=self.suits.float())

    def likeliest(self, values: Tensor) -> Tensor:
        """Each crop's word, as an index into the vocabulary."""
        return linear(values, self.exact_words).argmax(1)

    def beliefs(self, reading: Reading) -> tuple[Tensor, Tensor]:
        """(N, V) the belief in each word, and how well it suits the box's class."""
        return linear(reading.values, self.exact_words).softmax(1), self.exact_suits.index_select(0, reading.labels)

    def forward(self, reading: Reading) -> Tensor:
        belief, suits = self.beliefs(reading)
        return ((belief * suits).sum(1) + 1e-9).log()
