"""The code of the README and of the pages on the layers, each run as one program."""

import contextlib
import os
import re

import pytest
import torch
from support import ROOT
from support.layers import local
from support.operations import shared_folder

GUIDES = ("training", "layers", "blocks", "experts", "checkpoints", "dtensor")
PAGES = ["README.md", *(f"docs/{name}.md" for name in GUIDES)]


@contextlib.contextmanager
def inside(folder):
    start = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(start)


@pytest.mark.ranks(2, batch="checkpoint")
@pytest.mark.parametrize("page", PAGES)
def test_the_code_of_a_page_runs(page):
    snippets, names = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL), {}
    with shared_folder() as folder, inside(folder):
        for index, snippet in enumerate(snippets):
            exec(compile(snippet, f"{page}, snippet {index + 1}", "exec"), names)
    modules = [each for each in names.values() if isinstance(each, torch.nn.Module)]
    parameters = [local(each).float() for module in modules for each in module.parameters()]
    assert parameters and all(each.isfinite().all() for each in parameters)
