"""H&E stain augmentation for batches of tiles, on any device.

As in Tellez et al. (2018), a tile is separated into stains, and each is made stronger or weaker. The stains'
own colours are varied too, since laboratories and scanners differ in hue as well as in strength.
"""

import torch
from torch import Tensor

# The optical densities of haematoxylin and eosin in red, green and blue (Ruifrok and Johnston, 2001).
_STAINS = torch.tensor([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11]])
_STAINS = torch.nn.functional.normalize(torch.cat([_STAINS, torch.linalg.cross(*_STAINS)[None]]))
_AMOUNT, _HUE, _TINT = 0.35, 0.12, 0.04
_MIN_INTENSITY = 1 / 255


def augment_stain(tiles: Tensor, generator: torch.Generator | None = None, strength: float = 1.0) -> Tensor:
    """Return `tiles` with an independent random change of stain applied to each.

    Args:
        tiles: A tensor of shape [tiles, RGB, y, x], with values from 0 to 1.
        generator: The CPU generator to draw from.
        strength: At 1, each stain's amount varies by a factor of up to 1.4 either way. At 0, nothing changes.
    """
    draws = strength * (2 * torch.rand(len(tiles), 3, 5, generator=generator) - 1)
    stains = torch.nn.functional.normalize(_STAINS + _HUE * draws[..., :3], dim=2)
    mixing = torch.linalg.inv(_STAINS) @ (torch.exp(_AMOUNT * draws[..., 3:4]) * stains)
    tint = (_TINT * draws[..., 4]).to(tiles)
    with torch.autocast(tiles.device.type, enabled=False):
        logs = torch.einsum("ncyx,ncd->ndyx", tiles.clamp_min(_MIN_INTENSITY).log(), mixing.to(tiles))
    return (logs + tint[..., None, None]).exp().clamp_max(1)
