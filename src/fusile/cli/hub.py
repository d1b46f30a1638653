"""Models on Hugging Face."""

from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import TypeVar

from fusile.errors import FusileError, MissingCompanion

SCHEME = "hf://"

T = TypeVar("T")


def read_local(model: str, read: Callable[[Path], T]) -> tuple[Path, T]:
    """The file that MODEL names, and what `read` makes of it.

    One on Hugging Face is downloaded, and so is any external data that `read` misses.
    """
    if not model.startswith(SCHEME):
        return Path(model), read(Path(model))
    parts = model.removeprefix(SCHEME).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise FusileError(f"{model!r} should look like hf://OWNER/REPO/FILE.")
    repository, file = "/".join(parts[:2]), PurePosixPath(parts[2])
    path, fetched = _download(repository, file), set[str]()
    while True:
        try:
            return path, read(path)
        except MissingCompanion as missing:
            if missing.location in fetched:
                raise
            fetched.add(missing.location)
            _download(repository, file.parent / missing.location)


def _download(repository: str, file: PurePosixPath) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, str(file)))
    except Exception as error:  # the client, its HTTP library and the file system each have their own
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise FusileError(f"Cannot download {str(file)!r} from {repository!r}: {cause}") from None
