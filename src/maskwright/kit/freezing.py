"""Freezing that holds when someone calls `model.train()`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from maskwright.kit.arguments import require_module


def _train_children_only(module: nn.Module, mode: bool = True) -> nn.Module:
    type(module).train(module, mode)
    module.training = False
    vars(module)["_mode_when_unfrozen"] = mode
    return module


def _hold_in_eval(module: nn.Module) -> None:
    if "train" not in vars(module):
        # A partial, unlike a closure, follows the module through deepcopy and pickle.
        vars(module).update(train=partial(_train_children_only, module), _mode_when_unfrozen=module.training)
        module.training = False


def _fix_parameters(module: nn.Module) -> None:
    for parameter in module.parameters():
        parameter.requires_grad_(False)
        parameter.grad = None  # An optimizer would go on applying a gradient that was left behind.


def freeze(module: nn.Module) -> None:
    """Fix the weights and BatchNorm statistics of `module`, and switch its dropout off, until `unfreeze`."""
    require_module("module", module)
    _fix_parameters(module)
    for part in module.modules():
        _hold_in_eval(part)


def freeze_batchnorm(module: nn.Module, *, affine: bool = True) -> None:
    """Fix the statistics of every BatchNorm in `module` and, with `affine`, its scale and shift too."""
    require_module("module", module)
    for part in module.modules():
        if isinstance(part, _BatchNorm):
            _hold_in_eval(part)
            if affine:
                _fix_parameters(part)


def unfreeze(module: nn.Module) -> None:
    """Undo both kinds of freezing in `module`, which may be a part of what was frozen.

    DistributedDataParallel synchronises only what was trainable when it was built: wrap the model again.
    """
    require_module("module", module)
    for parameter in module.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
    for part in module.modules():
        if "_mode_when_unfrozen" in vars(part):
            del vars(part)["train"]
            part.training = vars(part).pop("_mode_when_unfrozen")


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """`model.eval()`, and afterwards each part in the mode that it had."""
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        stack.callback(model.train, model.training)
        model.eval()
        yield
