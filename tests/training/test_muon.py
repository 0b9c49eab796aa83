import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from maskwright.training.optimizers import AdamW, Muon, orthogonalise

SIDES = st.sampled_from([1, 3, 16, 40])


@given(st.lists(st.tuples(SIDES, SIDES), max_size=5))
def test_each_matrix_keeps_its_singular_vectors_and_gets_singular_values_near_one(shapes):
    torch.manual_seed(0)
    matrices = [torch.randn(shape) * 1e-3 for shape in shapes]
    for matrix, result in zip(matrices, orthogonalise(matrices), strict=True):
        left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
        values = values / values.norm()
        for _ in range(4):
            values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
        torch.testing.assert_close(result.double(), left * values @ right, atol=2e-3, rtol=0)


def test_a_linear_layer_moves_as_under_torchs_muon():
    torch.manual_seed(0)
    start = torch.randn(24, 40)
    ours, theirs = nn.Parameter(start.clone()), nn.Parameter(start.clone())
    settings = {"lr": 0.01, "weight_decay": 0.1}
    optimizers = (
        Muon([{"params": [ours], "orthogonal": True}], **settings),
        torch.optim.Muon([theirs], momentum=0.9, ns_steps=4, adjust_lr_fn="match_rms_adamw", **settings),
    )
    for _ in range(3):
        gradient = torch.randn_like(start)
        ours.grad, theirs.grad = gradient.clone(), gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.05 * (theirs - start).norm()  # Theirs iterates in bfloat16.


def test_adamw_is_torchs_to_the_bit_also_after_its_state_is_loaded():
    torch.manual_seed(0)
    start = torch.randn(5, 7)
    ours, theirs = nn.Parameter(start.clone()), nn.Parameter(start.clone())
    optimizers = [AdamW([ours], fused=True), torch.optim.AdamW([theirs], fused=True)]
    for _ in range(3):
        state, optimizers[0] = optimizers[0].state_dict(), AdamW([ours], fused=True)
        optimizers[0].load_state_dict(state)
        for weight, optimizer in zip((ours, theirs), optimizers, strict=True):
            optimizer.zero_grad()
            weight.sin().sum().backward()
            optimizer.step()
    assert torch.equal(ours, theirs)


def test_a_gradient_of_zero_moves_nothing():
    assert not orthogonalise([torch.zeros(4, 9)])[0].any()
