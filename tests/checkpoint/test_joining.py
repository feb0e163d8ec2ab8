import json
from pathlib import Path

import pytest
from transformers import CLIPImageProcessorPil

from archspan import InputError
from archspan.checkpoint.model import open_model
from archspan.config.schema import ModelSettings
from tests.pictures import save_halves
from tests.small import QWEN3


@pytest.fixture
def halves(tmp_path):
    own = save_halves(tmp_path, QWEN3)
    return ModelSettings(path=own["model__path"], vision=own["model__vision"])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "holds no tokenizer"),
        (lambda folder: (folder / "tokenizer.json").write_text("{"), "doesn't load"),
    ],
)
def test_a_language_model_without_a_whole_tokenizer_is_not_joined(halves, damage, message):
    damage(Path(halves.path))
    with pytest.raises(InputError, match=rf"model\.tokenizer: .* {message}"):
        open_model(halves, seed=0)


def test_of_an_encoders_two_image_processors_the_one_that_transformers_loads_is_joined(halves):
    open_model(halves, seed=0)  # which must not be remembered
    nested = {"image_processor": {"size": 16, "crop_size": 16, "image_mean": [0.1, 0.2, 0.3]}}
    Path(halves.vision, "processor_config.json").write_text(json.dumps(nested))
    joined, own = map(CLIPImageProcessorPil.from_pretrained, (open_model(halves, seed=0).folder, halves.vision))
    assert list(joined.image_mean) == list(own.image_mean) == [0.1, 0.2, 0.3]
