"""How sure a vision-language model is of one other word than the box's class.

    -max(max_w (1 - suits_yw) belief_w - 1/3, 0),   with the belief and the suitable words of the term `word`

Our own. How much belief a right name gets differs widely between classes, so that cannot be judged without boxes of
the class. A small or dim crop spreads the belief thin, and only a clear view of something else gathers it elsewhere.
"""

from torch import Tensor

from detector_ood.terms.parts.term import Reading
from detector_ood.terms.word import Word

_SURE = 1 / 3


class Misnomer(Word):
    def forward(self, reading: Reading) -> Tensor:
        belief, suits = self.beliefs(reading)
        return -((belief - belief * suits).amax(1) - _SURE).relu()
