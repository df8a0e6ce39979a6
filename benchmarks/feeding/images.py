"""JPEGs in Parquet, to be decoded, resized and normalised."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

SIDE = 224
SHAPE = (3, SIDE, SIDE)
_PHOTO = (864, 648)
_MEAN = np.array([0.485, 0.456, 0.406], np.float32)[:, None, None] * 255
_SPREAD = np.array([0.229, 0.224, 0.225], np.float32)[:, None, None] * 255


def prepare(jpeg: bytes) -> NDArray[np.float32]:
    photo = Image.open(io.BytesIO(jpeg)).convert("RGB")
    return normalise(np.asarray(photo.resize((SIDE, SIDE), Image.Resampling.BILINEAR)))


def normalise(pixels: NDArray[Any]) -> NDArray[np.float32]:
    planes = pixels.transpose(2, 0, 1).astype(np.float32, order="C")
    planes -= _MEAN
    planes /= _SPREAD
    return planes


def write(stem: Path, ids: list[str], random: np.random.Generator) -> list[int]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    scene, (width, height), jpegs = _scene(random), _PHOTO, []
    for left, top in random.integers(0, height, (len(ids), 2)).tolist():
        scene.crop((left, top, left + width, top + height)).save(jpeg := io.BytesIO(), "JPEG", quality=85)
        jpegs.append(jpeg.getvalue())
    pq.write_table(pa.table({"id": ids, "image": jpegs}), stem.with_suffix(".parquet"), row_group_size=128)
    return [1] * len(ids)


def _scene(random: np.random.Generator) -> Image.Image:
    """Noise that weakens with its frequency, as a photograph's detail does."""
    size = (2 * _PHOTO[0], 2 * _PHOTO[1])
    pixels = np.full((size[1], size[0], 3), 128, np.float32)
    for grain, strength in ((256, 0.7), (32, 0.3), (8, 0.15), (2, 0.08)):
        noise = random.integers(0, 256, (size[1] // grain, size[0] // grain, 3), np.uint8)
        layer = Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC)
        pixels += (np.asarray(layer, np.float32) - 128) * strength
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
