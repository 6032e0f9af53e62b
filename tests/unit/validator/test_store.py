import pytest
import torch

from evalkit.validator.store import checksum


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_a_devices_checksum_shows_a_swap_and_a_sign(dtype):
    values = torch.arange(1, 2002, dtype=dtype)
    swapped = values[[4, 1, 2, 3, 0, *range(5, 2001)]]
    sums = [checksum(it.view(torch.uint8)) for it in (values, values.clone(), swapped, -values)]
    assert sums[0] == sums[1] and len(set(sums)) == 3
