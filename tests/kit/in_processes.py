"""Run by test_processes.py under torchrun. The last process gets no data wherever that is allowed."""

import copy
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

from maskwright import kit


def meters_reduce_exactly_and_repeatably():
    meters = kit.Meters()
    if not idle:
        meters.update({"big": torch.tensor([[2**53 + 1, 1]]), "fine": 1 + 2**-40, "array": np.ones(3)})
    for _ in range(2):
        total = meters.reduce()
        assert total["big"].sum.tolist() == [[(2**53 + 1) * busy, busy]]
        assert total["fine"].mean == 1 + 2**-40
        assert total["array"].sum.tolist() == [busy] * 3


def counts_do_not_depend_on_the_processes():
    matrix, per_image = kit.ConfusionMatrix(2), kit.PerImageIoU(2)
    truth = torch.zeros(4, 4, dtype=torch.int64)
    for prediction in kit.shard([truth + 1, truth, truth]):
        matrix.update(prediction, truth)
        per_image.update(prediction, truth)
    assert matrix.compute().counts.tolist() == matrix.compute().counts.tolist() == [[32, 16], [0, 0]]
    assert matrix.compute().accuracy == per_image.compute() == 2 / 3
    matrix.reset()
    if not idle:
        matrix.update(*[np.zeros((4097, 4097), np.uint8)] * 2)
    assert matrix.compute().counts[0, 0] == 16_785_409 * busy


def multi_label_counts_do_not_either():
    matrix, truth = kit.ConfusionMatrix(2, multi_label=True), torch.tensor([[[1, 1], [0, 1]]])
    for prediction in kit.shard([truth, 1 - truth, truth]):
        matrix.update(prediction, truth)
    assert matrix.compute().counts.tolist() == [[[0, 0], [2, 4]], [[2, 1], [1, 2]]]


def gradients_equal_one_large_batch():
    torch.manual_seed(0)
    model, images, masks = nn.Conv2d(3, 2, 1), torch.randn(2 * size, 3, 8, 8), torch.randint(2, (2 * size, 8, 8))
    masks[0].view(-1)[1:] = 255
    masks[size - 1 :: size] = 255
    twin = copy.deepcopy(model)
    F.cross_entropy(twin(images), masks, ignore_index=255).backward()
    steps = kit.Steps(DistributedDataParallel(model), kit.cross_entropy, torch.optim.SGD(model.parameters(), 0.1))
    result = steps.train(*((images[[index]], masks[[index]]) for index in kit.shard(range(2 * size))))
    torch.testing.assert_close(model.weight.grad, twin.weight.grad, atol=1e-6, rtol=0)
    assert (result.loss == 0) == idle


def a_reloaded_checkpoint_gives_the_logged_score():
    torch.manual_seed(0)
    model, images, masks = (
        nn.Sequential(nn.BatchNorm2d(3), nn.Conv2d(3, 2, 1)),
        torch.randn(2, 1, 3, 8, 8),
        torch.randint(2, (2, 1, 8, 8)),
    )
    steps = kit.Steps(DistributedDataParallel(model), kit.cross_entropy, torch.optim.SGD(model.parameters(), 0.1))
    steps.train((images[0] + 5 * rank, masks[0]))
    shared, alone = kit.ConfusionMatrix(2), kit.ConfusionMatrix(2)
    for batch in kit.shard(list(zip(images, masks, strict=True))):
        steps.validate(batch, metric=shared)
    counts = shared.compute().counts
    kit.seed_everything(1, per_process=True)
    state = {"model": model, "random": kit.RandomState(), "matrix": shared}
    path = kit.Checkpoints(folder / "checkpoints").save(1, state)
    drawn = torch.rand(()).item()
    kit.restore(path, state)
    assert torch.rand(()).item() == drawn
    assert len(set(kit.gather(drawn))) == size
    for batch in zip(images, masks, strict=True):
        steps.validate(batch, metric=alone)
    assert alone.counts.tolist() == counts.tolist() == shared.compute().counts.tolist()


def features_come_once_each_in_order():
    for number in (2, 7):
        data = TensorDataset(torch.arange(number)[:, None].float(), torch.arange(number))
        for sampler in (DistributedSampler(data), kit.shard(range(number))):
            for out in (None, folder / "features.npy"):
                found = kit.collect_features(nn.Identity(), DataLoader(data, 2, sampler=sampler), out=out)
                assert found.features[:, 0].tolist() == found.labels.tolist() == list(range(number))


def features_of_each_processes_own_data_are_all_kept():
    data = TensorDataset(torch.arange(7)[:, None].float(), torch.arange(7))
    own = kit.shard(range(7))
    for dataset in (Subset(data, own), [data[index] for index in own], data):
        assert sorted(kit.collect_features(nn.Identity(), DataLoader(dataset, 2)).labels.tolist()) == list(range(7))


def one_folder_and_one_log():
    run = kit.make_run_folder(folder / "runs")
    with kit.Logger(run, tensorboard=False) as logger:
        logger.log(1, {"rank": rank})
    assert len(set(kit.gather(run))) == 1
    assert (run / "metrics.jsonl").read_text() == '{"rank": 0.0, "step": 1}\n'


with kit.process_group("cpu"):
    folder, rank, size = Path(sys.argv[1]), kit.rank(), kit.world_size()
    idle, busy = rank == size - 1, size - 1
    meters_reduce_exactly_and_repeatably()
    counts_do_not_depend_on_the_processes()
    multi_label_counts_do_not_either()
    gradients_equal_one_large_batch()
    a_reloaded_checkpoint_gives_the_logged_score()
    features_come_once_each_in_order()
    features_of_each_processes_own_data_are_all_kept()
    one_folder_and_one_log()
    (folder / f"passed-{rank}").touch()
