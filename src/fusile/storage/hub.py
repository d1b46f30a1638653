"""Models on Hugging Face."""

import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import TypeGuard, TypeVar

from fusile.errors import FusileError, MissingCompanion

_SCHEME = "hf://"
_ADDRESS = re.compile(rf"{_SCHEME}(?P<repository>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<file>.+)")

T = TypeVar("T")


def is_remote(model: object) -> TypeGuard[str]:
    return isinstance(model, str) and model.startswith(_SCHEME)


def read_local(model: str, read: Callable[[Path], T]) -> tuple[Path, T]:
    """The file that `model` names, and what `read` makes of it.

    One on Hugging Face is downloaded, and so is any external data that `read` misses.
    """
    if not is_remote(model):
        return Path(model), read(Path(model))
    if not (address := _ADDRESS.fullmatch(model)):
        raise FusileError(f"{model!r} should look like hf://OWNER/REPO/FILE or hf://OWNER/REPO@REVISION/FILE.")
    repository, revision, file = address["repository"], address["revision"], PurePosixPath(address["file"])
    path, fetched = _download(repository, revision, file), set[str]()
    while True:
        try:
            return path, read(path)
        except MissingCompanion as missing:
            if missing.location in fetched:
                raise
            fetched.add(missing.location)
            _download(repository, revision, file.parent / missing.location)


def _download(repository: str, revision: str | None, file: PurePosixPath) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, str(file), revision=revision))
    except Exception as error:  # the client, its HTTP library and the file system each have their own
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise FusileError(f"Cannot download {str(file)!r} from {repository!r}: {cause}") from None
