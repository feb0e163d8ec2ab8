"""Models, tokenizers and data sets by name, from a folder or the Hugging Face hub.

huggingface_hub retries only some of its requests, and treats a missing repository like a hub that is down. So each
call goes through `_retried`, and the listing of each repository is kept, which is what lets a job run offline.
"""

import json
import logging
import os
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar
from urllib.parse import quote

from filelock import FileLock
from huggingface_hub import HfApi, constants, errors, hf_hub_download, try_to_load_from_cache
from huggingface_hub.hf_api import ModelInfo, RepoFile
from huggingface_hub.utils import validate_repo_id

from archspan.disk import write_atomically
from archspan.errors import InputError, RunError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

PAUSES = (1, 2, 4, 8, 16, 32, 60)
"""Seconds between attempts."""

# Sites set it to years to mean no limit. Above 24 days, httpcore2 fails with an OverflowError when it connects.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 3600)

WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
VOCABULARY_FILES = ("tokenizer.json", "*.model", "vocab.json", "vocab.txt", "tekken.json")
SMALL_FILES = (
    "*config.json",
    *VOCABULARY_FILES,
    "merges.txt",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
)

Result = TypeVar("Result")
log = logging.getLogger(__name__)


def model_folder(name: str, *, key: str, revision: str | None = None, weights: bool = True) -> Path:
    """A local folder as it is, or a hub model's config, tokenizer and safetensors. Errors name the setting `key`."""
    if os.path.isdir(local := Path(name).expanduser()):  # noqa: PTH112, Path raises on a long name
        return local
    repo = Repository(name, "model", key=key, revision=revision)
    wanted = [file for file in repo.files if _describes_model(file)]
    if not wanted:
        raise InputError(f"{key}: {name} has no config.json and no tokenizer. Name a model in transformers' format.")
    if weights:
        wanted += _weight_files(repo)
    with ThreadPoolExecutor(8) as pool:
        paths = list(pool.map(repo.download, wanted))
    return paths[0].parents[wanted[0].count("/")]


def model_tokenizer(name: str, *, key: str) -> "PreTrainedTokenizerBase":
    folder = model_folder(name, key=key, weights=False)
    cure = "Set model.tokenizer to a folder or hub model that has one, or to `bytes`."
    # From a config.json alone, transformers builds a tokenizer with no vocabulary and says nothing.
    if not any(any(folder.glob(pattern)) for pattern in VOCABULARY_FILES):
        raise InputError(f"{key}: {name} holds no tokenizer. {cure}")
    from transformers import AutoTokenizer  # takes seconds, which mock and indexed data need not wait

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises nothing narrower
        raise InputError(f"{key}: the tokenizer of {name} doesn't load ({error}). {cure}") from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(f"{key}: the tokenizer of {name} isn't one of the tokenizers library. {cure}")
    # A processor's template, which transformers doesn't give to the tokenizer.
    if (path := folder / "chat_template.json").is_file() and not (folder / "chat_template.jinja").is_file():
        try:
            tokenizer.chat_template = json.loads(path.read_bytes())["chat_template"]
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise InputError(f"{key}: {path} holds no chat template ({error!r}). Mend or remove it.") from None
    return tokenizer


def shard_names(index: Path, key: str) -> list[str]:
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{key}: the index of shards in {index.parent} is damaged ({error!r}).") from None


class Repository:
    """One commit of a repository."""

    def __init__(self, name: str, kind: Literal["model", "dataset"], *, key: str, revision: str | None) -> None:
        self.name, self.kind, self.key, self.revision = name, kind, key, revision or "main"
        try:
            validate_repo_id(name)
        except errors.HFValidationError:
            raise InputError(f"{key}: {name!r} is neither a folder nor a hub id. Check the path.") from None
        with self._writing():
            listing = self._listing()
        self.commit: str = listing["commit"]
        self.files: dict[str, tuple[str, int]] = listing["files"]  # in a data set, each one's hash and size
        self.subsets: list[dict[str, Any]] = listing["subsets"]  # the `configs` of a data set's card

    def download(self, file: str) -> Path:
        """The hub's cache locks each file, so of the processes that share it one downloads and the others wait."""
        download = partial(hf_hub_download, self.name, file, repo_type=self.kind, revision=self.commit)
        with self._writing():
            return Path(self._retried(download, PAUSES))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"{self.key}: cannot write {self.name} to the hub's cache ({error}). "
                "Set HF_HOME to a folder that has room, or HF_HUB_OFFLINE=1 to use only what is there."
            ) from None

    def _listing(self) -> dict[str, Any]:
        cache, folder = Path(constants.HF_HUB_CACHE), f"{self.kind}s--{self.name.replace('/', '--')}"
        path = cache / folder / f"archspan-{quote(self.revision, safe='')}.json"

        def read() -> dict[str, Any] | None:
            return json.loads(path.read_bytes()) if path.exists() else None

        if constants.HF_HUB_OFFLINE:
            if not (here := read() or self._cached_by_others()):
                raise self._not_cached()
            return here
        asked = time.time()
        (cache / ".locks" / folder).mkdir(parents=True, exist_ok=True)
        with FileLock(cache / ".locks" / folder / "archspan.lock"):
            kept = read()
            if kept and path.stat().st_mtime > asked:  # another rank listed it while this one waited
                return kept
            here = kept or self._cached_by_others()
            try:
                listing = self._retried(lambda: self._list(kept), PAUSES[:1] if here else PAUSES)
            except RunError as error:
                if not here:
                    raise
                log.warning("The hub doesn't answer (%s); using the copy of %s here.", error.__cause__, self.name)
                if not kept:
                    return here
                listing = kept
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, json.dumps(listing).encode())
            return listing

    def _list(self, kept: dict[str, Any] | None) -> dict[str, Any]:
        api = HfApi()
        info = api.repo_info(self.name, repo_type=self.kind, revision=self.revision, timeout=30)
        if kept and kept["commit"] == info.sha:
            return kept
        if isinstance(info, ModelInfo):  # whose names are enough, and came with the commit
            return {"commit": info.sha, "files": {own.rfilename: ("", 0) for own in info.siblings or ()}, "subsets": []}
        tree = api.list_repo_tree(self.name, repo_type=self.kind, revision=info.sha, recursive=True)
        files = {file.path: (file.blob_id, file.size) for file in tree if isinstance(file, RepoFile)}
        card = getattr(info, "card_data", None)
        return {"commit": info.sha, "files": files, "subsets": (card and card.get("configs")) or []}

    def _cached_by_others(self) -> dict[str, Any] | None:
        """A model that another library downloaded. A data set won't do: nothing says whether all of it is here."""
        config = self.kind == "model" and try_to_load_from_cache(self.name, "config.json", revision=self.revision)
        if not isinstance(config, str):
            return None
        folder = Path(config).parent
        files = {path.relative_to(folder).as_posix(): ("", 0) for path in folder.rglob("*") if path.is_file()}
        return {"commit": folder.name, "files": files, "subsets": []}

    def _retried(self, call: Callable[[], Result], pauses: tuple[float, ...]) -> Result:
        left = list(pauses)
        while True:
            try:
                return call()
            # The first is the base of the HTTP client's errors. The Xet client raises the last.
            except (errors.HTTPError, errors.LocalEntryNotFoundError, ConnectionError, RuntimeError) as error:
                if constants.HF_HUB_OFFLINE:
                    raise self._not_cached() from None
                cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
                status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
                if status is not None and status < 500 and status not in (408, 429):
                    raise InputError(f"{self.key}: {self._refusal(cause, status)}") from None
                reason = f"HTTP {status}" if status else repr(cause or error)
                if not left:
                    raise RunError(
                        f"{self.key}: the hub keeps failing for {self.name} ({reason}). Run the command again later; "
                        "finished downloads are kept. If you meant a local folder, check the path."
                    ) from ConnectionError(reason)
                log.warning("The hub failed for %s (%s); trying again in %g s.", self.name, reason, left[0])
                time.sleep(left.pop(0) * random.uniform(1, 1.25))  # so that nodes don't come back all at once

    def _refusal(self, error: BaseException | None, status: int) -> str:
        log_in = "run `hf auth login` or set HF_TOKEN"
        if isinstance(error, errors.GatedRepoError):
            page = f"{constants.ENDPOINT}/{'datasets/' if self.kind == 'dataset' else ''}{self.name}"
            return f"{self.name} is gated. Accept its terms at {page}, then {log_in}."
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{self.name} has no revision {self.revision!r}. Name one of its branches, tags or commits."
        return (
            f"{self.name!r} is neither a folder here nor a {self.kind} that the hub gives out (HTTP {status}). "
            f"Check the name; if it is private, {log_in}."
        )

    def _not_cached(self) -> InputError:
        return InputError(
            f"{self.key}: {self.name!r} is neither a folder nor wholly in the hub's cache, and HF_HUB_OFFLINE is set. "
            "Check the name, or run once without HF_HUB_OFFLINE."
        )


def _describes_model(file: str) -> bool:
    if "/" in file:
        return fnmatchcase(file, "additional_chat_templates/*.jinja")
    return any(fnmatchcase(file, pattern) for pattern in SMALL_FILES)


def _weight_files(repo: Repository) -> list[str]:
    if WEIGHTS in repo.files:
        return [WEIGHTS]
    if WEIGHTS_INDEX in repo.files:
        return shard_names(repo.download(WEIGHTS_INDEX), repo.key)
    raise InputError(
        f"{repo.key}: found no {WEIGHTS} for {repo.name}, and pickled weights are never loaded. "
        "Name a revision that has safetensors, or convert the model with transformers' save_pretrained."
    )
