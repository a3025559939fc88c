"""Checkpoints on the Hugging Face hub."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from i2i_zoo.errors import UserError

URL_PREFIX = "hf://"
WEIGHTS_NAME, CARD_NAME = "model.safetensors", "README.md"


def download_checkpoint(url: str) -> Path:
    """Return the cached path of the `url` `hf://OWNER/NAME[@REVISION][/FILE]`. FILE defaults to model.safetensors."""
    from huggingface_hub import hf_hub_download, parse_hf_uri

    try:
        uri = parse_hf_uri(url)
        filename = uri.path_in_repo or WEIGHTS_NAME
        return Path(hf_hub_download(uri.id, filename, repo_type=uri.type, revision=uri.revision))
    except Exception as error:  # The hub's client raises its HTTP library's errors, which have no common base class.
        cause = _summarize_error(error)
        raise UserError(f"Cannot fetch '{url}', read as {URL_PREFIX}OWNER/NAME[@REVISION][/FILE]: {cause}") from None


def parse_repository_id(url: str) -> str:
    """Return OWNER/NAME of the `url` `hf://OWNER/NAME`. Raises `UserError` for any other text."""
    from huggingface_hub import parse_hf_uri

    with suppress(ValueError):
        if url == URL_PREFIX + (repository_id := parse_hf_uri(url).id) and "/" in repository_id:
            return repository_id
    raise UserError(f"The repository must be {URL_PREFIX}OWNER/NAME, with no revision or file, not '{url}'.")


def upload_model(
    repository_id: str, directory: Path, is_public: bool, may_replace: Callable[[Path | None], bool]
) -> tuple[str, bool]:
    """Upload the weights and the card in `directory` as one commit. The repository's other files are kept.

    Args:
        repository_id: OWNER/NAME. It is created if it does not exist.
        directory: Contains `WEIGHTS_NAME` and `CARD_NAME`.
        is_public: The visibility of a new repository. An existing one keeps its own.
        may_replace: Called if the repository already has either file, with its downloaded card, if any.

    Returns:
        The repository's URL, and whether it is public.
    """
    from huggingface_hub import CommitOperationAdd, HfApi, get_token

    if not get_token():
        raise UserError("Uploading needs a Hugging Face token with write access. Run `hf auth login`, or set HF_TOKEN.")
    api, names = HfApi(), (WEIGHTS_NAME, CARD_NAME)
    try:
        url = api.create_repo(repository_id, private=not is_public, exist_ok=True)
        info = api.model_info(repository_id)
        if existing_names := [each.rfilename for each in info.siblings or [] if each.rfilename in names]:
            with tempfile.TemporaryDirectory() as cache:
                card = None
                if CARD_NAME in existing_names:
                    card = Path(api.hf_hub_download(repository_id, CARD_NAME, revision=info.sha, cache_dir=cache))
                if not may_replace(card):
                    raise UserError(
                        f"{URL_PREFIX}{repository_id} has a {existing_names[0]} that is not marked as an earlier "
                        "upload of this checkpoint. Choose another repository, or add --overwrite."
                    )
        operations = [CommitOperationAdd(name, directory / name) for name in names]
        # With `parent_commit`, the hub refuses the commit if another has been made since the check.
        api.create_commit(repository_id, operations, commit_message="Upload with i2i_zoo", parent_commit=info.sha)
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"Cannot upload to '{URL_PREFIX}{repository_id}': {_summarize_error(error)}") from None
    return str(url), not info.private


def _summarize_error(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
