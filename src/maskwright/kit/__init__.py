"""Parts for any PyTorch loop. Each works alone, in one process or many. docs/kit.md lists them all."""

from maskwright.confusion import Metrics
from maskwright.kit.batches import groups, to_device
from maskwright.kit.checkpoints import Checkpoints, Restored, restore
from maskwright.kit.features import Features, collect_features, linear_probe
from maskwright.kit.freezing import freeze, freeze_batchnorm, unfreeze
from maskwright.kit.logs import Logger, make_run_folder
from maskwright.kit.losses import WeightedLoss, cross_entropy, dice_loss, focal_loss, lovasz_loss
from maskwright.kit.meters import Meter, Meters
from maskwright.kit.metrics import ConfusionMatrix, PerImageIoU
from maskwright.kit.processes import process_group
from maskwright.kit.profiling import SystemMonitor, Timer
from maskwright.kit.schedules import EarlyStopping, Plateau, cosine, polynomial, ramp, set_rate, warmup
from maskwright.kit.seeding import RandomState, seed_everything, seed_worker
from maskwright.kit.steps import StepResult, Steps
from maskwright.kit.tiled import predict_tiled
from maskwright.support.processes import gather, on_first, rank, shard, world_size

__all__ = [
    "Checkpoints",
    "ConfusionMatrix",
    "EarlyStopping",
    "Features",
    "Logger",
    "Meter",
    "Meters",
    "Metrics",
    "PerImageIoU",
    "Plateau",
    "RandomState",
    "Restored",
    "StepResult",
    "Steps",
    "SystemMonitor",
    "Timer",
    "WeightedLoss",
    "collect_features",
    "cosine",
    "cross_entropy",
    "dice_loss",
    "focal_loss",
    "freeze",
    "freeze_batchnorm",
    "gather",
    "groups",
    "linear_probe",
    "lovasz_loss",
    "make_run_folder",
    "on_first",
    "polynomial",
    "predict_tiled",
    "process_group",
    "ramp",
    "rank",
    "restore",
    "seed_everything",
    "seed_worker",
    "set_rate",
    "shard",
    "to_device",
    "unfreeze",
    "warmup",
    "world_size",
]
