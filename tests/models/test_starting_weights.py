import shutil

import pytest
import torch
from helpers import blob_set, noise, same, save, save_tiff, stop_at, stripes, weights, write
from safetensors.torch import load_file

import maskwright
from maskwright import MaskwrightError, train


def initial(run):
    return load_file(run / "model-initial" / "model.safetensors")


def test_the_same_classes_keep_every_weight_and_earlier_training_images_are_not_held_out(trained, tmp_path):
    data, run = trained
    shutil.copytree(data / "val", tmp_path / "data" / "train")
    shutil.copytree(data / "train", tmp_path / "data" / "test")
    scores = train(tmp_path / "data", out=tmp_path / "run", init=run, steps=2).scores
    assert same(weights(run), initial(tmp_path / "run"))
    assert scores.miou > 0.7
    assert scores.held_out is False


@pytest.mark.slow
@pytest.mark.parametrize("values", [(0, 1, 2, 3), (0, 3, 7)])
def test_other_classes_change_only_the_last_layer(trained, tmp_path, capsys, values):
    data = blob_set(tmp_path / "data", values=values)
    write(data / "classes.csv", "value,name\n" + "".join(f"{value},other {value}\n" for value in values))
    source = shutil.copytree(trained[1] / "model", tmp_path / "source")
    with pytest.raises(KeyboardInterrupt):
        train(data, out=tmp_path / "run", init=source, steps=3, sink=stop_at(1))
    assert "Its classes were" in capsys.readouterr().err
    before, after = weights(trained[1]), initial(tmp_path / "run")
    changed = set() if values == (0, 3, 7) else {"detail.out.weight", "detail.out.bias"}  # Those only got names.
    assert {key for key in before if not before[key].equal(after[key])} == changed
    shutil.rmtree(source)
    assert len(maskwright.resume(tmp_path / "run").scores.classes) == len(values)


@pytest.mark.slow
def test_a_state_dict_from_smp_loads_into_the_same_architecture_and_no_other(trained, tmp_path, capsys):
    import segmentation_models_pytorch as smp

    theirs = smp.FPN("resnet18", encoder_weights=None, classes=5).state_dict()
    torch.save({"state_dict": {f"module.{key}": value for key, value in theirs.items()}}, tmp_path / "theirs.pth")
    options = {"init": tmp_path / "theirs.pth", "steps": 1, "score": False}
    train(trained[0], out=tmp_path / "run", model="fpn", **options)
    ours = initial(tmp_path / "run")
    assert ours["network.net.encoder.model.layer2.0.conv1.weight"].equal(theirs["encoder.layer2.0.conv1.weight"])
    assert ours["network.net.decoder.p5.weight"].equal(theirs["decoder.p5.weight"])
    assert "replaced: 2 tensors (segmentation_head" in capsys.readouterr().err
    with pytest.raises(MaskwrightError, match="does not fit this model"):
        train(trained[0], out=tmp_path / "other", model="tiny", **options)


def test_other_bands_are_refused(trained, tmp_path):
    save_tiff(tmp_path / "data" / "images" / "a.tif", noise(bands=5))
    save(tmp_path / "data" / "masks" / "a.png", stripes())
    with pytest.raises(MaskwrightError, match="--bands"):
        train(tmp_path / "data", out=tmp_path / "run", init=trained[1], steps=1)


def test_a_users_module_gets_a_new_last_layer_when_classes_change_places(tmp_path):
    def module():
        return torch.nn.Sequential(torch.nn.Conv2d(3, 8, 1), torch.nn.Conv2d(8, 2, 1))

    for name, order in (("a", "left\nright"), ("b", "right\nleft")):
        write(blob_set(tmp_path / name, values=(0, 1)) / "classes.txt", order)
    first = train(tmp_path / "a", out=tmp_path / "first", model=module(), steps=1, score=False).run
    second = train(tmp_path / "b", out=tmp_path / "second", model=module(), init=first, steps=1, score=False).run
    kept = {key for key, value in weights(first).items() if value.equal(initial(second)[key])}
    assert kept == {"network.0.weight", "network.0.bias"}
