"""A very small vision transformer with random weights, saved as timm saves one."""

import json
import multiprocessing

import timm
import torch
from safetensors.torch import save_file

# Forking saves importing torch again, but a CUDA context does not survive a fork.
Process = multiprocessing.get_context("spawn" if torch.accelerator.is_available() else "fork").Process
ARGUMENTS = {"patch_size": 32, "embed_dim": 16, "depth": 1, "num_heads": 2, "reg_tokens": 4}


def save_small_encoder(directory, seed=0, side=224, **changes):
    arguments = ARGUMENTS | changes | {"img_size": side}
    torch.manual_seed(seed)
    model = timm.create_model("vit_base_patch16_224", num_classes=3, **arguments).eval()
    directory.mkdir(parents=True, exist_ok=True)
    save_file(model.state_dict(), directory / "model.safetensors")
    preprocessing = {"mean": [0.5] * 3, "std": [0.25] * 3, "interpolation": "bicubic"}
    config = {
        "architecture": "vit_base_patch16_224",
        "model_args": arguments,
        "pretrained_cfg": preprocessing | {"input_size": [3, side, side]},
    }
    (directory / "config.json").write_text(json.dumps(config))
    return model
