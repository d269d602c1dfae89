"""The same drawings, saved in every way that users save them."""

import csv
import json
import shutil
import struct
import unicodedata
import zipfile
import zlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import mechicl
from mechicl import MechiclError
from mechicl.config import Config
from mechicl.runs import upgrade
from mechicl.runs.folder import RunFolder
from mechicl.sweeps.driver import fit_to_data
from mechicl.sweeps.plan import plan
from mechicl.sweeps.store import Store
from mechicl.sweeps.studies import Study
from mechicl.task.images import files
from mechicl.task.images.characters import resize
from mechicl.task.images.decoding import to_grey
from mechicl.task.images.glyphs import draw_glyphs
from mechicl.task.images.sources import fitted, load_characters
from mechicl.training.inputs import RunInputs
from mechicl.training.trainer import Trainer

NAMES = ["café", "猫", "Ünï", "a b", "dog.v2", "zebra"]
CPU = torch.device("cpu")
COUNTS = [7, 9, 8, 12, 7, 10]
DRAWINGS = draw_glyphs(40, len(NAMES)).pixels.view(len(NAMES), 20, 40, 40).numpy()


def grey(levels):
    return Image.fromarray(levels)


def clear(levels, ink):
    return Image.fromarray(np.stack([np.full_like(levels, ink)] * 3 + [255 - levels], axis=-1))


def scrambled_palette(levels):
    image = Image.fromarray(levels ^ 0x55)
    image.putpalette([level ^ 0x55 for level in range(256) for _ in range(3)])
    return image


def on_its_side(levels):
    image = grey(levels).rotate(90)
    image.getexif()[0x0112] = 6
    return image


def save(root, convert=grey, suffix=".png", drawings=DRAWINGS, names=NAMES, **options):
    for name, count, images in zip(names, COUNTS, drawings, strict=True):
        (root / name).mkdir(parents=True)
        for index in range(count):
            image = convert(images[index])
            image.save(root / name / f"{index:02}{suffix}", exif=image.getexif(), **options)
    return root


def read(path, **settings):
    return load_characters(Config(data=str(path), **settings))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return save(tmp_path_factory.mktemp("plain") / "data")


def assert_same(found, expected, within=0):
    assert found.counts.equal(expected.counts)
    assert (found.pixels.int() - expected.pixels.int()).abs().max() <= within


WAYS = {
    "bmp": {"suffix": ".BMP"},
    "webp": {"suffix": ".WebP", "lossless": True},
    "tiff": {"suffix": ".tif"},
    "float tiff": {"suffix": ".TIFF", "convert": lambda levels: grey(levels / np.float32(255))},
    "colour": {"convert": lambda levels: grey(levels).convert("RGB")},
    "opaque alpha": {"convert": lambda levels: grey(levels).convert("RGBA")},
    "16-bit": {"convert": lambda levels: grey(levels.astype(np.uint16) * 257)},
    "8 bits in 16": {"convert": lambda levels: grey(levels.astype(np.uint16))},
    "palette": {"convert": scrambled_palette},
    "negative": {"convert": lambda levels: grey(255 - levels)},
    "16-bit negative": {"convert": lambda levels: grey((255 - levels).astype(np.uint16) * 257)},
    "black on clear": {"convert": lambda levels: clear(levels, 0)},
    "white on clear": {"convert": lambda levels: clear(levels, 255)},
    "grey and alpha": {"convert": lambda levels: clear(levels, 0).convert("LA")},
    "turned by exif": {"convert": on_its_side},
    "tiff turned by exif": {"suffix": ".tif", "convert": on_its_side},
    "decomposed names": {"names": [unicodedata.normalize("NFD", name) for name in NAMES]},
}


@pytest.mark.parametrize("way", WAYS)
def test_lossless_ways_give_the_same_pixels(plain, tmp_path, way):
    found = read(save(tmp_path, **WAYS[way]))
    expected = read(plain)
    assert_same(found, expected)
    assert found.fingerprint == expected.fingerprint


@pytest.mark.parametrize(("suffix", "mode"), [(".JPG", "L"), (".jpeg", "RGB"), (".jpg", "CMYK"), (".webp", "RGB")])
def test_lossy_ways_give_nearly_the_same_pixels(plain, tmp_path, suffix, mode):
    assert_same(read(save(tmp_path, lambda levels: grey(levels).convert(mode), suffix, quality=95)), read(plain), 12)


def test_one_bit_images_and_a_clear_palette_entry(tmp_path):
    stark = (DRAWINGS > 127).astype(np.uint8) * 255
    expected = read(save(tmp_path / "grey", drawings=stark))
    assert_same(read(save(tmp_path / "bits", lambda levels: grey(levels > 0), drawings=stark)), expected)

    def all_black(levels):
        image = grey(levels // 255)
        image.putpalette([0] * 6)
        return image

    assert_same(read(save(tmp_path / "clear", all_black, drawings=stark, transparency=1)), expected)


@pytest.mark.parametrize(("fill", "outline"), [("black", "black"), ("white", "black")])
def test_a_large_shape_on_a_clear_canvas_reads_as_on_white(fill, outline):
    canvases = [Image.new("RGBA", (100, 100), paper) for paper in ((0, 0, 0, 0), "white")]
    for canvas in canvases:
        ImageDraw.Draw(canvas).ellipse((5, 5, 95, 95), fill, outline, width=3)
    (found, _), (expected, _) = (to_grey(canvas, "auto") for canvas in canvases)
    assert found.equal(expected) and found[0, 0] == 255 and found[50, 6] == 0


def test_a_zip_for_each_class_is_read_and_a_backup_is_not(plain, tmp_path, capsys):
    for name in NAMES:
        shutil.make_archive(tmp_path / "zips" / name, "zip", plain / name)
    assert read(tmp_path / "zips").fingerprint == read(plain).fingerprint
    shutil.make_archive(shutil.copytree(plain, tmp_path / "data") / "backup", "zip", plain)
    assert read(tmp_path / "data").fingerprint == read(plain).fingerprint
    assert "backup.zip" in capsys.readouterr().err


@pytest.mark.parametrize("twin", ["test/zebra", "train/zebra/more"])
def test_one_class_in_two_folders_is_refused_unless_a_stored_run_has_it(tmp_path, twin):
    data = save(tmp_path / "train").parent
    save(data / "alphabet", drawings=DRAWINGS[:, ::-1, ::-1], names=[*NAMES[:5], "train"])
    assert len(read(data).counts) == 12
    (data / twin).mkdir(parents=True)
    for index in range(7):
        grey(DRAWINGS[-1, 12 + index]).save(data / twin / f"{index}.png")
    with pytest.raises(MechiclError, match=r"zebra.* would count as two classes"):
        read(data)
    assert len(load_characters(Config(data=str(data)), upgrade.reading(3)).counts) == 13


def test_a_sweep_refuses_data_that_has_changed_and_needs_none_that_is_gone(tmp_path):
    data = save(tmp_path / "data")
    runs = plan("grid", Study("", [{}]), "smoke", {"data": str(data)}, {}, 1)
    store = Store(tmp_path / "sweep")
    first = fit_to_data(runs, store)
    assert fit_to_data(runs, store) == first
    grey(DRAWINGS[-1, -1]).save(data / "zebra" / "00.png")
    with pytest.raises(MechiclError, match="have changed since"):
        fit_to_data(runs, store)
    shutil.rmtree(data)
    assert fit_to_data(runs, store) == first


def test_images_of_other_sizes(plain, tmp_path):
    found = read(save(tmp_path, lambda levels: grey(levels).resize((320, 200), Image.Resampling.BICUBIC)))
    assert (found.pixels.float() - read(plain).pixels).abs().mean() < 2


@pytest.mark.parametrize("separator", ["/", "\\"])
def test_wrappers_zips_links_and_junk_change_nothing(plain, tmp_path, separator):
    deep = shutil.copytree(plain, tmp_path / "top" / "a" / "b")
    for junk in (".DS_Store", "notes.txt", "zebra/Thumbs.db", "zebra/._00.png", "__MACOSX/zebra/00.png"):
        (deep / junk).parent.mkdir(parents=True, exist_ok=True)
        (deep / junk).write_text("junk")
    shutil.copy(deep / "zebra" / "00.png", deep / "preview.png")
    with zipfile.ZipFile(tmp_path / "data.ZIP", "w") as archive:
        for file in (tmp_path / "top").rglob("*"):
            if file.is_file():
                archive.writestr(separator.join(file.relative_to(tmp_path).parts), file.read_bytes())
    (deep / "zebra" / "loop").symlink_to(deep)
    (deep / "猫").rename(tmp_path / "elsewhere")
    (deep / "猫").symlink_to(tmp_path / "elsewhere")
    for path in (tmp_path / "top", deep, tmp_path / "data.ZIP"):
        assert read(path).fingerprint == read(plain).fingerprint


def test_a_zip_whose_utf8_names_are_not_marked_as_such(plain, tmp_path):
    class Unmarked(zipfile.ZipInfo):
        def _encodeFilenameFlags(self):
            return self.filename.encode(), 0

    with zipfile.ZipFile(tmp_path / "mac.zip", "w") as archive:
        for file in plain.rglob("*.png"):
            archive.writestr(Unmarked(str(file.relative_to(plain))), file.read_bytes())
    assert read(tmp_path / "mac.zip").fingerprint == read(plain).fingerprint


def test_ink_overrides_the_guess_which_is_announced(plain, tmp_path, capsys):
    negative = save(tmp_path, **WAYS["negative"])
    read(negative)
    assert "Inverted 53 of 53 images" in capsys.readouterr().err
    assert_same(read(negative, ink="light"), read(plain))
    assert read(negative, ink="dark").pixels.float().mean() < 64


def test_data_is_read_in_the_format_of_the_stored_run(tmp_path):
    data = save(tmp_path / "data" / "outer", **WAYS["negative"]).parent
    config = Config(data=str(data), classes=4, heldout_characters=2, layers=1, encoder_steps=0)
    first = files.read_characters(data, 28, 7, "dark", upgrade.reading(1))
    assert first.counts.tolist() != read(data).counts.tolist()
    old = RunFolder(tmp_path)
    borrower = RunFolder(tmp_path / "data")
    images = RunInputs(config, first).prepare(CPU)
    old.write_config(config), Trainer(config, images, CPU).save_weights(old.model_file)
    replace(images, data_format=None).save(old.images_file)
    with pytest.raises(MechiclError, match="not the data"):
        mechicl.load(old.path, data=data)
    old.config_file.write_text(old.config_file.read_text().replace('"ink": "auto",', ""))
    assert mechicl.load(old.path, data=data).has_pixels
    borrower.write_config(borrowing := replace(config, encoder=str(old.path)))
    assert borrower.reading().data_format == 1
    assert_same(RunInputs(borrowing).characters, first)


def png_header(side):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)) + chunk(b"IDAT", b"")
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is not a readable image"),
        (png_header(40), "is not a readable image"),
        (png_header(9000), "has more than 80,000,000 pixels"),
        (png_header(60_000), "has more than 80,000,000 pixels"),
    ],
)
def test_a_bad_image_is_named(plain, tmp_path, content, message):
    bad = shutil.copytree(plain, tmp_path / "data") / "猫" / "03.png"
    bad.write_bytes(content)
    with pytest.raises(MechiclError, match=f"{bad} {message}"):
        read(tmp_path / "data")


@pytest.mark.parametrize(
    ("count", "megabytes", "message"),
    [(102, 499, "unpacks to over 50 GB"), (1, 501, "big.zip/c0/0.png is over 500 MB")],
)
def test_sizes_are_refused_before_anything_is_decoded(tmp_path, count, megabytes, message):
    with zipfile.ZipFile(tmp_path / "big.zip", "w") as archive:
        for index in range(count):
            archive.writestr(f"c{index % 2}/{index}.png", b"")
            archive.infolist()[-1].file_size = megabytes * 10**6
    with pytest.raises(MechiclError, match=message):
        read(tmp_path / "big.zip")


def test_one_folder_is_not_a_data_set(plain):
    with pytest.raises(MechiclError, match="put each class in a folder"):
        read(plain / "zebra")


def test_only_defaults_that_do_not_fit_shrink(plain):
    characters = read(plain)
    assert fitted(Config(), characters, ())[0] == Config(classes=32, heldout_characters=2)
    assert fitted(Config(classes=4), characters, ["classes"])[0] == Config(classes=4, heldout_characters=2)
    fitting = Config(classes=8, heldout_characters=5)
    assert fitted(fitting, characters, ()) == (fitting, "")


def test_a_sweep_s_runs_hold_out_the_same_characters(tmp_path):
    runs = plan("grid", Study("", [{}]), "smoke", {"data": str(save(tmp_path / "data"))}, {"classes": [8, 32]}, 1)
    runs = [replace(run, config=replace(run.config, heldout_characters=4)) for run in runs]
    assert [run.config.heldout_characters for run in fit_to_data(runs, Store(tmp_path / "sweep"))] == [2, 2]


def test_training_adapts_to_small_data_and_says_so(plain, call):
    flags = ["--preset", "smoke", "--steps", 2, "--data", plain]
    status, _, err = call("train", *flags, "--classes", 50)
    assert status == 2 and "found 6 characters" in err
    status, out, err = call("train", *flags, "--json")
    assert status == 0 and "--heldout-characters 2 and --classes 32" in err
    model = mechicl.load(json.loads(out)["run"], data=plain)
    assert model.pixels(mechicl.sample_episodes(model, "icl", 2).tokens).shape == (2, 9, 28, 28)
    batch = mechicl.sample_episodes(model, "iwl", 16)
    with open(f"{json.loads(out)['run']}/classes.csv", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert len({row["folder"] for row in rows if row["held_out"] == "True"}) == 2
    for index, image in zip(batch.classes[:, -1], model.pixels(batch.tokens)[:, -1], strict=True):
        drawings = resize(torch.from_numpy(DRAWINGS[NAMES.index(rows[index]["folder"])]).float(), 28) / 255
        # Sorting the pixels undoes a rotation or a flip.
        assert (drawings.flatten(1).sort().values - image.flatten().sort().values).abs().amax(dim=1).min() < 0.003


def test_a_copy_of_a_class_is_the_same_class(plain, tmp_path, capsys):
    for name in ("first", "second"):
        shutil.make_archive(tmp_path / name, "zip", plain)
    found = read(tmp_path)
    expected = read(plain)
    assert "53 images are identical" in capsys.readouterr().err
    assert sorted(found.counts.tolist()) == sorted(COUNTS)
    assert found.pixels.unique(dim=0).equal(expected.pixels.unique(dim=0))
    # A stored run keeps the classes that it had, and is told.
    assert len(load_characters(Config(data=str(tmp_path)), upgrade.reading(2)).counts) == 12
    assert "Warning: 53 images" in capsys.readouterr().err


def test_a_stray_copy_stays_in_one_class_alone(plain, tmp_path):
    data = shutil.copytree(plain, tmp_path / "data")
    Image.open(data / "a b" / "00.png").save(data / "zebra" / "renamed.bmp")
    found = read(data)
    assert len(found.counts) == 6 and len(found.pixels) == len(found.pixels.unique(dim=0)) == 53


def test_a_folder_s_name_stays_text_in_the_table(call, tmp_path):
    names = ["=1+1", "+x", "-x", "@x", "x=", "plain"]
    call("train", "--preset", "smoke", "--steps", 1, "--data", save(tmp_path / "data", names=names), "--out", "run")
    with open(tmp_path / "run" / "classes.csv", encoding="utf-8") as file:
        assert {row["folder"] for row in csv.DictReader(file)} == {"'=1+1", "'+x", "'-x", "'@x", "x=", "plain"}
