"""A detector as an ONNX file, checked in ONNX Runtime before it is written."""

import copy
import json
from typing import Any

import onnxruntime
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastheads.onnx
from fastheads.inputs.errors import InputError
from fastheads.models.boxes import Detections
from fastheads.models.detectors import Detector

INPUT, OUTPUTS = "image", ("boxes", "labels", "scores")
# Two detections are the same within this share of the image's long side, and this much of a score.
TOLERANCE = 1e-3
# Rounding can reorder scores this close, and so change which of them make the list.
TIE = 1e-5
# It can also tip an IoU over the threshold of NMS, or a RoI into another level.
MOST_DIFFERENT = 0.1


class _OneImage(nn.Module):
    def __init__(self, model: Detector) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        (found,) = self.model([image])
        return tuple(found[name] for name in OUTPUTS)


def checked_onnx(model: Detector) -> tuple[bytes, str]:
    """The contents of the file for a model on the CPU, and a sentence on how it was checked."""
    side = min(model.min_size, model.max_size)
    sizes = [(side * 3 // 4 + 1, side + 3), (side * 3 // 2 + 5, side + 11)]
    contents = _as_onnx(model)
    count, note = check(contents, model, sizes), ""
    if count == 0:  # two empty lists agree whatever the file does
        keen = copy.deepcopy(model)
        keen.selection.score_threshold = 0.0
        count = check(_as_onnx(keen), keen, sizes)
        note = " of a copy without the score threshold, since neither finds anything with it"
    at = " and ".join(f"{height}x{width}" for height, width in sizes)
    return contents, f"At {at}, ONNX Runtime agrees with the model on {count} detections{note}"


def _as_onnx(model: Detector) -> bytes:
    try:
        program = fastheads.onnx.export(
            _OneImage(model).eval(),
            (torch.zeros(3, 200, 201),),
            None,
            input_names=[INPUT],
            output_names=OUTPUTS,
            dynamic_shapes=({1: "height", 2: "width"},),
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise InputError(
            f"{model.config['name']} on {model.config['backbone']} cannot be exported for images "
            f"of any size. A backbone must not branch on the size. torch says: {cause[:200]}"
        ) from error
    graph = program.model.graph
    for node in graph.all_nodes():  # the exporter notes stack traces, which hold the user's paths
        node.metadata_props.clear()
    for output in graph.outputs:
        output.shape = type(output.shape)(["detections", *output.shape[1:]])
    described = {
        "class_names": [category.name for category in model.categories],
        "class_ids": [category.id for category in model.categories],
        "pixel_range": model.pixel_range,
        "config": model.config,
    }
    program.model.metadata_props.update({key: json.dumps(item) for key, item in described.items()})
    return program.model_proto.SerializeToString()


def check(contents: bytes, model: Detector, sizes: list[tuple[int, int]]) -> int:
    """Raises unless the file gives the model's detections. Returns how many they agree on."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    agreed = 0
    for size in sizes:
        image = _texture(size)
        with torch.no_grad():
            (expected,) = model([image])
        try:
            session = onnxruntime.InferenceSession(contents, options, ["CPUExecutionProvider"])
            outputs: Any = session.run(OUTPUTS, {INPUT: image.numpy()})
        except Exception as error:  # its errors have no base class of their own
            raise InputError(
                f"ONNX Runtime {onnxruntime.__version__} cannot run the exported model: {error}"
            ) from error
        found = dict(zip(OUTPUTS, map(torch.from_numpy, outputs), strict=True))
        missing, extra = _unmatched(expected, found, size), _unmatched(found, expected, size)
        different = max(_count_beyond_ties(missing, found), _count_beyond_ties(extra, expected))
        if different > MOST_DIFFERENT * len(expected["scores"]):
            raise InputError(
                f"at {size[0]}x{size[1]}, ONNX Runtime lacks {len(missing)} of the model's "
                f"{len(expected['scores'])} detections, and has {len(extra)} others"
            )
        agreed += len(expected["scores"]) - len(missing)
    return agreed


def _texture(size: tuple[int, int]) -> Tensor:
    """Blobs of every scale, with no flat areas, whose scores would tie."""
    generator = torch.Generator().manual_seed(0)
    layers = [torch.randn(1, 3, cells, cells, generator=generator) for cells in (4, 12, 36, 108)]
    return (
        torch.cat([F.interpolate(layer, size, mode="bilinear") for layer in layers])
        .sum(0)
        .sigmoid()
    )


def _unmatched(ours: Detections, theirs: Detections, size: tuple[int, int]) -> Tensor:
    """The scores of those of our detections that they lack."""
    rows, others = (
        torch.column_stack([found["boxes"] / max(size), found["labels"], found["scores"]])
        for found in (ours, theirs)
    )
    return ours["scores"][~(torch.cdist(rows, others, p=torch.inf) < TOLERANCE).any(1)]


def _count_beyond_ties(scores: Tensor, other: Detections) -> int:
    """Leaves out those that tie with the other list's last, where either could have been cut."""
    last = other["scores"][-1:]
    return int((~((scores[:, None] - last).abs() < TIE).any(1)).sum())
