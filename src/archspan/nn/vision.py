"""An image encoder's blocks, and the block that puts its output among a language model's rows.

Images come as square tiles of one size. A tile has a row for each patch inside the encoder, and a row for each of its
tokens after the projector.

Shape letters: n tiles, P rows of a tile.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel
from torch.nn.functional import layer_norm, pad, scaled_dot_product_attention

from archspan.kernels.activation import quick_gelu
from archspan.nn.block import Block, Kept, Parts, Rows
from archspan.nn.context import CHANGING_SHAPES, Context
from archspan.nn.layer import Mixer
from archspan.nn.linear import Linear
from archspan.nn.norm import gain
from archspan.parallel.collectives import gather_rows, own_rows
from archspan.parallel.weight import normal, whole

Activation = Callable[[Tensor], Tensor]


class Tiling(NamedTuple):
    side: int  # patches along a tile's edge
    patch: int  # pixels along a patch's
    summary: bool  # whether a row of its own comes before the patches', as in CLIP

    @property
    def rows(self) -> int:
        return self.side**2 + self.summary


class TileContext(Context):
    """Tiles back to back, each attending within itself in both directions. Filler follows them."""

    def __init__(
        self, pixels: Callable[[], Tensor], tiles: int, tiling: Tiling, rows: int, tokens: int, device: torch.device
    ) -> None:
        """`rows` and `tokens` count the filler too. `pixels` is called only where the tiles are read."""
        places = torch.arange(rows, device=device)
        super().__init__(places // tiling.rows, places % tiling.rows)
        self.pixels, self.tiles, self.tiling, self.output_rows = pixels, tiles, tiling, tokens

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layer: object, window: int | None, coarse: bool) -> Tensor:
        if not self.tiles:
            return v
        filler = len(q) - self.tiles * self.tiling.rows
        q, k, v = (self.by_tile(x).transpose(1, 2) for x in (q, k, v))
        with sdpa_kernel(CHANGING_SHAPES, set_priority=True):
            out = scaled_dot_product_attention(q, k, v)
        return pad(out.transpose(1, 2).flatten(0, 1), (0, 0, 0, 0, 0, filler))

    def by_tile(self, rows: Tensor) -> Tensor:
        """[n, P, ...], without the filler."""
        return rows[: self.tiles * self.tiling.rows].view(self.tiles, self.tiling.rows, *rows.shape[1:])


class LayerNorm(nn.Module):
    """Stands wherever an `RMSNorm` can."""

    def __init__(self, name: str, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = gain(name, width), whole(f"{name}.bias", (width,)), eps

    def forward(self, x: Tensor, branch: Tensor | None = None, *_: object) -> tuple[Tensor, Tensor]:
        total = x if branch is None else x + branch
        return layer_norm(total, total.shape[1:], self.weight, self.bias, self.eps), total


class Patches(Block):
    reads = ()

    def __init__(self, name: str, width: int, tiling: Tiling, norm: LayerNorm | None, parts: Parts, std: float) -> None:
        super().__init__()
        self.writes, self.norm, self.tp = {"hidden": width}, norm, parts.tp
        self.weight = whole(f"{name}.patch_embedding.weight", (width, 3, tiling.patch, tiling.patch), normal(std))
        self.places = whole(f"{name}.position_embedding.weight", (tiling.rows, width), normal(std))
        # A patch has no bias where there is a summary row, whose pixels are taken as zero.
        self.added = (
            whole(f"{name}.class_embedding", (width,), normal(std))
            if tiling.summary
            else whole(f"{name}.patch_embedding.bias", (width,))
        )

    def forward(self, rows: Rows, context: TileContext) -> Rows:  # type: ignore[override]
        (side, patch, summary), weight = context.tiling, self.weight.view(len(self.added), -1)
        pixels = context.pixels()[:, :, : side * patch, : side * patch].to(weight.dtype)
        patches = pixels.reshape(context.tiles, 3, side, patch, side, patch).permute(0, 2, 4, 1, 3, 5)
        patches = pad(patches.reshape(context.tiles, side**2, weight.shape[1]), (0, 0, int(summary), 0)).flatten(0, 1)
        patches = pad(patches, (0, 0, 0, len(context.positions) - len(patches)))
        places = own_rows(context.positions, self.tp)
        added = (places == 0)[:, None] * self.added if summary else self.added
        hidden = own_rows(patches, self.tp) @ weight.t() + added + nn.functional.embedding(places, self.places)
        return {"hidden": hidden if self.norm is None else self.norm(hidden)[0]}

    def flops(self, span: float) -> float:
        return (4 if self.weight.requires_grad else 2) * self.weight.boxes[0].size


class TileAttention(Mixer):
    def __init__(self, name: str, width: int, heads: int, tiling: Tiling, parts: Parts, std: float) -> None:
        super().__init__()
        self.width, self.head_dim, self.rows = width, width // heads, tiling.rows
        self.first = Linear({f"{name}.{own}_proj": width for own in "qkv"}, width, "column", parts, std, bias=True)
        self.last = Linear({f"{name}.out_proj": width}, width, "row", parts, std, bias=True)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        q, k, v = self.first(x, context).unflatten(1, (3, -1, self.head_dim)).unbind(1)
        return self.last(context.attend(q, k, v, self, None, False).flatten(1), context)

    def flops(self, span: float) -> float:
        return 12 * self.width * self.rows

    def kept(self, size: int, operand: int) -> Kept:
        return Kept(5 * size * self.width, 0)


class QuickGelu(torch.autograd.Function):
    """In one pass, where PyTorch takes three."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return quick_gelu(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return quick_gelu(ctx.saved_tensors[0], grad)


class PlainMLP(Mixer):
    """Two projections with any activation between them."""

    def __init__(
        self,
        names: tuple[str, str],
        widths: tuple[int, int, int],
        activation: Activation,
        parts: Parts,
        std: float,
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.inner, self.activation = widths[1], activation
        self.first = Linear({names[0]: widths[1]}, widths[0], "column", parts, std, bias)
        self.last = Linear({names[1]: widths[2]}, widths[1], "row", parts, std, bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.last(self.activation(self.first(x, context)), context)

    def kept(self, size: int, operand: int) -> Kept:
        return Kept(2 * size * self.inner, 0)


class Projector(Block):
    """From the encoder's rows to a row for each of the tiles' tokens, in the language model's width."""

    def __init__(
        self,
        norm: LayerNorm | None,
        arrange: Callable[[Tensor], Tensor],
        project: PlainMLP | Linear,
        width: int,
        parts: Parts,
    ) -> None:
        """`arrange` takes [n, P, H] to [n, tokens, width of the features]."""
        super().__init__()
        self.norm, self.arrange, self.project = norm, arrange, project
        self.tp, self.writes = parts.tp, {"vision": width}

    def forward(self, rows: Rows, context: TileContext) -> Rows:  # type: ignore[override]
        hidden = rows["hidden"] if self.norm is None else self.norm(rows["hidden"])[0]
        features = self.arrange(context.by_tile(gather_rows(hidden, self.tp))).flatten(0, 1)
        features = pad(features, (0, 0, 0, context.output_rows - len(features)))
        own = features.chunk(self.tp.size, int(isinstance(self.project, Linear)))[self.tp.index]
        return {"vision": self.project(own, context)}


class Merge(Block):
    """In the language model, an image's rows take the place of its tokens' embeddings."""

    reads = ("hidden", "vision")

    def __init__(self, width: int, parts: Parts) -> None:
        super().__init__()
        self.writes, self.tp = {"hidden": width}, parts.tp

    def forward(self, rows: Rows, context: Context) -> Rows:
        return {"hidden": torch.where(own_rows(context.in_image, self.tp)[:, None], rows["vision"], rows["hidden"])}
