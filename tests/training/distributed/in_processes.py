"""What each process of test_processes.py runs."""

import sys
from pathlib import Path

from safetensors.torch import save_file

import maskwright
from maskwright import kit
from maskwright.schema.plan import ModelSpec, Plan, Stage
from maskwright.training.loop import Loop


def failing_loss(logits, target):
    if kit.rank() == 1:
        raise ValueError("the second is unwell")
    return kit.cross_entropy(logits, target, ignore_index=-1)


def agree(run, out):
    scores = maskwright.evaluate(run, split="val")
    maskwright.predict(run, run.parent / "data" / "test" / "images", out=out / "masks")
    frozen = Stage(name="frozen", kind="whole", steps=2, batch=4, crop=32, rate=1e-3)
    stages = frozen, frozen.replace(name="free", encoder_rate=1e-3)
    if kit.rank() == 0:
        (out / "scores.json").write_text(scores.model_dump_json())
        Plan(model=ModelSpec(encoder="vit-256", head="attention"), stages=stages).save(out / "plan.json")
    kit.gather(None)
    train = Loop.train

    def watched(loop, logger):
        kit.on_first(
            lambda: save_file(
                {k: v.contiguous() for k, v in loop.model.state_dict().items()}, out / "before.safetensors"
            )
        )
        train(loop, logger)
        sums = [value.double().sum().item() for value in loop.model.state_dict().values()]
        assert kit.gather(sums) == [sums] * 3

    Loop.train = watched
    assert maskwright.train(out / "data", out=out / "run", plan=out / "plan.json").scores.images == 1


if __name__ == "__main__":
    job, source, out = sys.argv[1], *map(Path, sys.argv[2:])
    if job == "fail":
        maskwright.train(source, out=out, model="tiny", steps=5, loss=failing_loss)
    with kit.process_group("cpu"):
        agree(source, out)
