import copy

import pytest
import torch
from torchvision.ops import box_iou, generalized_box_iou_loss

import fastheads
from comparison import relative_error
from fastheads.models import create_model, list_models
from fastheads.models.losses import giou_loss

SMALL = {
    "backbone": "resnet18",
    "min_size": 96,
    "max_size": 128,
    "channels": 32,
    "freeze_backbone": True,
}
PAPER_MODELS = [name for name in list_models() if name.endswith(("_codh", "_ffad"))]


def small_model(name, **options):
    budget = (
        {"rois_per_image": 32, "train_proposals": 100, "test_proposals": 40}
        if "rcnn" in name
        else {}
    )
    return create_model(name, 3, **SMALL | budget | options)


def scenes():
    """Two images of coloured rectangles, whose colour is their label."""
    images = [0.1 * torch.rand(3, 96, 128), 0.1 * torch.rand(3, 150, 120)]
    boxes = [[[10, 12, 50, 60], [70, 30, 120, 80]], [[20, 50, 100, 130]]]
    labels = [[0, 1], [2]]
    for image, corners, classes in zip(images, boxes, labels, strict=True):
        for (x1, y1, x2, y2), label in zip(corners, classes, strict=True):
            image[label, y1:y2, x1:x2] = 1
    return images, [
        {"boxes": torch.tensor(corners).float(), "labels": torch.tensor(classes)}
        for corners, classes in zip(boxes, labels, strict=True)
    ]


def trainable(name, **options):
    with torch.device("meta"):
        model = create_model(name, freeze_backbone=True, **options)
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)


@pytest.mark.parametrize(
    ("name", "plain", "with_codh", "on_resnet101"),
    [
        ("faster_rcnn", 41_527_712, 35_564_045, (60.52, 54.56)),
        ("libra_rcnn", 41_790_880, 35_827_213, (60.78, 54.82)),
        ("double_head_rcnn", 47_115_168, 41_151_501, (66.11, 60.14)),
        ("cascade_rcnn", 69_169_422, 51_278_411, (88.16, 70.27)),
    ],
)
def test_parameter_counts_of_table_10(name, plain, with_codh, on_resnet101):
    assert (trainable(name), trainable(name + "_codh")) == (plain, with_codh)
    deeper = (trainable(variant, backbone="resnet101") for variant in (name, name + "_codh"))
    assert tuple(round(count / 1e6, 2) for count in deeper) == on_resnet101


@pytest.mark.parametrize(
    ("name", "count"), [("retinanet", 37_743_348), ("fcos", 32_019_802), ("atss", 32_069_978)]
)
def test_parameter_counts_of_the_one_stage_baselines(name, count):
    assert trainable(name) == count


def modules(egca, sr, afe, ccr):
    return {"egca": bool(egca), "alpha": 5 if sr else None, "afe": bool(afe), "ccr": bool(ccr)}


@pytest.mark.parametrize(
    ("options", "millions"),
    [
        *(
            ({"alpha": alpha, "beta": beta}, millions)
            for alpha, beta, millions in [
                *((None, 0.5, 35.14), (None, 0.25, 31.91), (5, None, 35.56), (4, None, 33.20)),
                *(
                    (3, None, 31.37),
                    (2, None, 30.06),
                    (5, 0.5, 32.32),
                    (4, 0.5, 31.14),
                    (3, 0.5, 30.22),
                ),
            ]
        ),
        ({"reduction": "conv3x3"}, 35.83),
        ({"reduction": "depthwise"}, 35.24),
        (modules(0, 1, 0, 0) | {"reduction": "roi_align"}, 35.24),
        *(
            (modules(*row), 41.53)
            for row in [(0, 0, 0, 0), (0, 0, 1, 0), (0, 0, 0, 1), (1, 0, 0, 0), (1, 0, 1, 1)]
        ),
        *((modules(*row), 35.56) for row in [(0, 1, 0, 0), (0, 1, 1, 1), (1, 1, 1, 1)]),
    ],
    ids=str,
)
def test_parameter_counts_of_tables_7_to_9(options, millions):
    assert round(trainable("faster_rcnn_codh", **options) / 1e6, 2) == millions


def gradients(model, images, targets):
    torch.manual_seed(1)
    losses = model(images, targets)
    named = {
        name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad
    }
    return losses, dict(
        zip(named, torch.autograd.grad(sum(losses.values()), list(named.values())), strict=True)
    )


@pytest.mark.parametrize("name", list_models())
def test_every_parameter_gets_a_gradient_with_or_without_boxes(name):
    model, (images, targets) = small_model(name), scenes()
    nothing = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0, dtype=torch.int64)}
    for batch in (targets, [targets[0], nothing], [nothing, nothing]):
        losses, grads = gradients(model, images, batch)
        assert all(value.isfinite().all() for value in (*losses.values(), *grads.values()))
    with torch.autocast("cpu"):
        assert all(
            loss.dtype == torch.float32 and loss.isfinite()
            for loss in model(images, targets).values()
        )


@pytest.mark.parametrize("name", PAPER_MODELS)
def test_the_fused_and_reference_back_ends_agree(name):
    """In float64, so that rounding cannot flip a ReLU or change which RoIs are sampled."""
    model, (images, targets) = small_model(name).double(), scenes()
    for key, parameter in model.named_parameters():
        if "conv_offset" in key:
            torch.nn.init.normal_(parameter, std=0.05)
    images = [image.double() for image in images]
    fused = gradients(model, images, targets)
    with fastheads.backend("reference"):
        plain = gradients(model, images, targets)
    for actual, expected in zip(fused, plain, strict=True):
        assert all(
            relative_error(actual[key].detach(), expected[key].detach()) < 1e-8 for key in expected
        )


@pytest.mark.parametrize("name", PAPER_MODELS)
def test_it_overfits(name):
    model, (images, targets) = small_model(name, backbone="resnet10t"), scenes()
    model.backbone.requires_grad_(False)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 2e-3)
    steps = 360 if name == "retinanet_ffad" else 120  # its towers have no norms, and start slowly
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps)
    for _ in range(steps):
        optimizer.zero_grad()
        sum(model(images, targets).values()).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        found = model.eval()(images)
    for detections, target in zip(found, targets, strict=True):
        for box, label in zip(target["boxes"], target["labels"], strict=True):
            best = detections["boxes"][detections["labels"] == label][:1]
            assert box_iou(best, box[None]) > 0.5


@pytest.mark.parametrize("name", [name for name in PAPER_MODELS if "rcnn" in name])
def test_detections_do_not_depend_on_the_other_images_rois(name):
    model = small_model(name, score_threshold=0.0).double().eval()
    for parameter in model.roi_heads.parameters():
        torch.nn.init.normal_(parameter, std=0.5 if parameter.numel() < 20 else 0.02)
    first, second, third = torch.rand(3, 3, 96, 128, dtype=torch.float64)
    with torch.no_grad():
        alone = model([first])[0]
        torch.testing.assert_close(model([first, second])[0], alone)
        torch.testing.assert_close(model([third, second, first])[2], alone)


@pytest.mark.parametrize("name", ["faster_rcnn_codh", "double_head_rcnn_codh", "cascade_rcnn_codh"])
@pytest.mark.parametrize("count", [0, 1, 7])
def test_any_roi_count(name, count):
    model, (images, targets) = small_model(name, score_threshold=0.0), scenes()
    model.rpn.test_budget = model.rpn.train_budget = model.rpn.test_budget._replace(proposals=count)
    empty = [{key: value[:0] for key, value in target.items()} for target in targets]
    assert all(grad.isfinite().all() for grad in gradients(model, images, empty)[1].values())
    for detections in model.eval()(images):
        assert (len(detections["boxes"]) > 0) == (count > 0)


@pytest.mark.parametrize("name", list_models())
def test_detections_are_in_the_images_own_pixels(name):
    images = [torch.rand(3, 300, 200), torch.rand(3, 20, 45), torch.rand(3, 1, 1)]
    model = small_model(name, score_threshold=0.0, max_detections=9).eval()
    for image, found in zip(images, model(images), strict=True):
        assert found["boxes"].shape == (9, 4) and found["labels"].dtype == torch.int64
        assert (found["scores"].diff() <= 0).all() and found["labels"].max() < 3
        limits = torch.tensor([image.shape[2], image.shape[1]] * 2)
        assert (found["boxes"] >= 0).all() and (found["boxes"] <= limits + 1e-3).all()


@pytest.mark.parametrize(
    "backbone", ["resnext50_32x4d", "mobilenetv3_small_050", "convnext_atto", "efficientnet_b0"]
)
def test_other_backbones(backbone):
    model = small_model("atss_ffad", backbone=backbone)
    assert all(grad.isfinite().all() for grad in gradients(model, *scenes())[1].values())
    assert not next(model.backbone.parameters()).requires_grad


def test_frozen_norms_keep_their_statistics():
    for frozen in (True, False):
        model = small_model("fcos", freeze_backbone=frozen).train()
        before = copy.deepcopy(model.backbone.body.layer3[0].bn1.running_mean)
        model(*scenes())
        assert torch.equal(model.backbone.body.layer3[0].bn1.running_mean, before) == frozen


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"name": "yolo"}, ValueError, "the models are faster_rcnn"),
        ({"name": "fcos", "alpha": 4}, TypeError, "fcos has no option 'alpha'"),
        ({"name": "fcos", "min_size": "big"}, TypeError, "min_size must be of type int"),
        ({"name": "fcos", "min_size": 0}, ValueError, "min_size must be at least 1"),
        ({"name": "fcos", "num_classes": 0}, ValueError, "num_classes"),
        ({"name": "fcos", "backbone": "hf-hub:someone/model"}, ValueError, "name of a timm model"),
        ({"name": "fcos_ffad", "flows": 4}, ValueError, "flows must be 3 or 5"),
        ({"name": "faster_rcnn_codh", "alpha": 6}, ValueError, "alpha must be"),
    ],
)
def test_bad_options(arguments, error, message):
    with pytest.raises(error, match=message), torch.device("meta"):
        create_model(**arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": torch.tensor([3])}, "labels run from 0 to 2"),
        ({"boxes": torch.tensor([[5.0, 5, 5, 9]])}, r"targets\[1\] has the box"),
        ({"boxes": torch.zeros(2, 4)}, r"targets\[1\] must have boxes \[N, 4\]"),
    ],
)
def test_bad_targets(change, message):
    model, (images, targets) = small_model("retinanet"), scenes()
    with pytest.raises(ValueError, match=message):
        model(images, [targets[0], targets[1] | change])
    with pytest.raises(ValueError, match="targets must have an entry"):
        model(images)
    with pytest.raises(ValueError, match=r"images\[0\] must be \[3, H, W\] floats"):
        model([images[0].byte()], targets[:1])


def test_smaller_anchors_give_small_objects_a_positive():
    targets = [{"boxes": torch.tensor([[40.0, 40, 54, 54]]), "labels": torch.tensor([0])}]
    losses = [
        small_model("faster_rcnn", anchor_scale=scale)([torch.rand(3, 96, 128)], targets)
        for scale in (8, 4)
    ]
    assert losses[0]["loss_rpn_bbox"] == 0 < losses[1]["loss_rpn_bbox"]


def test_giou_loss_is_torchvisions():
    corners = 20 * torch.rand(2, 200, 2, dtype=torch.float64)
    boxes, targets = torch.cat([corners, corners + 1 + 9 * torch.rand_like(corners)], 2)
    torch.testing.assert_close(giou_loss(boxes, targets), generalized_box_iou_loss(boxes, targets))


@pytest.mark.parametrize(("centre_sampling", "side"), [(False, 7), (True, 3)])
def test_fcos_positives_fill_a_box_or_its_centre(centre_sampling, side):
    head = small_model("fcos", centre_sampling=centre_sampling).head
    anchors = head.grid([torch.empty(1, 1, 16 >> level, 16 >> level) for level in range(5)])
    matches = head.matcher(
        anchors, torch.tensor([[[32.0, 32, 88, 88]]]), torch.tensor([[128, 128]])
    )[0]
    expected = torch.zeros(16, 16, dtype=torch.bool)
    expected[7 - side // 2 : 8 + side // 2, 7 - side // 2 : 8 + side // 2] = True
    assert torch.equal(matches[:256].view(16, 16) == 0, expected) and (matches[256:] < 0).all()
