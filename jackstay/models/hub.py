"""Downloads from the Hugging Face hub, which a warm cache makes no contact with."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub as hf
from huggingface_hub import constants, errors

from jackstay.errors import SetupError, UnavailableError
from jackstay.models import files
from jackstay.models.cache import cache_dir, remember
from jackstay.models.progress import report

constants.HF_HUB_DISABLE_TELEMETRY = True


class HubAccessError(SetupError):
    """The hub hides the model from this user. With another token it may not."""


def download(hub_id: str, revision: str | None, weights: bool, trust_remote_code: bool) -> Path:
    """The snapshot's folder, with the files that are needed. A cached branch is not refreshed."""
    folder = _find_snapshot(hub_id, revision)

    def fetch(names: list[str]) -> None:
        for name in names:
            if not (folder / name).is_file():
                with _explained(hub_id, revision):
                    hf.hf_hub_download(hub_id, name, revision=folder.name)

    names = _list_files(hub_id, folder, weights, trust_remote_code)
    if files.is_gguf_only(names):
        raise SetupError(f"{hub_id}: {files.GGUF_ADVICE}")
    is_adapter = files.ADAPTER_CONFIG in names
    fetch([files.ADAPTER_CONFIG] * is_adapter + files.select_metadata(names, trust_remote_code))
    formats = files.ADAPTER_WEIGHTS if is_adapter else files.MODEL_WEIGHTS
    if weights and (entry := files.weights_entry(names, formats)):
        if not (folder / entry).is_file():
            report(f"Downloading the weights of {hub_id}")
        fetch([entry])
        fetch(files.shard_files(folder / entry))
    return folder


def _find_snapshot(hub_id: str, revision: str | None) -> Path:
    """The folder of the revision's commit, found through the config of a model or an adapter."""
    with _explained(hub_id, revision):
        for name in ("config.json", files.ADAPTER_CONFIG):
            if isinstance(path := hf.try_to_load_from_cache(hub_id, name, revision=revision), str):
                return Path(path).parent.absolute()
        try:
            config = hf.hf_hub_download(hub_id, "config.json", revision=revision)
        except errors.LocalEntryNotFoundError:  # The hub did not answer.
            raise
        except errors.EntryNotFoundError:
            config = hf.hf_hub_download(hub_id, files.ADAPTER_CONFIG, revision=revision)
        return Path(config).parent.absolute()


def _list_files(hub_id: str, folder: Path, weights: bool, trust_remote_code: bool) -> list[str]:
    """The commit's files. The list is stored first, so that a broken download gets finished."""
    listing = cache_dir() / "listings" / folder.name
    present = files.list_files(folder)
    entry = files.weights_entry(present) or ""
    is_usable = files.has_vocabulary(present) and bool(entry or not weights)
    if files.ADAPTER_CONFIG in present:
        is_usable = bool(files.weights_entry(present, files.ADAPTER_WEIGHTS) or not weights)
    is_best = not trust_remote_code and (not weights or ".safetensors" in entry)
    if not listing.exists() and is_usable and is_best and _lacks_nothing(folder):
        return present

    def ask_hub() -> str:
        with _explained(hub_id, folder.name):
            siblings = hf.model_info(hub_id, revision=folder.name, timeout=30).siblings or []
        return "\n".join(file.rfilename for file in siblings)

    try:
        return remember(listing, ask_hub).splitlines()
    except UnavailableError:
        if not is_usable:
            raise
        report(f"The hub cannot be reached; using the files of {hub_id} that are cached")
        return present


def _lacks_nothing(folder: Path) -> bool:
    """Whether another program's download holds the optional files that change a model's replies."""
    tokenizer_config = folder / "tokenizer_config.json"
    return (
        (folder / "generation_config.json").is_file()
        and tokenizer_config.is_file()
        and (
            (folder / "chat_template.jinja").is_file()
            or "chat_template" in files.read_json(tokenizer_config)
        )
    )


@contextmanager
def _explained(hub_id: str, revision: str | None) -> Iterator[None]:
    login = "run `hf auth login` or set HF_TOKEN"
    try:
        yield
    except errors.GatedRepoError as error:
        raise HubAccessError(
            f"{hub_id} is gated. Accept its terms at {constants.ENDPOINT}/{hub_id}, then {login}."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise HubAccessError(
            f"{hub_id} is neither a folder here nor a model on the hub. "
            f"Check its spelling; if it is private, {login}."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise SetupError(f"{hub_id} has no branch, tag or commit named {revision}.") from error
    # The client's transport, and so the base class of its errors, differs between its releases.
    except Exception as error:
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES):
            raise SetupError(
                f"Cannot store {hub_id} in {constants.HF_HUB_CACHE}: {error}. "
                "Make room there, or set HF_HOME to another folder."
            ) from error
        if status in (401, 403):
            raise HubAccessError(
                f"The hub refused access to {hub_id} (HTTP {status}). Check its spelling; if it is "
                f"private or gated, {login} with a token that may read it."
            ) from error
        if status == 404:
            raise SetupError(
                f"The hub has no checkpoint in the transformers format at {hub_id}: config.json or "
                f"another file is missing. Check the name. {files.GGUF_ADVICE}"
            ) from error
        reason = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else cause or error
        raise UnavailableError(
            f"{hub_id} is no folder here and is not fully cached, and {constants.ENDPOINT} cannot "
            f"be reached ({reason}). Try again when it can, or name a folder that holds the model."
        ) from error
