"""examples/train_llama.py, as a user starts it."""

import re

import pytest
from support import ROOT

from fp8overlap.testing import launch

EXAMPLE = ROOT / "examples" / "train_llama.py"


def train(folder, *arguments):
    """The first and the smoothed last loss, in FP8 on two ranks and in bf16."""
    plot = folder / "losses.png"
    output = launch(2, EXAMPLE, "--plot", plot, *arguments).stdout
    print(output[output.rindex("FP8 (") :])
    assert plot.read_bytes().startswith(b"\x89PNG")
    found = re.findall(r"loss ([\d.]+) at first, ([\d.]+) in the last", output)
    return [tuple(map(float, losses)) for losses in found]


@pytest.mark.cpu
def test_a_tiny_model_learns_alike_in_fp8_and_bf16(tmp_path):
    sizes = ["--steps=30", "--dim=64", "--blocks=1", "--batch=4", "--length=32"]
    fp8, bf16 = train(tmp_path, *sizes, "--learning-rate=0.01")
    assert fp8 == pytest.approx(bf16, rel=0.02)
    assert bf16[1] < 0.7 * bf16[0]


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["tensor", "block"])
def test_fp8_ends_within_2_percent_of_bf16(tmp_path, recipe):
    fp8, bf16 = train(tmp_path, "--recipe", recipe)
    assert fp8 == pytest.approx(bf16, rel=0.02)
    assert bf16[1] < 2  # Far below what the byte frequencies alone give.
