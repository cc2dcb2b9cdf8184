"""Checks the layers that `wavetile quantize FOLDER` chooses against every model of transformers.

pip install torch transformers
python oracles/survey_architectures.py WORK_FOLDER [--wavetile COMMAND]

Each model is built with no weights, and its first layers are saved with their real names and tiny
shapes. After quantising, the layers that the loader takes to be quantised must be exactly those
that are. The models' descriptions are kept in WORK_FOLDER, so a second run is quick.
"""

import argparse
import json
import math
import re
import shlex
import shutil
import subprocess
import sys
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

TASKS = [
    "CAUSAL_LM",
    "IMAGE_TEXT_TO_TEXT",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "MASKED_LM",
    "SEQUENCE_CLASSIFICATION",
    "IMAGE_CLASSIFICATION",
]
# Matches a tensor name whose layer or expert index is 4 or more.
LATE = re.compile(r"\.([4-9]|\d\d+)(\.|$)")

Model = dict[str, Any]


def describe(class_name: str) -> Model:
    """What a checkpoint of this model holds, and where the loader puts each tensor."""
    import torch
    import transformers
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    model_class = getattr(transformers, class_name)
    config = model_class.config_class()
    with torch.device("meta"):
        model = model_class(config)
    state, tied = model.state_dict(), model.all_tied_weights_keys
    early = {name: it for name, it in state.items() if not LATE.search(name) and name not in tied}
    rules = get_model_conversion_mapping(model)
    renamings = [it for it in rules if isinstance(it, loading.WeightRenaming)]
    converters = [it for it in rules if isinstance(it, loading.WeightConverter)]
    tensors = {}
    for name, tensor in loading.revert_weight_conversion(model, early).items():
        if not LATE.search(name) and tensor.dim() >= 2:
            loaded, converted = loading.rename_source_key(
                name, renamings, converters, model.base_model_prefix, state
            )
            scale = loading.rename_source_key(f"{name}_scale", renamings, [])[0]
            follows = scale == loading.rename_source_key(name, renamings, [])[0] + "_scale"
            tensors[name] = [tensor.dim(), loaded, bool(converted), follows]
    linear = {
        name: type(module) is torch.nn.Linear
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and not LATE.search(name)
    }
    return {
        "config": json.loads(config.to_json_string()),
        "tensors": tensors,
        "linear": linear,
        "tied": dict(tied),
        "wide": sorted(model._keep_in_fp32_modules or []),
    }


def describe_all(cache: Path) -> None:
    """Writes one line for each model that can be built from its default config."""
    import transformers
    from transformers.models.auto import modeling_auto

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    classes: set[str] = set()
    for task in [*(f"FOR_{task}_" for task in TASKS), ""]:
        for name in getattr(modeling_auto, f"MODEL_{task}MAPPING_NAMES").values():
            classes.add(name if isinstance(name, str) else name[0])
    with cache.open("w") as lines:
        for name in sorted(classes):
            try:
                model = describe(name)
            except Exception as error:
                model = {"unbuilt": type(error).__name__}
            print(json.dumps({"class": name, **model}), file=lines, flush=True)


def save(model: Model, folder: Path) -> None:
    folder.mkdir()
    header, end = {}, 0
    for name, (rank, *_) in model["tensors"].items():
        start, end = end, end + 4 * math.prod([2] * rank)
        header[name] = {"dtype": "F32", "shape": [2] * rank, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + bytes(end))
    (folder / "config.json").write_text(json.dumps(model["config"]))


def faults(model: Model, folder: Path) -> list[str]:
    """Where the loader and the quantised folder disagree."""
    with (folder / "model.safetensors").open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    ignore = json.loads((folder / "config.json").read_text())["quantization_config"]["ignore"]
    patterns = [re.compile(it[3:]) for it in ignore if it.startswith("re:")]
    expected = {
        layer
        for layer in model["linear"]
        if layer not in ignore and not any(it.match(layer) for it in patterns)
    }
    found, restored = [], set()
    for name, (_, loaded, converted, follows) in model["tensors"].items():
        layer = loaded.removesuffix(".weight")
        if header[name]["dtype"] == "F32" or (converted and ".experts." in loaded):
            continue
        restored.add(layer)
        tied = loaded in model["tied"].values()
        wide = any(layer.endswith(it) or it in layer.split(".") for it in model["wide"])
        if converted or not follows or tied or wide or not model["linear"].get(layer):
            found.append(f"{name} loses its scales")
        elif layer not in expected:
            found.append(f"{name} is ignored")
    return found + [f"{layer} has no scales" for layer in sorted(expected - restored)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--wavetile", default="wavetile", help="the command to run")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    cache, source, output = (arguments.folder / it for it in ("models.jsonl", "in", "out"))
    if not cache.exists():
        describe_all(cache)

    counts: Counter[str] = Counter()
    for model in map(json.loads, cache.read_text().splitlines()):
        if "unbuilt" in model:
            counts["cannot be built from their default config"] += 1
            continue
        for folder in (source, output):
            shutil.rmtree(folder, ignore_errors=True)
        save(model, source)
        command = [*shlex.split(arguments.wavetile), "quantize", str(source), str(output)]
        done = subprocess.run([*command, "--to", "e4m3", "--scale", "row"], capture_output=True)
        if done.returncode == 1:
            counts["refused"] += 1
        elif found := faults(model, output):
            counts["wrong"] += 1
            print(f"{model['config']['model_type']} {model['class']}: {found[0]}")
        else:
            counts["right"] += 1
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    sys.exit(counts["wrong"] > 0 or counts["right"] == 0)


if __name__ == "__main__":
    main()
