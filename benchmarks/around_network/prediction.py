"""Predicts CTs with a sliding window, and saves each one's labels on its file's grid."""

import torch
from cts import preprocessing
from journal import Journal
from monai import transforms as T
from monai.data import DataLoader, Dataset, decollate_batch
from monai.inferers import sliding_window_inference

journal = Journal()
prepare = T.Compose(preprocessing(["image"]))
finish = T.Compose(
    [
        T.Invertd("pred", prepare, orig_keys="image", nearest_interp=False),
        T.AsDiscreted("pred", argmax=True),
        T.SaveImaged("pred", output_dir=journal.out, separate_folder=False, print_log=False),
    ]
)
model = torch.nn.Conv3d(1, 3, 1)
model.load_state_dict({"weight": torch.tensor([-1.0, 0, 1]).view(3, 1, 1, 1, 1), "bias": torch.tensor([0.3, 0, -0.6])})
loader = DataLoader(Dataset([{"image": name} for name in journal.files("ct/images/*")], prepare))

with torch.no_grad():
    for _ in range(journal.epochs):
        for batch in loader:
            batch["pred"] = sliding_window_inference(batch["image"], (96, 96, 64), 4, model)
            for each in decollate_batch(batch):
                finish(each)
journal.close()
