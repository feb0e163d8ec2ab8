import os

import pytest

from archspan import ArchspanError, hub
from archspan.data.tokenizer import load_tokenizer


def downloaded(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hub, "PAUSES", (1,))
        try:
            return load_tokenizer(name)
        except ArchspanError as error:
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(str(error))


@pytest.fixture(scope="session")
def gpt2():
    return downloaded("openai-community/gpt2")


@pytest.fixture(scope="session")
def smollm():
    return downloaded("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def smolvlm_tokenizer():
    return downloaded("HuggingFaceTB/SmolVLM-256M-Instruct")
