import io
import json
import shutil
import sys

import numpy as np
import pillow_heif
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import untrojan
from untrojan import UntrojanError
from untrojan.images.geometry import Geometry
from untrojan.images.imageset import ImageSet, load_images
from untrojan.images.label_files import read_labels
from untrojan.images.labels import match_labels

SMALL = Geometry(3, 8, 8)
GREYS = (np.arange(64).reshape(8, 8) * 4).astype(np.uint8)
UPRIGHT = Image.fromarray(GREYS)


def turned():
    picture = UPRIGHT.rotate(90)
    picture.getexif()[0x0112] = 6
    return picture


@pytest.mark.parametrize(
    ("name", "picture"),
    [
        ("grey.PNG", UPRIGHT),
        ("palette.png", UPRIGHT.convert("P")),
        ("rgba.png", UPRIGHT.convert("RGBA")),
        ("cmyk.tiff", UPRIGHT.convert("CMYK")),
        ("deep.png", Image.fromarray(GREYS.astype(np.uint16) * 257)),
        ("turned 猫.png", turned()),
    ],
)
def test_every_kind_of_picture_gives_the_same_pixels(tmp_path, name, picture):
    (tmp_path / "a" / "b").mkdir(parents=True)
    picture.save(tmp_path / "a" / "b" / name, exif=picture.getexif())
    (tmp_path / "notes.txt").write_text("stray")
    (tmp_path / "broken.jpg").write_bytes(b"no picture")
    loaded = load_images(tmp_path, SMALL, 10)
    torch.testing.assert_close(loaded.pixels, torch.from_numpy(GREYS / 255).float().expand(1, 3, 8, 8))
    assert loaded.skipped == 1 and "broken.jpg" in loaded.notes[0]


def test_every_container_gives_the_same_images_and_labels(tmp_path):
    labels = np.arange(6)
    array = np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), np.uint8)
    tensor = torch.from_numpy(array).permute(0, 3, 1, 2) / 255
    np.savez(tmp_path / "x.npz", x=array, y=labels)
    cells = []
    for picture in array:
        Image.fromarray(picture).save(buffer := io.BytesIO(), "png")
        cells.append({"bytes": buffer.getvalue(), "path": None})
    pq.write_table(pa.table({"image": cells, "label": labels}), tmp_path / "x.parquet")
    dataset = TensorDataset(tensor, torch.from_numpy(labels))
    for source in (tmp_path / "x.npz", tmp_path / "x.parquet", (array, labels), dataset, DataLoader(dataset, 4)):
        loaded = load_images(source, SMALL, 10)
        assert sorted(loaded.labels) == list(labels)
        torch.testing.assert_close(loaded.pixels, tensor[loaded.labels])


def test_normalised_images_are_refused():
    with pytest.raises(UntrojanError, match="normalisation"):
        load_images(torch.randn(4, 3, 8, 8), SMALL, 10)


def test_a_sample_covers_every_class(images):
    assert len(set(load_images(images, SMALL, 20).labels)) == 10


def test_class_folders_that_match_nothing_are_not_scored(clean, tmp_path):
    for name in ("cat", "dog"):
        (tmp_path / name).mkdir()
        UPRIGHT.save(tmp_path / name / "1.png")
    result = untrojan.evaluate(clean, tmp_path)
    assert result.accuracy is None and "match none" in result.notes[0]


_WRITERS = [
    "\n".join,
    lambda names: "\r\n".join(names) + "\r\n\r\n",
    lambda names: "id,name\n" + "\n".join(f'{at},"{name}"' for at, name in reversed(list(enumerate(names)))),
    lambda names: "\n".join(f"{name}\t{at}" for at, name in enumerate(names)),
    json.dumps,
    lambda names: json.dumps(dict(enumerate(names))),
    lambda names: json.dumps({name: at for at, name in enumerate(names)}),
]


@given(
    names=st.lists(st.from_regex(r"[a-zé猫][a-z '-]{0,8}[a-z]", fullmatch=True), min_size=2, max_size=6, unique=True),
    write=st.sampled_from(_WRITERS),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_label_files_read_as_people_save_them(tmp_path, names, write, encoding):
    (tmp_path / "labels").write_bytes(write(names).encode(encoding))
    assert read_labels(tmp_path / "labels", len(names)) == names
    with pytest.raises(UntrojanError):
        read_labels(tmp_path / "labels", len(names) + 2)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (",id,name\n0,0,cat\n1,1,dog\n2,2,fox", None),
        ("name,count\ncat,2\ndog,1\nfox,3", None),
        ("name;id;count\nfox;2;300\ncat;0;200\ndog;1;100", None),
        ("My classes\n\nClassId,SignName\n1,cat\n2,dog\n3,fox", None),
        ('[{"id": 1, "name": "dog"}, {"id": 0, "name": "cat"}, {"id": 2, "name": "fox"}]', None),
        ('[["cat", 0], ["dog", 1], ["fox", 2]]', None),
        ('{"labels": ["cat", "dog", "fox"]}', None),
        ("0 cat\n1 dog\n2 fox", None),
        ("1 year\n2 years\n3 years", ["1 year", "2 years", "3 years"]),
        ("20 km/h\n30 km/h\n50 km/h", ["20 km/h", "30 km/h", "50 km/h"]),
        ("tench, Tinca tinca\ngoldfish, Carassius\nhen", ["tench, Tinca tinca", "goldfish, Carassius", "hen"]),
    ],
)
def test_label_files_of_every_usual_shape_give_their_names(tmp_path, text, names):
    (tmp_path / "labels").write_text(text)
    assert read_labels(tmp_path / "labels", 3) == (names or ["cat", "dog", "fox"])


@pytest.mark.parametrize(
    "deep", [GREYS.astype(np.float32) / 255, GREYS.astype(np.float32), GREYS.astype(np.uint16) * 16]
)
def test_float_and_12_bit_pictures_are_scaled_by_the_whole_set(tmp_path, deep):
    Image.fromarray(deep).save(tmp_path / "bright.tif")
    Image.fromarray((deep / 8).astype(deep.dtype)).save(tmp_path / "dark.tif")
    loaded = load_images(tmp_path, SMALL, 10)
    brightest = dict(zip(loaded.names, loaded.pixels.amax((1, 2, 3)).tolist(), strict=True))
    assert brightest == pytest.approx({"bright.tif": 252 / 255, "dark.tif": 252 / 255 / 8}, abs=0.005)
    assert "white" in loaded.notes[0]


@pytest.mark.parametrize(("values", "cause"), [(GREYS.astype(np.float32) - 1000, "run from"), (GREYS // 16, "black")])
def test_pictures_of_no_usual_range_are_refused(tmp_path, values, cause):
    Image.fromarray(values).save(tmp_path / "scan.tif")
    with pytest.raises(UntrojanError, match=cause):
        load_images(tmp_path, SMALL, 10)


def _shards(folder, column):
    files = sorted(folder.rglob("*.png"))
    (folder / "set" / "data").mkdir(parents=True)
    for part in range(2):
        table = pa.table(
            {
                "meta": [{"width": 8}] * 2,
                "img": column(files[part::2]),
                "label": [one.parent.name for one in files[part::2]],
            }
        )
        pq.write_table(table, folder / "set" / "data" / f"test-{part}.parquet")
    return folder / "set"


def _npz(folder):
    np.savez(folder / "set.npz", x_train=np.stack([GREYS] * 4), y_train=["cat", "cat", "dog", "dog"])
    return folder / "set.npz"


@pytest.mark.parametrize(
    "pack",
    [
        lambda folder: folder,
        lambda folder: shutil.make_archive(folder.parent / "packed", "zip", folder),
        lambda folder: _shards(folder, lambda files: [{"bytes": one.read_bytes()} for one in files]),
        lambda folder: _shards(folder, lambda files: pa.array([one.read_bytes() for one in files], pa.large_binary())),
        lambda folder: _shards(folder, lambda files: [{"bytes": None, "path": str(one)} for one in files]),
        _npz,
    ],
)
def test_data_sets_as_people_keep_them_give_their_images_and_classes(tmp_path, pack):
    for name in ("train/cat", "train/dog", "val/cat", "test/dog"):
        (tmp_path / "tree" / name).mkdir(parents=True)
        UPRIGHT.save(tmp_path / "tree" / name / "1.png")
    loaded = load_images(pack(tmp_path / "tree"), SMALL, 10)
    assert sorted(loaded.labels) == ["cat", "cat", "dog", "dog"]
    torch.testing.assert_close(loaded.pixels, torch.from_numpy(GREYS / 255).float().expand(4, 3, 8, 8))


def test_heic_is_read_or_else_counted(tmp_path, monkeypatch):
    pillow_heif.from_pillow(UPRIGHT.convert("RGB")).save(tmp_path / "phone.HEIC", quality=-1)
    UPRIGHT.save(tmp_path / "other.png")
    assert load_images(tmp_path, SMALL, 10).pixels.std(0).max() < 0.02
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    assert "[heic]" in load_images(tmp_path, SMALL, 10).notes[0]


def _labelled(labels, **facts):
    return ImageSet(torch.zeros(len(labels), 1, 1, 1), list(map(str, labels)), labels, **facts)


@pytest.mark.parametrize("order", [sorted(map(str, range(12))), list(map(str, range(12))), ["cat", "dog"]])
def test_class_folders_are_taken_in_the_order_that_fits(order):
    answers = torch.arange(len(order))
    truth = match_labels(_labelled(order, all_labels=sorted(order)), None, len(order), answers)
    assert truth.accuracy(answers) == 1
    assert bool(truth.note) == (order == sorted(order))


def test_names_that_match_are_used_though_one_is_spelt_differently():
    truth = match_labels(_labelled([0, 1, 2], class_names=["b", "a", "grey"]), ["gray", "a", "b"], 3)
    assert truth.classes.tolist() == [2, 1, -1] and "grey" in truth.note


def test_wordnet_folders_are_imagenets_classes():
    assert match_labels(_labelled(["n01443537", "n15075141"]), None, 1000).classes.tolist() == [1, 999]
