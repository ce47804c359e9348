"""Models from Hugging Face, by name."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from detector_ood.core.errors import OODError, require


def from_hub(auto_class: str, name: str, revision: str | None = None) -> Any:
    """`transformers.<auto_class>.from_pretrained`, from the cache if it can. Runs no code of the model's."""
    loader = getattr(require("transformers"), auto_class)
    options = {"revision": revision or "main", "trust_remote_code": False}
    try:
        with suppress(OSError):
            return loader.from_pretrained(name, local_files_only=True, **options)
        return loader.from_pretrained(name, **options)
    except OSError as error:
        raise OODError(
            f"The model {name!r} is not in the local cache and could not be downloaded. Check the name, or run "
            f"`hf download {name}{f' --revision {revision}' if revision else ''}` with a network connection."
        ) from error
    except (ValueError, ImportError) as error:
        raise OODError(f"{name!r} cannot be loaded with {auto_class}: {str(error).strip().splitlines()[0]}") from error


def cached_commit(name: str, revision: str | None) -> str | None:
    """The commit that `from_hub` has loaded. A local folder has none."""
    if Path(name).is_dir():
        return None
    config = require("huggingface_hub").try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(config).parent.name if isinstance(config, str) else revision


def is_cached(name: str, revision: str | None) -> bool:
    return isinstance(
        require("huggingface_hub").try_to_load_from_cache(name, "model.safetensors", revision=revision), str
    )
