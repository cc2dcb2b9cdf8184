"""Loads quantised model folders in transformers on a CPU, and prints their perplexity.

pip install torch transformers accelerate compressed-tensors llmcompressor ml_dtypes
python oracles/load_folder.py [--wavetile COMMAND] [--no-peer] [MODEL]...

The models are SmolLM2-135M-Instruct and a tiny sharded mixture of experts, unless others are named.
Each is loaded in every format that fits it, and again after `dequantize`. So is what `dequantize`
makes of llm-compressor's output. Every perplexity must be within 5% of the original's.
"""

import argparse
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from check_folder import SCALES, dequantize, make_tiny, quantize, require
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

TOLERANCE = 0.05
TEXT = """
The river rises in the hills to the north of the town and flows south for about sixty miles
before it reaches the sea. In the spring, when the snow melts, it often floods the fields on either
side, and for that reason most of the old farms were built on higher ground. The first bridge was
made of wood and had to be repaired almost every year. It was replaced by a stone bridge in the
eighteenth century, which is still in use today. A computer stores a number as a row of bits. The
more bits it uses, the more precise the number can be, but the more memory it needs. Large models
have billions of numbers, so engineers look for ways to make each of them smaller without changing
the answers that the model gives. To make bread, mix the flour with water, salt and yeast, and knead
the dough until it is smooth. Leave it in a warm place for an hour, shape it into a loaf, and bake
it in a hot oven until the crust is brown. Let it cool before you cut it. She opened the door and
looked out into the street. It had stopped raining, and the children were already playing outside.
"""


def load(folder: Path) -> Any:
    """Fails if the loader drops or invents a tensor, which it would do with no error."""
    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    require(not any(info.values()), f"{folder.name} loads with {info}")
    return model


def sample(folder: Path) -> torch.Tensor:
    """The tokens of the text.

    A model with no tokenizer generates its own tokens instead. It predicts those far better than a
    damaged copy of the model does.
    """
    if (folder / "tokenizer_config.json").exists():
        tokenizer = AutoTokenizer.from_pretrained(folder)
        return tokenizer(" ".join(TEXT.split()), return_tensors="pt").input_ids
    torch.manual_seed(0)
    starts = torch.arange(3, 35)[:, None]
    return load(folder).generate(starts, do_sample=True, top_k=0, min_length=48, max_length=48)


def perplexity(folder: Path, tokens: torch.Tensor) -> float:
    with torch.no_grad():
        return float(load(folder)(tokens, labels=tokens).loss.exp())


def check(source: Path, scratch: Path, arguments: argparse.Namespace) -> None:
    tokens, (quantized, back, peer) = sample(source), (scratch / it for it in ("q", "b", "peer"))
    original = perplexity(source, tokens)
    print(f"  {'original':38} {original:7.2f}")

    def show(what: str, folder: Path) -> None:
        found = perplexity(folder, tokens)
        print(f"  {what:38} {found:7.2f} {found / original - 1:+7.1%}", flush=True)
        require(abs(found / original - 1) <= TOLERANCE, f"the perplexity of {what}")

    for scale in SCALES:
        if quantize(arguments.wavetile, source, quantized, scale):
            show(scale, quantized)
            dequantize(arguments.wavetile, quantized, back)
            show(f"{scale}, dequantised", back)
    if arguments.no_peer:
        return
    from llmcompressor import model_free_ptq

    for scheme in ("FP8_DYNAMIC", "FP8_BLOCK", "MXFP8"):
        shutil.rmtree(peer, ignore_errors=True)
        ignore = ["lm_head", "re:.*embed_tokens", r"re:.*\.gate$"]
        model_free_ptq(source, peer, scheme, ignore=ignore, max_workers=1, device="cpu")
        dequantize(arguments.wavetile, peer, back)
        show(f"llm-compressor {scheme}, dequantised", back)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="folders, names on the hub, or `tiny`")
    parser.add_argument("--wavetile", default="wavetile", help="the command to run")
    parser.add_argument("--no-peer", action="store_true", help="leave out llm-compressor")
    arguments = parser.parse_args()
    logging.disable_progress_bar()
    for name in arguments.models or ["HuggingFaceTB/SmolLM2-135M-Instruct", "tiny"]:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            source = Path(name)
            if name == "tiny":
                source = make_tiny(Path(scratch, "tiny"), experts=4)
            elif not source.is_dir():
                wanted = ["*.json", "*.txt", "*.model", "*.jinja", "model*.safetensors"]
                source = Path(snapshot_download(name, allow_patterns=wanted))
            check(source, Path(scratch), arguments)


if __name__ == "__main__":
    main()
