"""A 2D denoising diffusion model trains on small PNGs, and then draws a picture."""

import torch
import torch.nn.functional as F
from journal import Journal
from monai import transforms as T
from monai.data import CacheDataset, DataLoader
from monai.inferers import DiffusionInferer
from monai.networks.nets import DiffusionModelUNet
from monai.networks.schedulers import DDIMScheduler
from monai.utils import set_determinism

journal = Journal()
set_determinism(0)
transform = [
    T.LoadImaged("image", ensure_channel_first=True),
    T.ScaleIntensityRanged("image", a_min=0.0, a_max=255.0, b_min=0.0, b_max=1.0, clip=True),
    T.RandAffined("image", prob=0.5, rotate_range=0.09, translate_range=1, scale_range=0.05, padding_mode="zeros"),
]
items = [{"image": file} for file in journal.files("thumbnails/*.png")[:16]]
loader = DataLoader(CacheDataset(items, T.Compose(transform), progress=False), batch_size=8, shuffle=True)
model = DiffusionModelUNet(2, 1, 1, 1, (64, 128, 128), attention_levels=(False, True, True), num_head_channels=128)
scheduler = DDIMScheduler(num_train_timesteps=1000)
inferer, optimizer = DiffusionInferer(scheduler), torch.optim.Adam(model.parameters(), 2.5e-5)

for _ in range(journal.epochs):
    for batch in loader:
        optimizer.zero_grad()
        noise, times = torch.randn_like(batch["image"]), torch.randint(1000, (len(batch["image"]),))
        loss = F.mse_loss(inferer(batch["image"], model, noise, times), noise)
        loss.backward()
        optimizer.step()
        journal.losses.append(loss.item())
model.eval()
scheduler.set_timesteps(25)
picture = inferer.sample(torch.randn(1, 1, 64, 64), model, scheduler, verbose=False)
journal.close(spread=picture.std().item())
