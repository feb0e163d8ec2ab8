import json
import re
import shutil
import struct
from dataclasses import dataclass

import numpy as np
import PIL.Image
import PIL.ImageFile
import pytest
import transformers
from tokenizers.processors import TemplateProcessing
from transformers.image_utils import load_image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from archspan.config.data import DataSettings
from archspan.data.images import Imaging
from archspan.data.locations import absolute_paths
from archspan.data.prompts import Prompt
from archspan.data.sample import IGNORED
from archspan.data.stream import open_data
from archspan.data.tokenizer import load_tokenizer
from archspan.errors import InputError
from archspan.hub import model_folder
from tests.data.reading import conversations, write_jsonl

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# In the manner of LLaVA-1.5's: parts only, images first, and no end of turn.
PARTS_TEMPLATE = (
    "{% for message in messages %}{{ message.role.upper() + ': ' }}"
    "{% for part in message.content | selectattr('type', 'equalto', 'image') %}{{ '<image>\n' }}{% endfor %}"
    "{% for part in message.content | selectattr('type', 'equalto', 'text') %}{{ part.text + ' ' }}{% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
IMAGE = {"type": "image"}


@dataclass
class Model:
    processor: object
    tokenizer: object
    imaging: Imaging

    def open(self, path, seq_len=4096, **settings):
        data = DataSettings(path=str(path), seq_len=seq_len, **settings)
        return open_data(data, tokenizer=lambda: self.tokenizer, vocab_size=60000, seed=0, imaging=self.imaging)

    def samples(self, path, **settings):
        return list(self.open(path, **settings).sources[0])

    def expected(self, text, paths):
        images = [load_image(str(path)) for path in paths]
        made = self.processor(text=text, images=images or None)
        pixels = np.asarray(made["pixel_values"]) if images else np.empty((0, 0, 0, 0))
        return list(made["input_ids"][0]), pixels[0] if pixels.ndim == 5 else pixels


def build_llava(folder, family="CLIP", template=PARTS_TEMPLATE, side=28):
    tokenizer = load_tokenizer("bytes")
    tokenizer.add_special_tokens({"bos_token": "<s>", "additional_special_tokens": ["<image>"]})
    begin = [("<s>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single="<s> $A", special_tokens=begin)
    square = {"height": side, "width": side}
    sizes = {"size": {"shortest_edge": side}, "crop_size": square} if family == "CLIP" else {"size": square}
    images = getattr(transformers, f"{family}ImageProcessorPil")(**sizes)
    processor = transformers.LlavaProcessor(images, tokenizer, patch_size=14, chat_template=template)
    processor.save_pretrained(folder)
    imaging = Imaging(folder, "llava", (side // 14) ** 2, tokenizer.convert_tokens_to_ids("<image>"))
    return Model(processor, load_tokenizer(str(folder)), imaging)


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return build_llava(tmp_path_factory.mktemp("llava"))


@pytest.fixture(scope="module")
def smolvlm(smolvlm_tokenizer):
    folder = model_folder(SMOLVLM, key="model.path", weights=False)
    processor = transformers.Idefics3Processor(
        Idefics3ImageProcessorPil.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
        image_seq_len=64,
        chat_template=json.loads((folder / "chat_template.json").read_text())["chat_template"],
    )
    return Model(processor, smolvlm_tokenizer, Imaging(folder, "idefics3", 64, processor.image_token_id))


@pytest.fixture(scope="module")
def photos(assets):
    return assets / "data" / "images"


def text(words):
    return {"type": "text", "text": words}


def row(question, image=None, answer="A thing."):
    turns = [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]
    return {"conversations": turns} | ({"image": image} if image else {})


def noise(path, height=40, width=60, seed=0, **options):
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    PIL.Image.fromarray(pixels).save(path, **options)
    return path


def pixels_of(sample):
    return np.concatenate([image.pixels() for image in sample.images])


def assert_spans_are_the_image_tokens(sample, imaging):
    spans = [span for image in sample.images for span in image.spans]
    assert all(len(span) == imaging.tokens_per_tile for span in spans)
    assert [n for span in spans for n in span] == np.flatnonzero(sample.tokens == imaging.image_token_id).tolist()
    assert imaging.image_token_id not in sample.targets


@pytest.mark.parametrize("family", ["smolvlm", "CLIP", "Siglip"])
def test_llava_json_gives_the_processors_tokens_and_pixels(family, request, photos, tmp_path):
    model = request.getfixturevalue(family) if family == "smolvlm" else build_llava(tmp_path, family)
    added_end = "" if family == "smolvlm" else model.tokenizer.eos_token
    wanted = {}
    for each in json.loads((photos / "llava.json").read_text()):
        messages, answers = [], ""
        for turn in each["conversations"]:
            if turn["from"] == "gpt":
                messages.append({"role": "assistant", "content": [text(turn["value"] + added_end)]})
                answers += f" {turn['value']}{added_end or '<end_of_utterance>'}"
            else:
                pieces = filter(None, re.split("\n?(<image>)\n?", turn["value"]))
                messages.append({"role": "user", "content": [IMAGE if p == "<image>" else text(p) for p in pieces]})
        names = [each["image"]] if isinstance(each.get("image"), str) else each.get("image", [])
        ids, pixels = model.expected(model.processor.apply_chat_template(messages), [photos / name for name in names])
        wanted[tuple(ids)] = pixels, answers

    samples = model.samples(photos / "llava.json")
    assert len(samples) < len(wanted) == 21
    for sample in samples:
        assert_spans_are_the_image_tokens(sample, model.imaging)
        tiles = (tile for image in sample.images for tile in image.pixels())
        for tokens, targets in conversations([sample]):
            pixels, answers = wanted.pop(tuple(tokens))
            assert model.tokenizer.decode([target for target in targets if target != IGNORED]) == answers
            for tile in pixels:
                np.testing.assert_array_equal(next(tiles), tile, strict=True)
        assert next(tiles, None) is None
    assert not wanted


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_image_splitting": False},
        {"do_resize": False},
        {"size": {"longest_edge": 32}},
        {"size": {"longest_edge": 100}},
    ],
    ids=str,
)
def test_tiles_follow_the_processors_settings_for_any_shape(smolvlm, settings, tmp_path):
    small = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 32}}
    images = Idefics3ImageProcessorPil(**small | settings)
    images.save_pretrained(tmp_path)
    processor = transformers.Idefics3Processor(images, smolvlm.processor.tokenizer, image_seq_len=4)
    model = Model(processor, smolvlm.tokenizer, Imaging(tmp_path, "idefics3", 4, processor.image_token_id))
    for height, width in [(1, 1), (3, 3), (2, 150), (150, 2), (32, 32), (33, 64), (65, 31), (97, 96), (100, 75)]:
        path = noise(tmp_path / "a.png", height, width)
        sample = model.imaging.prompt(model.tokenizer, Prompt("See\n<image>\nhere", images=(str(path),)), chat=False)
        ids, pixels = model.expected("See\n<image>\nhere", [path])
        assert sample.tokens.tolist() == ids
        np.testing.assert_array_equal(pixels_of(sample), pixels)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "late.png", "a.webp", "a.tiff"])
def test_a_rotated_image_is_tiled_upright_in_every_format(smolvlm, name, tmp_path):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    path = noise(tmp_path / name, 20, 80, exif=exif)
    if name == "late.png":
        whole = path.read_bytes()
        start = whole.index(b"eXIf") - 4
        end = start + struct.unpack_from(">I", whole, start)[0] + 12
        path.write_bytes(whole[:start] + whole[end:-12] + whole[start:end] + whole[-12:])
    sample = smolvlm.imaging.prompt(smolvlm.tokenizer, Prompt("<image>", images=(str(path),)), chat=False)
    ids, pixels = smolvlm.expected("<image>", [path])
    assert sample.tokens.tolist() == ids
    np.testing.assert_array_equal(pixels_of(sample), pixels)


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ([IMAGE, IMAGE, text("Which?")], {"images": ["a.png", "b.png"]}),
        ([IMAGE, IMAGE, text("Which?")], {"image": None, "images": [{"path": "a.png", "bytes": None}, "b.png"]}),
        ([IMAGE | {"image": "a.png"}, IMAGE | {"path": "b.png"}, text("Which?")], {}),
        ([{"type": "image_url", "image_url": {"url": "a.png"}}, IMAGE, text("Which?")], {"images": ["b.png"]}),
        ("<image>\n<image>\nWhich?", {"image": '["a.png", "b.png"]'}),
        ("Which?", {"image": ["a.png", "b.png"]}),
    ],
)
def test_every_way_to_name_images_gives_the_same_sample(llava, content, columns, tmp_path):
    paths = [noise(tmp_path / "a.png"), noise(tmp_path / "b.png", seed=1)]
    messages = [{"role": "user", "content": content}, {"role": "assistant", "content": "Both."}]
    [sample] = llava.samples(write_jsonl(tmp_path / "rows.jsonl", [{"messages": messages} | columns]))
    ids, pixels = llava.expected("USER: <image>\n<image>\nWhich? ASSISTANT: Both.<|endoftext|> ", paths)
    assert sample.tokens.tolist() == ids
    np.testing.assert_array_equal(pixels_of(sample), pixels)


@pytest.mark.parametrize("content", ["{{ message.content }}", "{{ '' + message.content }}"])
def test_a_language_models_template_gets_strings_and_one_begin_token(content, tmp_path):
    template = "{{ bos_token }}{% for message in messages %}{{ message.role }}:" + content + "<|endoftext|>{% endfor %}"
    model = build_llava(tmp_path / "model", template=template)
    noise(tmp_path / "a.png")
    [sample] = model.samples(write_jsonl(tmp_path / "rows.jsonl", [row("What?", "a.png")]))
    wanted = f"<s>user:{'<image>' * 4}\nWhat?<|endoftext|>assistant:A thing.<|endoftext|>"
    assert model.tokenizer.decode(sample.tokens) == wanted


@pytest.mark.parametrize("family", ["llava", "smolvlm"])
def test_a_prompt_is_the_processors(family, request, photos):
    model, path = request.getfixturevalue(family), photos / "coffee_exif_rotated.jpg"
    sample = model.imaging.prompt(model.tokenizer, Prompt("What is it?", images=(str(path),)), chat=True)
    turn = {"role": "user", "content": [IMAGE, text("What is it?")]}
    ids, pixels = model.expected(model.processor.apply_chat_template([turn], add_generation_prompt=True), [path])
    assert sample.tokens.tolist() == ids
    assert sample.targets.tolist() == [IGNORED] * len(ids)
    assert_spans_are_the_image_tokens(sample, model.imaging)
    np.testing.assert_array_equal(pixels_of(sample), pixels)
    assert (
        model.imaging.prompt(model.tokenizer, Prompt("Hi"), chat=False).tokens.tolist() == model.expected("Hi", [])[0]
    )
    with pytest.raises(InputError, match=r"gone\.png doesn't exist"):
        model.imaging.prompt(model.tokenizer, Prompt("Hi", images=("gone.png",)), chat=True)


def test_truncation_never_cuts_through_an_image(llava, tmp_path):
    noise(tmp_path / "a.png")
    turns = row("<image>", answer="One.")["conversations"] + row("<image>", answer="Two.")["conversations"]
    path = write_jsonl(tmp_path / "rows.jsonl", [{"conversations": turns, "image": ["a.png"] * 2}, row("a", None, "b")])
    [(whole, _)] = conversations(llava.samples(path, limit=1))
    first, second = np.flatnonzero(np.array(whole) == llava.imaging.image_token_id)[::4]
    for seq_len in range(first + 17, len(whole)):
        samples = llava.samples(path, seq_len=seq_len, overlong="truncate")
        assert next(conversations(samples))[0] == whole[: second if second < seq_len < second + 4 else seq_len]
        assert_spans_are_the_image_tokens(samples[0], llava.imaging)
    with pytest.raises(InputError, match=f"has {len(whole)} tokens"):
        llava.open(path, seq_len=len(whole) - 1)


def test_max_tokens_counts_the_tokens_of_images(llava, tmp_path):
    noise(tmp_path / "a.png")
    path = write_jsonl(tmp_path / "rows.jsonl", [row("What?", "a.png")] * 4)
    length = llava.samples(path)[0].lengths[0]
    assert llava.samples(path, max_tokens=3 * length - 1)[0].lengths == (length, length)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (row("<image><image>", "a.png"), r"2 marks.* 1 images \(\['a.png'\]\)"),
        (row("<image>", ["a.png", "a.png"]), "1 marks.* 2 images"),
        (row("<image>"), "1 marks.* 0 images"),
        (row("<image>", "gone.png"), "gone.png doesn't exist"),
        (row("<image>", "empty.png"), "empty.png is in no known format"),
        (row("<image>", "."), "cannot be read"),
        (row("<image>", 7), "must be the path of a file"),
        (row([{"type": "image_url", "image_url": {"url": "https://images.invalid/a.png"}}]), "a.png is a URL"),
        (row([{"type": "video"}]), "other than text and images"),
        ({"text": "A caption.", "image": "a.png"}, "only conversations can have images"),
    ],
)
def test_a_bad_row_is_named_before_the_first_step(llava, bad, message, tmp_path):
    noise(tmp_path / "a.png")
    (tmp_path / "empty.png").touch()
    with pytest.raises(InputError, match=rf"rows\.jsonl\D+2: .*{message}"):
        llava.open(write_jsonl(tmp_path / "rows.jsonl", [row("What?", "a.png"), bad]))


def test_an_image_that_breaks_after_its_header_is_named_when_it_is_decoded(llava, tmp_path):
    image = noise(tmp_path / "a.jpg", 200, 200)
    image.write_bytes(image.read_bytes()[:3000])
    [sample] = llava.samples(write_jsonl(tmp_path / "rows.jsonl", [row("Hi"), row("What?", "a.jpg")]))
    with pytest.raises(InputError, match=r"rows\.jsonl\D+2: .*a\.jpg cannot be read"):
        sample.images[0].pixels()


def test_opening_and_reading_decode_nothing(smolvlm, tmp_path, monkeypatch):
    rows = [row("What?", noise(tmp_path / name).name) for name in ("a.png", "b.jpg")]
    monkeypatch.setattr(PIL.ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    [sample] = smolvlm.samples(write_jsonl(tmp_path / "rows.jsonl", rows))
    assert len(sample.images) == 2


def test_the_cache_notices_an_image_that_is_replaced_or_removed(smolvlm, tmp_path):
    image, path = noise(tmp_path / "a.png", 20, 80), write_jsonl(tmp_path / "rows.jsonl", [row("What?", "a.png")])
    [before] = smolvlm.samples(path)
    noise(image, 80, 80)
    assert [len(sample.images[0].spans) for sample in (before, *smolvlm.samples(path))] == [5, 17]
    with pytest.raises(InputError, match="other tiles"):
        before.images[0].pixels()
    image.unlink()
    with pytest.raises(InputError, match="doesn't exist"):
        smolvlm.open(path)


def test_the_fingerprint_follows_images_and_processor_but_not_the_folder(llava, tmp_path):
    (old := tmp_path / "old").mkdir()
    noise(old / "a.bmp")
    first = llava.open(write_jsonl(old / "rows.jsonl", [row("What?", "a.bmp")])).fingerprint
    new = shutil.copytree(old, tmp_path / "new")
    shutil.rmtree(old)
    moved = llava.open(new / "rows.jsonl")
    assert moved.fingerprint == first
    assert pixels_of(moved.stream()[0]).shape == (1, 3, 28, 28)
    assert build_llava(tmp_path / "other", "Siglip").open(new / "rows.jsonl").fingerprint != first
    noise(new / "a.bmp", seed=1)
    assert llava.open(new / "rows.jsonl").fingerprint != first


def test_paths_start_from_each_files_folder_unless_there_is_a_root(llava, tmp_path, monkeypatch):
    paths = []
    for seed, name in enumerate("ab"):
        (tmp_path / name).mkdir()
        paths.append(noise(tmp_path / name / "x.png", seed=seed))
        write_jsonl(tmp_path / name / "rows.jsonl", [row(name, "x.png")])
    pixels = llava.expected("<image><image>", paths)[1]
    monkeypatch.chdir(tmp_path)
    np.testing.assert_array_equal(pixels_of(llava.samples("*/rows.jsonl")[0]), pixels)
    np.testing.assert_array_equal(pixels_of(llava.samples("*/rows.jsonl", image_root="b")[0]), pixels[[1, 1]])
    np.testing.assert_array_equal(pixels_of(llava.open("*/rows.jsonl", validation=0.5).validation[0]), pixels[1:])
    assert absolute_paths(DataSettings(image_root="b")).image_root == str(tmp_path / "b")


def test_an_older_clip_config_loads_and_a_missing_one_is_named(llava, photos, tmp_path):
    def prompt():
        imaging = Imaging(tmp_path, "llava", 4, llava.imaging.image_token_id)
        return imaging.prompt(llava.tokenizer, Prompt("", images=(str(photos / "cat.jpg"),)), chat=False)

    with pytest.raises(InputError, match=r"preprocessor_config\.json"):
        pixels_of(prompt())
    older = {"feature_extractor_type": "CLIPFeatureExtractor", "size": 28, "crop_size": 28}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(older))
    np.testing.assert_array_equal(pixels_of(prompt()), llava.expected("<image>", [photos / "cat.jpg"])[1])
