"""The contract test that every adapter passes, for yours too. It needs pytest."""

import pytest

pytest.register_assert_rewrite(f"{__name__}.case", f"{__name__}.contract")

from detector_ood.testing.case import Case  # noqa: E402
from detector_ood.testing.contract import Contract  # noqa: E402

__all__ = ["Case", "Contract"]
