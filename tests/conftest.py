import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.pool import Pool
from tests.quantized import save_models, write_mmlu
from tests.small import write_documents

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def assets():
    """The folder of real files that the project doesn't ship."""
    folder = Path(os.environ.get("ARCHSPAN_TEST_ASSETS", Path(__file__).parents[2] / "shared"))
    if not (folder / "data").is_dir():
        reason = f"{folder} has no test data; set ARCHSPAN_TEST_ASSETS"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    return folder.resolve()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keeps tokenized text out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ARCHSPAN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def pool():
    ranks = Pool()
    yield ranks
    ranks.close()


@pytest.fixture(scope="session")
def documents(tmp_path_factory):
    return write_documents(tmp_path_factory.mktemp("documents") / "documents.jsonl")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A folder with a small model of each kind, in bf16."""
    return save_models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def mmlu(tmp_path_factory):
    return write_mmlu(tmp_path_factory.mktemp("mmlu"))
