"""Trains MONAI's RetinaNet on bright boxes, then detects them. Arguments: data folder (not read), output folder."""

import sys
from pathlib import Path

import torch
from monai.apps.detection.networks.retinanet_detector import RetinaNetDetector
from monai.apps.detection.networks.retinanet_network import RetinaNet
from monai.apps.detection.transforms.dictionary import ClipBoxToImaged, ConvertBoxToStandardModed, RandFlipBoxd
from monai.apps.detection.utils.anchor_utils import AnchorGeneratorWithAnchorShape
from monai.data import DataLoader, Dataset
from monai.data.utils import no_collation
from monai.networks.blocks import Convolution
from monai.transforms import Compose
from monai.utils import set_determinism

out = Path(sys.argv[2])
set_determinism(0)


def case(corner, size):
    image = 0.1 * torch.randn(1, 16, 16, 16)
    image[(0, *(slice(start, start + size) for start in corner))] += 1
    return {"image": image, "box": torch.tensor([[*corner, size, size, size]]).float(), "label": torch.tensor([0])}


class Features(torch.nn.Sequential):
    out_channels = 8

    def __init__(self):
        super().__init__(Convolution(3, 1, 8, strides=2, bias=False), Convolution(3, 8, 8, bias=False))


cases = [case((1, 2, 3), 5), case((8, 3, 6), 7), case((4, 9, 2), 6), case((12, 6, 8), 6)]
augmentation = Compose(
    [
        ConvertBoxToStandardModed("box", mode="xyzwhd"),
        ClipBoxToImaged("box", "label", "image"),
        RandFlipBoxd("image", "box", "image", prob=0.5, spatial_axis=0),
    ]
)
anchors = AnchorGeneratorWithAnchorShape([1], [[4, 4, 4], [7, 7, 7]])
detector = RetinaNetDetector(RetinaNet(3, 1, 2, Features(), size_divisible=2), anchors)
detector.set_atss_matcher(num_candidates=4)
detector.set_box_regression_loss(torch.nn.SmoothL1Loss(beta=1 / 9), encode_gt=True, decode_pred=False)
detector.set_hard_negative_sampler(batch_size_per_image=32, positive_fraction=0.3)
detector.set_target_keys(box_key="box", label_key="label")
detector.set_box_selector_parameters(score_thresh=0.001, nms_thresh=0.2, detections_per_img=5)
optimizer = torch.optim.SGD(detector.parameters(), 0.02, momentum=0.9)

losses = []
for _ in range(2):
    for batch in DataLoader(Dataset(cases, augmentation), batch_size=2, shuffle=True, collate_fn=no_collation):
        optimizer.zero_grad()
        terms = detector([each["image"] for each in batch], [{k: each[k] for k in ("box", "label")} for each in batch])
        sum(terms.values()).backward()
        optimizer.step()
        losses.append([term.item() for term in terms.values()])

detector.eval()
with torch.no_grad():
    found = detector([each["image"] for each in cases])
torch.save({"losses": torch.tensor(losses), "found": found, "weights": detector.state_dict()}, out / "results.pt")
