import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageDraw

from shardfleet import PermanentError
from shardfleet.testing import run_shard

pytest.importorskip("timm")

from consumers.classify_images import ClassifyImages


@pytest.fixture(scope="module")
def handler(need_model):
    need_model("timm/resnet18.a1_in1k", "model.safetensors")
    return ClassifyImages()


def clock():
    image = Image.new("RGB", (256, 256), "white")
    draw = ImageDraw.Draw(image)
    draw.ellipse((24, 24, 232, 232), outline="black", width=6)
    for hour in range(1, 13):
        place = 128 + 128j - 82j * 1j ** (hour / 3)
        draw.text((place.real, place.imag), str(hour), "black", anchor="mm", font_size=22)
    draw.line([(128, 66), (128, 128), (172, 144)], "black", width=5)
    return image


def png(image, **options):
    data = io.BytesIO()
    image.save(data, "PNG", **options)
    return data.getvalue()


def test_hugging_face_parquet_gets_labels_and_loses_its_images(handler, tmp_path):
    images = [png(clock()), b"not an image", png(clock().convert("L"))]
    rows = [{"n": n, "image": {"bytes": data, "path": None}} for n, data in enumerate(images)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "in.parquet")
    result = run_shard(ClassifyImages, tmp_path / "in.parquet", each="batch", rows={"max_failed_rows": 1})
    table = pq.read_table(result.output).to_pydict()
    assert (list(table), table["n"], len(result.failed_rows)) == (["n", "label", "score"], [0, 2], 1)
    assert all("clock" in label for label in table["label"])
    assert all(0.3 < score <= 1 for score in table["score"])


def test_every_kind_of_row_gives_the_same_upright_image(handler, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 3  # taken upside down
    (tmp_path / "a.png").write_bytes(png(clock()))
    rows = [
        {"image": "a.png", "file": tmp_path / "a.png"},
        {"JPEG": png(clock().convert("RGBA"))},
        {"png": png(clock().rotate(180), exif=exif)},
    ]
    expected = handler.prepare({"image": png(clock())})
    assert all(handler.prepare(row).equal(expected) for row in rows)


def test_a_column_of_paths_is_told_what_to_set(handler):
    with pytest.raises(PermanentError, match="set `file` in"):
        handler.prepare({"id": 1, "image": "a.png"})
