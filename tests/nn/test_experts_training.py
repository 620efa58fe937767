"""A small mixture learns in FP8 what it learns in bf16."""

import functools

import pytest
import torch
import torch.nn.functional as F
from support.experts import plain_experts
from torch import nn

import fp8overlap as fo

EXPERTS, TOP_K, HIDDEN, FFN = 4, 2, 128, 128


@functools.cache
def final_loss(scaling, device, steps, tokens):
    """The mean of the last tenth of the steps. Without a scaling, the experts are plain PyTorch.

    The mixture learns a random teacher's distribution over classes. Its output is the logits, so no
    other layer can make up for its faults. Each step has new data, and the learning rate decays.
    """
    torch.manual_seed(0)
    router, layer = nn.Linear(HIDDEN, EXPERTS), fo.Experts(EXPERTS, HIDDEN, FFN)
    teacher = nn.Sequential(nn.Linear(HIDDEN, 32), nn.ReLU(), nn.Linear(32, HIDDEN))
    nn.ModuleList([router, layer, teacher.requires_grad_(False)]).to(device)
    optimizer = torch.optim.Adam([*router.parameters(), *layer.parameters()], lr=1e-2)
    schedule, losses = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps), []
    experts = functools.partial(fo.experts, recipe=fo.Recipe(scaling)) if scaling else plain_experts
    for _ in range(steps):
        x = torch.randn(tokens, HIDDEN, device=device)
        scores, ids = router(x).topk(TOP_K)
        with torch.autocast(device.type, torch.bfloat16):
            logits = experts(x.bfloat16(), ids, scores.softmax(-1), *layer.parameters())
        loss = F.cross_entropy(logits.float(), (12 * teacher(x)).softmax(-1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.detach())
    return torch.stack(losses[-steps // 10 :]).mean().item()


@pytest.mark.parametrize("scaling", ["tensor", "block"])
@pytest.mark.parametrize(
    ("steps", "tokens", "most"),
    [(20, 128, 4.5), pytest.param(300, 1024, 3.0, marks=pytest.mark.gpu)],
)
def test_it_ends_within_two_percent_of_bf16(device, scaling, steps, tokens, most):
    expected = final_loss(None, device, steps, tokens)
    assert expected < most  # It starts at log(128), which is 4.85.
    assert final_loss(scaling, device, steps, tokens) == pytest.approx(expected, rel=0.02)
