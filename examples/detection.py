"""Finds a bright rectangle in noise, with the detection recipe. It writes its log and checkpoints under runs/."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from fastcore.boxes import box_iou, non_max_suppression, xywh2xyxy
from fastcore.optim import param_group_no_wd
from fastcore.optim.lr_scheduler import CosineLR
from fastcore.recipes.detection import (
    DataLoaderX,
    create_logger,
    get_optimizer,
    initialize_weights,
    save_checkpoint,
    select_device,
    xyxy2xywh,
)

CFG = {
    "LOG_DIR": "runs",
    "DATASET": {"DATASET": "rectangles"},
    "MODEL": {"NAME": "grid"},
    "TRAIN": {"OPTIMIZER": "sgd", "LR0": 0.03, "MOMENTUM": 0.9, "WD": 5e-4, "NESTEROV": True},
}
EPOCHS, SIZE, CELL = 8, 32, 8


def rectangles(count: int) -> TensorDataset:
    corners = torch.randint(0, 18, (count, 2))
    boxes = torch.cat([corners, corners + torch.randint(8, 15, (count, 2))], dim=1)
    images = 0.2 * torch.randn(count, 1, SIZE, SIZE)
    for image, (left, top, right, bottom) in zip(images, boxes, strict=True):
        image[:, top:bottom, left:right] += 1
    return TensorDataset(images, boxes.float())


class Detector(nn.Module):
    """Each cell of a grid gives a score, and a box as centre and size."""

    def __init__(self) -> None:
        super().__init__()
        stages = [(nn.Conv2d(width, 16, 4, 2, 1), nn.BatchNorm2d(16), nn.ReLU()) for width in (1, 16, 16)]
        self.layers = nn.Sequential(*(layer for stage in stages for layer in stage), nn.Conv2d(16, 5, 1))
        centres = torch.arange(CELL / 2, SIZE, CELL)
        centres = torch.cartesian_prod(centres, centres).flip(1)
        self.register_buffer("anchors", torch.cat([centres, torch.full_like(centres, CELL)], dim=1))

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        cells = self.layers(images).flatten(2).transpose(1, 2)
        return cells[..., 0], self.anchors + CELL * cells[..., 1:]


def main() -> float:
    torch.manual_seed(0)
    logger, folder, _ = create_logger(CFG, __file__)
    device = select_device(logger)
    loader = DataLoaderX(rectangles(256), batch_size=16, shuffle=True, device=device)
    images, truths = (tensor.to(device) for tensor in rectangles(32).tensors)

    model = Detector().to(device)
    initialize_weights(model)
    optimizer = get_optimizer(CFG, param_group_no_wd(model)[0])
    scheduler = CosineLR(optimizer, EPOCHS * len(loader), lrf=0.01, fused=True)

    best = 0.0
    for epoch in range(1, EPOCHS + 1):
        model.train()
        for batch, corners in loader:
            (scores, boxes), targets = model(batch), xyxy2xywh(corners)
            cell = torch.cdist(targets[:, :2], model.anchors[:, :2]).argmin(1)  # the nearest cell predicts the box
            error = (boxes[torch.arange(len(cell)), cell] - targets).abs().mean() / CELL
            optimizer.zero_grad()
            (nn.functional.cross_entropy(scores, cell) + 2 * error).backward()
            optimizer.step()

        model.eval()
        overlaps = []
        with torch.no_grad():
            for scores, boxes, truth in zip(*model(images), truths, strict=True):
                corners = xywh2xyxy(boxes)
                found = corners[non_max_suppression(corners, scores, nms_thresh=0.3, max_proposals=1)]
                overlaps.append(box_iou(found, truth[None]).item())
        iou = sum(overlaps) / len(overlaps)
        logger.info("epoch %d: held-out IoU %.3f", epoch, iou)
        save_checkpoint(epoch, "grid", model, optimizer, folder, "last.pt", is_best=iou > best, scheduler=scheduler)
        best = max(best, iou)
    return best


if __name__ == "__main__":
    main()
