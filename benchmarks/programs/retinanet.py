"""A scripted 3D RetinaNet learns to box the kidneys, and then looks for them in a whole CT."""

import json

import torch
import torchvision  # noqa: F401  # MONAI's detector would import it on the clock
from journal import Journal
from monai import transforms as T
from monai.apps.detection.networks.retinanet_detector import RetinaNetDetector
from monai.apps.detection.networks.retinanet_network import RetinaNet, resnet_fpn_feature_extractor
from monai.apps.detection.transforms import dictionary as D
from monai.apps.detection.utils.anchor_utils import AnchorGeneratorWithAnchorShape
from monai.data import DataLoader, Dataset
from monai.data.utils import no_collation
from monai.networks.nets import resnet
from monai.utils import set_determinism

journal = Journal()
set_determinism(0)
boxes = json.loads((journal.data / "ct/boxes.json").read_text())
items = [{"image": file, "box": boxes, "label": [0] * len(boxes)} for file in journal.files("ct/images/*")]
prepare = [
    T.LoadImaged("image", ensure_channel_first=True),
    T.EnsureTyped(["image", "box", "label"], dtype=[torch.float32, torch.float32, torch.long]),
    T.ScaleIntensityRanged("image", a_min=-1024, a_max=300, b_min=0.0, b_max=1.0, clip=True),
]
augment = [
    D.RandCropBoxByPosNegLabeld("image", "box", "label", (80, 80, 32), pos=3, num_samples=2, whole_box=False),
    D.RandZoomBoxd("image", "box", "image", prob=0.2, min_zoom=0.7, max_zoom=1.4, padding_mode="constant"),
    D.RandFlipBoxd("image", "box", "image", prob=0.5, spatial_axis=0),
    D.RandRotateBox90d("image", "box", "image", prob=0.75),
    D.ClipBoxToImaged("box", "label", "image", remove_empty=True),
    T.RandGaussianNoised("image", prob=0.1),
    T.RandAdjustContrastd("image", prob=0.3, gamma=(0.7, 1.5)),
]
loader = DataLoader(Dataset(items[1:3], T.Compose(prepare + augment)), shuffle=True, collate_fn=no_collation)

anchors = AnchorGeneratorWithAnchorShape([1, 2, 4], [[12, 12, 6], [16, 16, 10], [24, 24, 12]])
backbone = resnet.ResNet("bottleneck", [3, 4, 6, 3], resnet.get_inplanes(), 3, 1, (7, 7, 7), (2, 2, 1))
features = resnet_fpn_feature_extractor(backbone, 3, returned_layers=[1, 2])
network = torch.jit.script(RetinaNet(3, 1, anchors.num_anchors_per_location()[0], features, size_divisible=(16, 16, 8)))
detector = RetinaNetDetector(network, anchors)
detector.set_atss_matcher(num_candidates=4, center_in_gt=False)
detector.set_hard_negative_sampler(batch_size_per_image=64, positive_fraction=0.3, pool_size=20, min_neg=16)
detector.set_target_keys("box", "label")
detector.set_box_selector_parameters(score_thresh=0.0, nms_thresh=0.22, detections_per_img=100)
optimizer = torch.optim.SGD(detector.network.parameters(), 1e-4, momentum=0.9, weight_decay=3e-5, nesterov=True)

for _ in range(journal.epochs):
    for (patches,) in loader:
        optimizer.zero_grad()
        losses = detector([patch["image"] for patch in patches], patches)
        loss = losses[detector.cls_key] + losses[detector.box_reg_key]
        loss.backward()
        optimizer.step()
        journal.losses.append(loss.item())
detector.eval()
with torch.no_grad():
    (found,) = detector([T.Compose([*prepare, T.CenterSpatialCropd("image", (160, 128, 48))])(items[0])["image"]])
journal.close(best_score=found["label_scores"].max().item())
