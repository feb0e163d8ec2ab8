import pytest

from archspan import InputError
from archspan.config.load import as_toml, load_settings, parse_overrides


def settings_of(*words, config=None):
    return load_settings(config, parse_overrides(words))


@pytest.fixture
def file(tmp_path):
    (tmp_path / "bases").mkdir()
    (tmp_path / "bases/base.toml").write_text(
        'base = "tiny"\nseed = 1\n[optimizer]\nlr = 0.1\nclip = 2\neps = 0.5\n[data]\npath = {a = 1, b = 2}\n[lora]\n'
    )
    (tmp_path / "run.toml").write_text('base = "bases/base.toml"\noptimizer = {lr = 0.2, clip = 3}\ntrain.epochs = 2')
    return tmp_path / "run.toml"


def test_the_order_is_defaults_base_file_command_line(file):
    optimizer = settings_of("optimizer.lr=0.9", "optimizer.lr=0.3", config=file).optimizer
    assert (optimizer.weight_decay, optimizer.warmup_steps) == (0.1, 20)  # the default, and the recipe's
    assert (optimizer.eps, optimizer.clip, optimizer.lr) == (0.5, 3, 0.3)


def test_a_value_that_equals_the_default_or_is_false_still_wins(file):
    words = "seed=1234", "optimizer.clip=0", "checkpoint.save=false", "model.config.tie_word_embeddings=false"
    settings = settings_of(*words, config=file)
    assert (settings.seed, settings.optimizer.clip, settings.checkpoint.save) == (1234, 0, False)
    assert (settings.model.config["tie_word_embeddings"], settings.model.config["vocab_size"]) == (False, 257)


def test_an_empty_value_unsets_a_key_or_a_table(file):
    settings = settings_of("seed=", "data.validation=", "lora=", "model.config.head_dim=", config=file)
    assert (settings.seed, settings.data.validation, settings.lora) == (1234, None, None)
    assert "head_dim" not in settings.model.config
    assert settings_of("lora.rank=").lora is None
    assert settings_of("lora.rank=", config=file).lora.rank == 16


@pytest.mark.parametrize(
    ("words", "length"),
    [
        ((), (None, 2, None)),
        (("train.tokens=1e9",), (None, None, 10**9)),
        (("train.steps=1", "train.tokens=5", "train.steps=3"), (3, None, None)),
        (("train.steps=",), (None, 2, None)),
    ],
)
def test_the_lengths_replace_each_other(words, length, file):
    train = settings_of(*words, config=file).train
    assert (train.steps, train.epochs, train.tokens) == length


def test_a_blend_is_replaced_whole(file):
    assert settings_of('data.path={"c.jsonl" = 0.5, b = 1}', config=file).data.path == {"c.jsonl": 0.5, "b": 1}


@pytest.mark.parametrize(
    "text",
    [
        "1.0",
        "007",
        "true",
        "1e3",
        "inf",
        "2024-01-01",
        "[1, 2]",
        "{a = 1}",
        "a=b",
        '"a" # b',
        '"a" # "b"',
        "'tis",
        "1\n",
    ],
)
def test_text_stays_text(text):
    settings = settings_of(f"generate.prompt={text}", f"out={text}")
    assert settings.generate.prompt == settings.out == text


def test_values_are_read_as_toml():
    settings = settings_of('generate.prompt="a\\nb"', "optimizer.betas=[0.5, 0.6]", "data.validation=0.1", "seed=1_0")
    assert (settings.generate.prompt, settings.optimizer.betas) == ("a\nb", (0.5, 0.6))
    assert (settings.data.validation, settings.seed) == (0.1, 10)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("train.stpes=3", "train.stpes is not a setting. The nearest one is train.steps."),
        ("train.stpes=", "train.stpes is not a setting. The nearest one is train.steps."),
        ("lr=3", "lr is not a setting. The nearest one is optimizer.lr."),
        ("optimiser.lr=3", "optimiser.lr is not a setting. The nearest one is optimizer.lr."),
        ("layout.tp=0", "layout.tp = 0: it should be greater than 0."),
        ("train.steps=true", "train.steps = True: this is not a true-or-false setting."),
        ("optimizer.lr=nan", "optimizer.lr = nan: it should be a finite number."),
        ("train.precision=fp4", "train.precision = 'fp4': it should be 'fp32', 'bf16' or 'fp8'."),
        ("plugins=mine", "plugins = 'mine': it should be a list in [brackets]."),
        ("train=3", "train = 3: it should be a table."),
        ("train={steps=1,epochs=1}", "train: train.steps and train.epochs both state the run's length; keep one."),
        ("tiny", "'tiny' is not a setting. Write key=value, and name the config file first."),
    ],
)
def test_a_bad_setting_is_named(word, message):
    with pytest.raises(InputError) as caught:
        settings_of(word)
    assert str(caught.value) == message


@pytest.mark.parametrize(
    ("content", "pattern"),
    [
        (b"seed = 1\nout = runs", r"bad\.toml.*line 2"),
        (b"\xff\xfe", r"bad\.toml.*UTF-8"),
        (b'base = "bad.toml"', "leads back to this file"),
        (b'base = "tinny"', "neither a file nor a recipe.*tiny"),
        (b"[trian]\nsteps = 1", r"trian\.steps is not a setting\. The nearest one is train\.steps"),
    ],
)
def test_a_bad_file_is_named(content, pattern, tmp_path):
    (tmp_path / "bad.toml").write_bytes(content)
    with pytest.raises(InputError, match=pattern):
        load_settings(tmp_path / "bad.toml")


def test_written_settings_read_back_the_same(file, tmp_path):
    settings = settings_of('data.path={"a.b/c d" = 1}', 'generate.prompt=é\n"', config=file)
    (tmp_path / "again.toml").write_text(as_toml(settings), encoding="utf-8")
    assert load_settings(tmp_path / "again.toml") == settings


def test_python_takes_dotted_keys_tables_and_paths(tmp_path):
    settings = load_settings("tiny", {"train": {"steps": 3}, "optimizer.lr": None, "out": tmp_path})
    assert (settings.train.steps, settings.train.global_batch) == (3, 16)
    assert (settings.optimizer.lr, settings.out) == (None, str(tmp_path))
