"""The terms of the score, one a file. Recipes call each by its file's name, so a new term is a new file."""

import pkgutil
from importlib import import_module

from detector_ood.core.errors import OODError, listing
from detector_ood.terms.parts.term import Term

NAMES = [module.name for module in pkgutil.iter_modules(__path__) if not module.ispkg]


def term_class(name: str) -> type[Term]:
    if name not in NAMES:
        raise OODError(f"There is no term {name!r}. Choose from {listing(NAMES, 50)}.")
    module = import_module(f"{__name__}.{name}")
    defined = (each for each in vars(module).values() if getattr(each, "__module__", None) == module.__name__)
    return next(each for each in defined if isinstance(each, type) and issubclass(each, Term))
