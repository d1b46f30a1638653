"""Models on Hugging Face."""

from pathlib import Path, PurePosixPath

from fusile.errors import FusileError, MissingCompanion

SCHEME = "hf://"


def local_path(model: str) -> Path:
    """The file that MODEL names. One on Hugging Face is downloaded, with its external data."""
    if not model.startswith(SCHEME):
        return Path(model)
    from fusile.frontend.reader import read_model

    parts = model.removeprefix(SCHEME).split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise FusileError(f"{model!r} should look like hf://OWNER/REPO/FILE.")
    repository, file = "/".join(parts[:2]), PurePosixPath(parts[2])
    path, fetched = _download(repository, file), set[str]()
    while True:
        try:
            read_model(path)
        except MissingCompanion as missing:
            if missing.location in fetched:
                raise
            fetched.add(missing.location)
            _download(repository, file.parent / missing.location)
        else:
            return path


def _download(repository: str, file: PurePosixPath) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, str(file)))
    except Exception as error:  # the client, its HTTP library and the file system each have their own
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise FusileError(f"Cannot download {str(file)!r} from {repository!r}: {cause}") from None
