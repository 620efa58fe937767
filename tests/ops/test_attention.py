"""``attend``, the attention of a decoding step, against torch's in FP64."""

import pytest
import torch
import torch.nn.functional as F

from fp8overlap._ops.attention import NewToken, attend, can_attend

#: Batch, query heads, key-value heads, head_dim, cached tokens. They reach each of the kernel's
#: widths, one and several blocks for a head, and groups of few and of many heads.
SHAPES = [
    (1, 32, 8, 128, 1700),
    (1, 4, 4, 64, 1),
    (3, 6, 2, 16, 37),
    (2, 20, 1, 96, 300),
    (2, 4, 2, 256, 129),
    (40, 16, 8, 40, 70),
    (20, 8, 8, 136, 150),
]


def problem(device, shape, dtype):
    batch, heads, kv_heads, width, length = shape
    torch.manual_seed(length)
    # A slice of a packed projection's output, with scores that are far from uniform.
    query = (
        (3 * torch.randn(batch, 1, heads + 1, width)).to(device, dtype)[:, :, 1:].transpose(1, 2)
    )
    keys, values = torch.randn(2, batch, kv_heads, length, width).to(device, dtype)
    mask = torch.rand(batch, 1, 1, length) < 0.7
    mask[0, ..., : length // 2], mask[..., -1] = False, True
    return query, keys, values, mask.to(device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_it_matches_with_each_kind_of_mask(device, shape, dtype):
    query, keys, values, masks = problem(device, shape, dtype)
    for mask in (None, masks, masks[:1]):
        assert can_attend(query, keys, values, mask)
        exact = F.scaled_dot_product_attention(
            query.double(), keys.double(), values.double(), mask, scale=0.11, enable_gqa=True
        )
        result = attend(query, (keys, values), mask, 0.11).view(exact.shape)
        errors = (result - exact).norm(dim=-1) / exact.norm(dim=-1)
        assert errors.max() < torch.finfo(dtype).eps


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_new_token_is_written_and_the_room_after_it_is_ignored(device, shape):
    query, keys, values, mask = problem(device, shape, torch.bfloat16)
    cache = [F.pad(each[:, :, :-1], (0, 0, 0, 41), value=torch.nan) for each in (keys, values)]
    position = torch.tensor(keys.shape[2] - 1 + 5, device=device)
    new = NewToken(keys[:, :, -1:], values[:, :, -1:], position, first_position=5)
    result = attend(query, cache, F.pad(mask, (0, 40), value=True), 0.11, new)
    assert torch.equal(result, attend(query, (keys, values), mask, 0.11))
    for written, expected in zip(cache, (keys, values), strict=True):
        assert torch.equal(written[:, :, :-40], expected)
        assert written[:, :, -40:].isnan().all()


def test_a_sequence_without_keys_gets_zeros_and_nan_stays_in_its_head(device):
    query, keys, values, mask = problem(device, (2, 4, 2, 64, 50), torch.bfloat16)
    mask[0], keys[1, 1, -1, 3] = False, torch.nan
    result = attend(query, (keys, values), mask, 1.0).view(2, 4, 64)
    assert not result[0].any()
    assert result[1, :2].isfinite().all() and result[1, 2:].isnan().all()


def test_what_the_kernel_lacks_is_declined(device):
    query, keys, values, mask = problem(device, (2, 4, 2, 64, 5), torch.bfloat16)
    assert not can_attend(query.float(), keys.float(), values.float(), mask)
    assert not can_attend(query, keys, values[..., :32], mask)
    assert not can_attend(query[..., :20], keys[..., :20], values[..., :20], mask)
    assert not can_attend(query, keys, values, mask.to(query.dtype))
    assert not can_attend(query, keys, values, mask.expand(2, 4, 1, 5))
