"""Other people's checkpoints."""

import argparse
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from maskwright import MaskwrightError, kit


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 2, 1))


def stepped(model, **options):
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    step(model, optimizer)
    return optimizer


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.linspace(0, 1, 75).view(1, 3, 5, 5) ** 2).square().sum().backward()
    optimizer.step()


def is_same(first, second):
    return all(map(torch.equal, first.parameters(), second.parameters()))


def test_a_wrong_name_is_answered_with_all_names_of_the_file(tmp_path):
    states = {name: network(0).state_dict() for name in "GD"}
    torch.save(states | {"optimizer": {}, "epoch": 1, "global_step": 2, "a": 1, "b": 1}, tmp_path / "gan.pt")
    with pytest.raises(
        MaskwrightError, match=r"nothing for critic. It holds: G, D, optimizer, epoch, global_step, a, b\."
    ):
        kit.restore(tmp_path / "gan.pt", {"G": network(1), "critic": network(1)})


def test_numpy_values_arguments_and_paths_are_read(tmp_path):
    ious = np.asfortranarray(np.arange(6, dtype=">f4").reshape(2, 3))
    args = argparse.Namespace(lr=np.float32(0.5), data=Path("a/b"))
    torch.save(
        {"model": network(0).state_dict(), "best": np.float64(0.7), "args": args, "ious": ious}, tmp_path / "a.pt"
    )
    model = network(1)
    values = kit.restore(tmp_path / "a.pt", {"model": model, "args": None, "ious": None}).values
    assert is_same(model, network(0))
    assert (values["best"], values["args"].lr, Path(values["args"].data)) == (0.7, 0.5, Path("a/b"))
    np.testing.assert_array_equal(values["ious"], ious)


def test_an_array_of_objects_is_refused(tmp_path):
    torch.save({"model": network(0).state_dict(), "things": np.array([None])}, tmp_path / "a.pt")
    with pytest.raises(MaskwrightError, match="could run code"):
        kit.restore(tmp_path / "a.pt", {"model": network(1)})


def test_a_lightning_checkpoint_gives_its_network_optimizer_and_scheduler(tmp_path):
    saved = network(0)
    optimizer = stepped(saved, lr=0.25)
    content = {
        "state_dict": nn.ModuleDict({"net": saved, "loss": nn.CrossEntropyLoss(torch.ones(2))}).state_dict(),
        "optimizer_states": [optimizer.state_dict()],
        "lr_schedulers": [torch.optim.lr_scheduler.StepLR(optimizer, 7).state_dict()],
        "global_step": 12,
    }
    torch.save(content, tmp_path / "last.ckpt")
    model, said = network(1), []
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "epoch": 3}
    restored = kit.restore(tmp_path / "last.ckpt", objects, log=said.append)
    assert is_same(model, saved)
    assert (optimizer.param_groups[0]["lr"], len(optimizer.state), scheduler.step_size) == (0.25, 4, 7)
    assert (restored.step, restored.values["epoch"], restored.defaults) == (12, 3, ("epoch",))
    assert ("loss.weight" in said[0], "has no epoch" in said[1]) == (True, True)
    with pytest.raises(MaskwrightError, match="nothing for epoch"):
        kit.restore(tmp_path / "last.ckpt", objects, strict=True)


def test_of_two_parts_that_fit_only_a_name_chooses(tmp_path):
    torch.save({"state_dict": nn.ModuleDict({"net": network(0), "ema": network(2)}).state_dict()}, tmp_path / "a.ckpt")
    with pytest.raises(MaskwrightError, match="does not fit"):
        kit.restore(tmp_path / "a.ckpt", {"model": network(1)})
    net, ema = network(1), network(1)
    kit.restore(tmp_path / "a.ckpt", {"net": net, "ema": ema})
    assert is_same(net, network(0))
    assert is_same(ema, network(2))


def test_a_fresh_start_beside_other_checkpoints_is_said(tmp_path):
    said = []
    assert kit.Checkpoints(tmp_path).restore({"epoch": 0}, log=said.append).path is None
    assert not said
    torch.save(network(0).state_dict(), tmp_path / "ckpt-3k.pth")
    assert kit.Checkpoints(tmp_path).restore({"epoch": 0}, log=said.append).path is None
    assert "ckpt-3k.pth" in said[0]


def test_moments_from_another_memory_layout_give_the_same_updates(tmp_path):
    saved = network(0)
    optimizer = stepped(saved, fused=True)
    path = kit.Checkpoints(tmp_path).save(1, {"model": saved, "optimizer": optimizer})
    step(saved, optimizer)
    model = network(1).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    kit.restore(path, {"model": model, "optimizer": optimizer})
    step(model, optimizer)
    torch.testing.assert_close(list(model.parameters()), list(saved.parameters()), atol=1e-6, rtol=0)
