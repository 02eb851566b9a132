"""Times reading generated annotation files up to the size of COCO train2017, beside pycocotools."""

import contextlib
import io
import json
import tempfile
import time
from pathlib import Path

import numpy as np
from pycocotools.coco import COCO

from fastheads.data.reading import read_annotations


def write(path: Path, images: int, boxes: int) -> None:
    rng = np.random.default_rng(0)
    outlines = rng.uniform(1, 200, (1000, 48)).round(2).tolist()  # COCO's have about 24 points
    document = {
        "images": [
            {"id": i, "file_name": f"{i:012}.jpg", "width": 640, "height": 480}
            for i in range(images)
        ],
        "categories": [{"id": i, "name": f"class {i}"} for i in range(80)],
        "annotations": [
            {"id": i, "image_id": i % images, "category_id": i % 80, "iscrowd": 0, "area": 1.5}
            | {"bbox": outlines[i % 1000][:4], "segmentation": [outlines[i % 1000]]}
            for i in range(boxes)
        ],
    }
    path.write_text(json.dumps(document))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "annotations.json"
        for images, boxes in ((11_800, 86_000), (118_000, 860_000)):
            write(path, images, boxes)
            start = time.perf_counter()
            read_annotations(path).cleaned()
            middle = time.perf_counter()
            with contextlib.redirect_stdout(io.StringIO()):
                COCO(path)
            print(
                f"{boxes:,} boxes: {middle - start:.2f} s; pycocotools {time.perf_counter() - middle:.2f} s"
            )
