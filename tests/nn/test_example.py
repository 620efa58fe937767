"""examples/train_llama.py and train_mixture.py, as a user starts them."""

import re
import shutil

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


def test_a_mixture_resumes_on_another_number_of_ranks(tmp_path):
    def losses(world, steps, folder):
        flags = f"--steps={steps} --dim=32 --batch=4 --length=32 --checkpoint".split()
        output = launch(world, ROOT / "examples" / "train_mixture.py", *flags, tmp_path / folder)
        found = re.findall(r"step (\d+): loss ([\d.]+), balance ([\d.]+)", output.stdout)
        return {int(step): tuple(map(float, figures)) for step, *figures in found}

    first = losses(2, 8, "two")
    shutil.copytree(tmp_path / "two", tmp_path / "one")
    on_two, on_one = losses(2, 21, "two"), losses(1, 21, "one")
    assert list(on_two) == [10, 20] and on_two[20][0] < on_two[10][0] < first[7][0] < first[0][0]
    for step, figures in on_two.items():
        assert on_one[step] == pytest.approx(figures, rel=0.01)
