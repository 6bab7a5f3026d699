import io
import json

import numpy as np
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
from untrojan.images.imageset import load_images
from untrojan.images.label_files import read_labels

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
    assert loaded.skipped == 1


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
