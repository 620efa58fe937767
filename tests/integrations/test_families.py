"""A seeded sample of the sweep over all causal language models. sweep.py says how to run all."""

import random

import pytest
from support import families

from . import sweep

SAMPLE_SIZE = 8
#: Families with code that a plan alone gets wrong, and whether they take both options.
KNOWN = {
    "gemma3n_text": "matches",
    "deepseek_v3": "matches",
    "doge": "refused",
    "apertus": "matches",
    "llama4_text": "refused",
    "openai-gpt": "refused",
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("index", range(SAMPLE_SIZE))
def test_a_random_family_is_right_or_refused(device, index):
    family = random.Random(0).sample(families.names(), SAMPLE_SIZE)[index]
    results = dict(sweep.judge_family(family, device))
    assert all(each["verdict"] not in sweep.FAILURES for each in results.values()), (
        family,
        results,
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", KNOWN)
def test_a_difficult_family_is_right(device, family):
    results = dict(sweep.judge_family(family, device))
    verdicts = [results[setting]["verdict"] for setting in ("default", "both")]
    assert verdicts == ["matches", KNOWN[family]], results
