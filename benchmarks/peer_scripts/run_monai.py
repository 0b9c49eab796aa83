"""MONAI's residual U-Net, with the loss and the sampling of its fast training tutorial.

For so short a run it has the width of MONAI's other tutorials, no dropout, and AdamW, whose rate follows the clock.
It runs in float32: on a processor, bfloat16 saves a tenth of a step, and gave wrong gradients for a 3-D convolution.
Volumes keep their stored orientation, and labels fit them by index. Only the largest region of a mask is kept.
"""

from pathlib import Path

import nibabel
import numpy as np
import torch
from job import Job, lr_factor
from monai import transforms
from monai.data import set_track_meta
from monai.inferers import sliding_window_inference
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from monai.utils import set_determinism

BATCH, LR = 4, 5e-3
job = Job()
patch, keys = job.settings["patch"], ("image", "label")
set_determinism(0)
set_track_meta(False)
rng = np.random.default_rng(0)


def resize(voxels: torch.Tensor, shape: tuple[int, ...], mode: str) -> torch.Tensor:
    return torch.nn.functional.interpolate(voxels[None], shape, mode=mode)[0]


def read(file: nibabel.Nifti1Image) -> torch.Tensor:
    return torch.tensor(file.get_fdata(dtype=np.float32))[None]


def prepare(file: nibabel.Nifti1Image) -> torch.Tensor:
    shape = np.rint(np.multiply(file.shape, file.header.get_zooms()) / job.settings["spacing"]).astype(int)
    return transforms.NormalizeIntensity(nonzero=True)(resize(read(file), shape.tolist(), "trilinear"))


def load_case(image_path: Path, label_path: Path) -> dict:
    image = prepare(nibabel.load(image_path))
    case = {"image": image, "label": resize(read(nibabel.load(label_path)), image.shape[1:], "nearest-exact")}
    return transforms.FgBgToIndicesd("label")(transforms.SpatialPadd(keys, patch)(case))


@torch.no_grad()
def predict(image: Path, mask: Path) -> None:
    file = nibabel.load(image)
    logits = sliding_window_inference(prepare(file)[None], patch, BATCH, model, overlap=0.5, mode="gaussian")[0]
    indices = resize(logits, file.shape, "trilinear").max(0, keepdim=True).indices
    indices = transforms.KeepLargestConnectedComponent(is_onehot=False, independent=False)(indices)
    nibabel.Nifti1Image(np.array(job.values)[indices[0]], file.affine, file.header, dtype=np.uint8).to_filename(mask)


cases = [load_case(*pair) for pair in job.pairs]
crop = transforms.RandCropByPosNegLabeld(
    keys, "label", patch, fg_indices_key="label_fg_indices", bg_indices_key="label_bg_indices"
)
jitter = transforms.Compose([transforms.RandScaleIntensity(0.1, prob=1), transforms.RandShiftIntensity(0.1, prob=1)])
model = UNet(3, 1, len(job.values), (16, 32, 64, 128, 256), job.settings["strides"], num_res_units=2, norm="batch")
loss = DiceCELoss(False, to_onehot_y=True, softmax=True, squared_pred=True, batch=True, lambda_dice=0.5, lambda_ce=0.5)
optimizer = torch.optim.AdamW(model.parameters(), LR, fused=True)
while (spent := job.tick()) < 1:
    optimizer.param_groups[0]["lr"] = LR * lr_factor(spent)
    crops = [crop(cases[index])[0] for index in rng.integers(len(cases), size=BATCH)]
    logits = model(torch.stack([jitter(one["image"]) for one in crops]))
    optimizer.zero_grad()
    loss(logits, torch.stack([one["label"] for one in crops])).backward()
    optimizer.step()
model.eval()
job.finish(predict)
