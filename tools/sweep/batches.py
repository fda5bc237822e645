"""Batches for each kind of model. A function takes the model's configuration, and the shape of the batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tools.sweep.shrinking import BANDS, PATCH, SIDE

Batch = dict[str, Any]


class Shape(NamedTuple):
    lengths: tuple[int, ...]  # of each row, without its padding
    side: int  # of the pictures, for a model that takes several sizes

    @property
    def rows(self) -> int:
        return len(self.lengths)

    def mask(self, scale: int = 1) -> Tensor:
        lengths = scale * torch.tensor(self.lengths)
        return (torch.arange(int(lengths.max())) < lengths[:, None]).long()


SHAPES = (Shape((11, 8, 6), 2 * SIDE), Shape((9, 14, 7, 13), 3 * SIDE))

Maker = Callable[[Any, Shape], Batch]


def _words(*shape: int) -> Tensor:
    return torch.randint(6, 48, shape)  # the special tokens lie on both sides


def _padded(ids: Tensor, mask: Tensor, config: Any) -> Batch:
    pad = getattr(config.get_text_config(), "pad_token_id", None) or 0
    return {"input_ids": ids.masked_fill(mask == 0, pad), "attention_mask": mask}


def _sentences(config: Any, shape: Shape, scale: int = 1) -> Batch:
    mask = shape.mask(scale)
    return _padded(_words(*mask.shape), mask, config)


def _targets(shape: Shape) -> Batch:
    mask = shape.mask()[:, 3:]
    return {"labels": _words(*mask.shape).masked_fill(mask == 0, -100)}


def _classes(shape: Shape) -> Batch:
    return {"labels": torch.arange(shape.rows) % 2}


def _pixels(shape: Shape, side: int = SIDE) -> Batch:
    return {"pixel_values": torch.randn(shape.rows, 3, side, side)}


def text(config: Any, shape: Shape, scale: int = 1) -> Batch:
    batch = _sentences(config, shape, scale)
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def long_text(config: Any, shape: Shape) -> Batch:
    return text(config, shape, scale=5)


def unmasked_text(config: Any, shape: Shape) -> Batch:
    return {name: tensor for name, tensor in text(config, shape).items() if name != "attention_mask"}


def classified_text(config: Any, shape: Shape) -> Batch:
    return _sentences(config, shape) | _classes(shape)


def chunked_text(config: Any, shape: Shape) -> Batch:
    return _sentences(config, shape, scale=config.lsh_attn_chunk_length) | _classes(shape)


def translation(config: Any, shape: Shape) -> Batch:
    return _sentences(config, shape) | _targets(shape)


def pictures(config: Any, shape: Shape) -> Batch:
    return _pixels(shape, shape.side) | _classes(shape)


def fixed_pictures(config: Any, shape: Shape) -> Batch:
    side = config.image_size
    return _pixels(shape, side if isinstance(side, int) else side[0]) | _classes(shape)


def plain_pictures(config: Any, shape: Shape) -> Batch:
    return _pixels(shape, shape.side // 2)


def padded_pictures(config: Any, shape: Shape) -> Batch:
    columns = torch.arange(shape.side) < 6 * torch.tensor(shape.lengths)[:, None]
    return _pixels(shape, shape.side) | {"pixel_mask": columns[:, None].repeat(1, shape.side, 1).long()}


def segmented_pictures(config: Any, shape: Shape) -> Batch:
    labels = torch.randint(2, (shape.rows, shape.side, shape.side))
    labels[:, shape.lengths[0] * 4 :] = 255
    return _pixels(shape, shape.side) | {"labels": labels}


def masked_pictures(config: Any, shape: Shape) -> Batch:
    return _pixels(shape) | {"noise": torch.rand(shape.rows, (SIDE // PATCH) ** 2)}


def videos(config: Any, shape: Shape) -> Batch:
    return {"pixel_values": torch.randn(shape.rows, config.num_frames, 3, SIDE, SIDE)} | _classes(shape)


def _transcripts(shape: Shape, pad: int = -100) -> Batch:
    mask = shape.mask()[:, 5:]
    return {"labels": torch.randint(6, 30, mask.shape).masked_fill(mask == 0, pad)}


def waves(config: Any, shape: Shape) -> Batch:
    mask = shape.mask(800)
    return {"input_values": torch.randn(mask.shape) * mask, "attention_mask": mask} | _transcripts(shape)


def classified_waves(config: Any, shape: Shape) -> Batch:
    return waves(config, shape) | _classes(shape)


def spectrograms(config: Any, shape: Shape, pad: int = -100) -> Batch:
    mask = shape.mask(16)
    features = torch.randn(*mask.shape, BANDS) * mask[..., None]
    return {"input_features": features, "attention_mask": mask} | _transcripts(shape, pad)


def spectrograms_for_ctc(config: Any, shape: Shape) -> Batch:
    return spectrograms(config, shape, config.pad_token_id)


def fixed_spectrograms(config: Any, shape: Shape) -> Batch:
    return {"input_features": torch.randn(shape.rows, BANDS, 2 * config.max_source_positions)} | _transcripts(shape)


def classified_spectrograms(config: Any, shape: Shape) -> Batch:
    return {"input_values": torch.randn(shape.rows, config.max_length, BANDS)} | _classes(shape)


def pairs(config: Any, shape: Shape) -> Batch:
    return _sentences(config, shape) | _pixels(shape) | {"return_loss": True}


def captions(config: Any, shape: Shape) -> Batch:
    return text(config, shape) | _pixels(shape)


def _prompts(config: Any, shape: Shape, token: int, count: int) -> Batch:
    """Each row has `count` places for the features of a picture or a sound, after its first word."""
    batch = text(config, Shape(tuple(length + count for length in shape.lengths), shape.side))
    batch["input_ids"][:, 1 : 1 + count] = token
    batch["labels"][:, : 1 + count] = -100
    return batch


def picture_prompts(count: int, *, has_types: bool = False) -> Maker:
    def make(config: Any, shape: Shape) -> Batch:
        batch = _prompts(config, shape, config.image_token_id, count) | _pixels(shape)
        return batch | ({"token_type_ids": (batch["input_ids"] == config.image_token_id).long()} if has_types else {})

    return make


def tiled_prompts(config: Any, shape: Shape) -> Batch:
    batch = picture_prompts(4)(config, shape)
    return batch | {"pixel_values": batch["pixel_values"][:, None]}


def patch_prompts(config: Any, shape: Shape) -> Batch:
    """Qwen2-VL takes the patches of all pictures in one list, and the grid of each."""
    columns = shape.side // 16
    batch = _prompts(config, shape, config.image_token_id, columns)
    return batch | {
        "pixel_values": torch.randn(shape.rows * 4 * columns, 3 * 2 * PATCH**2),
        "image_grid_thw": torch.tensor([[1, 4, columns]] * shape.rows),
        "mm_token_type_ids": (batch["input_ids"] == config.image_token_id).int(),
    }


def sound_prompts(config: Any, shape: Shape) -> Batch:
    frames = 2 * config.audio_config.max_source_positions
    return _prompts(config, shape, config.audio_token_id, frames // 4) | {
        "input_features": torch.randn(shape.rows, BANDS, frames),
        "feature_attention_mask": torch.ones(shape.rows, frames, dtype=torch.long),
    }


def documents(config: Any, shape: Shape) -> Batch:
    corners = torch.randint(500, (*shape.mask().shape, 2))
    boxes = torch.cat([corners, corners + torch.randint_like(corners, 500)], -1)
    return classified_text(config, shape) | _pixels(shape) | {"bbox": boxes}


def screenshots(config: Any, shape: Shape) -> Batch:
    mask = shape.mask()
    places = torch.randint(1, 5, (*mask.shape, 2))
    patches = torch.cat([places, torch.randn(*mask.shape, config.vision_config.patch_embed_hidden_size)], -1)
    return {"flattened_patches": patches * mask[..., None], "attention_mask": mask.float()} | _targets(shape)


def timm_pictures(side: int | None) -> Maker:
    def make(config: Any, shape: Shape) -> Batch:
        size = side or shape.side
        return {"x": torch.randn(shape.rows, 3, size, size), "label": torch.arange(shape.rows) % 2}

    return make
