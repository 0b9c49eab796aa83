"""Each operation on NumPy arrays and on tensors, against torch's own."""

import numpy as np
import pytest
import torch

from maskwright.support import arrays

FORMS = {
    "array": lambda values: values.numpy(),
    "tensor": lambda values: values,
    "channels last": lambda values: values.movedim(0, -1).contiguous().movedim(-1, 0),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("shape", [(1, 4, 5), (3, 4, 5), (256, 9, 9), (300, 2, 3, 9)])
def test_operations_over_channels(form, shape):
    values = torch.randint(-50, 50, shape, generator=torch.Generator().manual_seed(0)).float()  # With many ties.
    indices = arrays.checked(arrays.argmax(form(values)))
    np.testing.assert_array_equal(indices, values.argmax(0).short(), strict=True)
    np.testing.assert_array_equal(arrays.chosen(form(values), indices), values.amax(0))
    np.testing.assert_allclose(arrays.softmax(form(3 * values)), (3 * values).softmax(0), atol=1e-6)
    np.testing.assert_allclose(arrays.sigmoid(values.numpy() / 5), (values / 5).sigmoid(), atol=1e-6)
    for fault in (torch.nan, torch.inf):
        values[-1, 0, 0] = fault
        with pytest.raises(FloatingPointError):
            arrays.checked(arrays.argmax(form(values)))
