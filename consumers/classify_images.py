"""Label images with a timm classifier: a folder, tars or Parquet in, `label` and `score` out.

pip install shardfleet pillow timm
"""

import io
from pathlib import Path
from typing import Any

import timm
import torch
from PIL import Image, ImageOps

from shardfleet import PermanentError

COLUMNS = ("image", "file", "jpg", "jpeg", "png", "webp")


class ClassifyImages:
    """The image is in `column`, or else in the first of COLUMNS, in either case, that is not text."""

    def __init__(self, model: str = "timm/resnet18.a1_in1k", column: str | None = None) -> None:
        self.column = column
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model = timm.create_model(f"hf-hub:{model}", pretrained=True).eval().to(self.device)
        self.transform = timm.data.create_transform(**timm.data.resolve_model_data_config(self.model))
        self.labels = self.model.pretrained_cfg.get("label_names")
        if not self.labels:
            imagenet = timm.data.ImageNetInfo(timm.data.infer_imagenet_subset(self.model))
            self.labels = imagenet.label_descriptions()

    def prepare(self, row: dict[str, Any]) -> torch.Tensor:
        names = {name.lower(): name for name, value in row.items() if not isinstance(value, str)}
        column = self.column or next((names[name] for name in COLUMNS if name in names), "image")
        source = row[column]
        if isinstance(source, dict):  # as Hugging Face stores an image
            source = source.get("bytes")
        if not isinstance(source, bytes | Path):
            raise PermanentError(f"`{column}` holds no image. For paths or URLs, set `file` in [table].")
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
            return self.transform(ImageOps.exif_transpose(image).convert("RGB"))

    def __call__(self, batch: list[torch.Tensor]) -> dict[str, Any]:
        with torch.inference_mode():
            scores, classes = self.model(torch.stack(batch).to(self.device)).softmax(dim=1).max(dim=1)
        return {"label": [self.labels[index] for index in classes.tolist()], "score": scores.cpu().numpy()}
