"""Uploading a checkpoint, a bundle or a tokenizer to the Hugging Face Hub."""

import logging
import os
from pathlib import Path

from taskzoo.bundle import CARD, MANIFEST, Bundle, file_hash, is_bundle
from taskzoo.errors import BundleError, InputError, ModelError, OutputError
from taskzoo.fitting.unfinished import MODEL_FILES

log = logging.getLogger("taskzoo")

_LEFT_OUT = ("stages", "runs")
"""A chain's earlier checkpoints, and TensorBoard's events, whose names hold the machine's."""


def push(
    folder: str | os.PathLike[str],
    repo_id: str,
    *,
    public: bool = False,
    message: str = "Upload with taskzoo",
    endpoint: str | None = None,
) -> str:
    """Upload a model in one commit, and return its address. A new repository is private unless `public` is set.

    The token is that of `hf auth login` or HF_TOKEN, and `endpoint` is by default HF_ENDPOINT or the Hub.
    """
    from huggingface_hub import CommitOperationAdd, HfApi, get_token
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    path = Path(folder).expanduser()
    names = _files(path)
    try:
        validate_repo_id(repo_id)
    except ValueError:
        raise InputError(
            f"'{repo_id}' cannot name a repository. Write OWNER/NAME, in letters, digits, - _ and ."
        ) from None
    if not get_token():
        raise InputError("Uploading needs a token that may write. Run `hf auth login`, or set HF_TOKEN.")
    api = HfApi(endpoint=endpoint and endpoint.rstrip("/"))
    try:
        address = api.create_repo(repo_id, private=not public, exist_ok=True)
        # An existing repository keeps its visibility, whatever was asked for.
        if (private := bool(api.model_info(address.repo_id).private)) == public:
            raise OutputError(
                f"{address.repo_id} exists and is {'private' if private else 'public'}, so nothing was uploaded. "
                f"{'Leave out' if private else 'Confirm with'} --public, or choose another name."
            )
        size = sum((path / name).stat().st_size for name in names)
        log.info("Uploading %d files (%.1f MB) to %s", len(names), size / 1e6, address.repo_id)
        api.create_commit(address.repo_id, [CommitOperationAdd(x, path / x) for x in names], commit_message=message)
    except OutputError:
        raise
    except Exception as error:  # the Hub's client raises its HTTP library's errors as they are
        cause = getattr(error, "server_message", None) or str(error).strip().partition("\n")[0]
        raise OutputError(
            f"Cannot upload to {repo_id} ({cause}). Check the network, and that the token may write there."
        ) from error
    return str(address)


def _files(path: Path) -> list[str]:
    """A bundle is checked first, and gives only the files that it lists."""
    if is_bundle(path):
        files, card = Bundle.open(path).manifest.files, path / CARD
        # No hash speaks for a card that was edited, so a link in its place could send any file of this machine.
        if card.is_symlink() and not (card.is_file() and file_hash(card) == files.get(CARD)):
            raise BundleError(f"{card} is a link to another file than the bundle's card. Remove it, or copy the file.")
        return [MANIFEST, *(name for name in files if name != CARD or card.is_file())]
    if not any((path / name).is_file() for name in MODEL_FILES):
        raise ModelError(f"{path} is not the folder of a checkpoint, a bundle or a tokenizer. Name one of those.")
    found = (each.relative_to(path) for each in sorted(path.rglob("*")) if each.is_file())
    return [x.as_posix() for x in found if x.parts[0] not in _LEFT_OUT and not any(p[0] == "." for p in x.parts)]
