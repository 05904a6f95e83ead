#!/usr/bin/env python3
"""Runs a vision encoder on a picture and saves its output for `kvferry send`."""

import argparse
from pathlib import Path

import skimage.data
import torch
from PIL import Image, ImageOps
from safetensors.torch import save
from transformers import AutoImageProcessor, AutoModel

MODEL = "facebook/dinov2-small"


def load_picture(path: Path | None) -> Image.Image:
    if path is None:
        return Image.fromarray(skimage.data.chelsea())  # CC0, by Stefan van der Walt.
    with Image.open(path) as picture:
        return ImageOps.exif_transpose(picture).convert("RGB")


def encode(picture: Image.Image) -> torch.Tensor:
    """Gives one row for the class token and one for each of 16 x 16 patches."""
    inputs = AutoImageProcessor.from_pretrained(MODEL)(images=picture, return_tensors="pt")
    with torch.inference_mode():
        output = AutoModel.from_pretrained(MODEL)(**inputs)
    return output.last_hidden_state[0].to(torch.bfloat16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", type=Path, help="default: scikit-image's photograph of a cat")
    parser.add_argument("--out", type=Path, required=True, help="the safetensors file to write")
    arguments = parser.parse_args()

    try:
        embeddings = encode(load_picture(arguments.picture))
        arguments.out.write_bytes(save({"embeddings": embeddings}, metadata={"model": MODEL}))
    except OSError as error:
        parser.error(str(error))
    rows, hidden = embeddings.shape
    print(f"{arguments.out}: embeddings, {rows} x {hidden}, bfloat16")


if __name__ == "__main__":
    main()
