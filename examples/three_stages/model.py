"""A small vision-language model, cut into the steps that the three stages run. Nothing here uses kvferry."""

from collections.abc import Callable
from pathlib import Path

import skimage.data
import torch
from PIL import Image, ImageOps
from transformers import AutoModelForImageTextToText, AutoProcessor, DynamicCache

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
DTYPE = torch.float32  # Fast on any CPU.


def load_picture(path: Path | None) -> Image.Image:
    if path is None:
        return Image.fromarray(skimage.data.chelsea())  # CC0, by Stefan van der Walt.
    with Image.open(path) as picture:
        return ImageOps.exif_transpose(picture).convert("RGB")


class Model:
    """The model, and one question about one picture."""

    def __init__(self, picture: Path | None, question: str, device: str) -> None:
        self.device = device
        self.processor = AutoProcessor.from_pretrained(NAME, do_image_splitting=False)
        self.net = AutoModelForImageTextToText.from_pretrained(NAME, dtype=DTYPE).to(device)
        text = self.net.config.text_config
        self.layers, self.hidden = text.num_hidden_layers, text.hidden_size
        self.heads, self.head_size = text.num_key_value_heads, text.head_dim

        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
        prompt = self.processor.apply_chat_template(chat, add_generation_prompt=True)
        self.inputs = self.processor(text=prompt, images=[load_picture(picture)], return_tensors="pt").to(
            device
        )
        self.prompt = self.inputs["input_ids"][0]
        self.is_image = self.prompt == self.net.config.image_token_id
        self.image_rows = int(self.is_image.sum())

    def encode(self) -> torch.Tensor:
        """One row for each of the prompt's image tokens."""
        pixels, mask = self.inputs["pixel_values"], self.inputs["pixel_attention_mask"]
        return self.net.model.get_image_features(pixels, mask, return_dict=True).pooler_output[0]

    def prefill(self, image: torch.Tensor, on_layer: Callable[[int, torch.Tensor], None]) -> int:
        """Gives the first token. As each layer ends, `on_layer` gets its cache as (kv, token, head, dim)."""
        cache = DynamicCache()

        def after_layer(module: torch.nn.Module, *_: object) -> None:
            index = module.self_attn.layer_idx
            layer = cache.layers[index]
            on_layer(index, torch.cat([layer.keys, layer.values]).transpose(1, 2))

        hooks = [layer.register_forward_hook(after_layer) for layer in self.net.model.text_model.layers]
        embeddings = self.net.get_input_embeddings()(self.prompt)
        embeddings[self.is_image] = image
        first_token = self.next_token(embeddings, cache)
        for hook in hooks:
            hook.remove()
        return first_token

    def decode(self, kv: torch.Tensor, first_token: int, most: int) -> list[int]:
        """Continues from a cache of (layer, kv, token, head, dim)."""
        cache = DynamicCache()
        for index, layer in enumerate(kv.transpose(2, 3)):
            cache.update(layer[:1], layer[1:], index)
        tokens = [first_token]
        while len(tokens) < most and tokens[-1] != self.net.generation_config.eos_token_id:
            last = torch.tensor(tokens[-1:], device=self.device)
            tokens.append(self.next_token(self.net.get_input_embeddings()(last), cache))
        return tokens

    def next_token(self, embeddings: torch.Tensor, cache: DynamicCache) -> int:
        states = self.net.model.text_model(inputs_embeds=embeddings[None], cache=cache, use_cache=True)
        return int(self.net.lm_head(states.last_hidden_state[0, -1]).argmax())

    def generate_alone(self, most: int) -> list[int]:
        """What one process gives, by the library's own loop."""
        output = self.net.generate(**self.inputs, max_new_tokens=most, do_sample=False)
        return [int(token) for token in output[0, len(self.prompt) :]]
