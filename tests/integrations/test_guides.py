"""The code in the guides to Hugging Face models, and an example, on a tiny model."""

import os
import re
import runpy

import pytest
import torch.distributed as dist

from .test_dtensor import EXAMPLES
from .test_huggingface import VOCABULARY, tiny
from .test_pretrained import checkpoint

WORDS = [f"w{index}" for index in range(VOCABULARY)]


def write_model_and_tokenizer(folder, family="llama"):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "w1"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    tiny(family, num_hidden_layers=1, tie_word_embeddings=True).save_pretrained(folder)
    (folder / "text").write_text(" ".join(WORDS[2:10] * 20))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("page", "written"),
    [
        ("serving", "my-model-fp8/model.safetensors"),
        ("finetuning", "adapter/adapter_config.json"),
        ("huggingface", "tuned/model.safetensors"),
        ("mixtures", "adapter/adapter_config.json"),
    ],
)
def test_a_guides_code_runs(page, written):
    text, start = (EXAMPLES.parent / "docs" / f"{page}.md").read_text(), os.getcwd()
    code = "".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    family = "mixtral" if page == "mixtures" else "llama"
    with checkpoint(lambda folder: write_model_and_tokenizer(folder, family)) as folder:
        os.chdir(folder)
        try:
            exec(re.sub(r"Qwen/[\w.-]+", str(folder), code), {})
        finally:
            os.chdir(start)
        assert (folder / written).is_file()


@pytest.mark.ranks(2)
def test_the_example_quantises_and_tunes():
    main = runpy.run_path(str(EXAMPLES / "huggingface_fp8_lora.py"))["main"]
    with checkpoint(write_model_and_tokenizer) as folder:
        paths = [f"--model={folder}", f"--text={folder}/text", f"--folder={folder}/fp8"]
        options = "--window 16 --windows 2 --steps 4 --learning-rate 1e-2 --prompt w2"
        results = main([*paths, *options.split()])
        assert (folder / "fp8" / "adapter" / "adapter_model.safetensors").is_file()
    assert results["FP8 with LoRA"] < 0.9 * results["FP8"]
    if dist.get_rank() == 0:
        assert results["FP8"] == pytest.approx(results["plain transformers"], rel=0.05)
