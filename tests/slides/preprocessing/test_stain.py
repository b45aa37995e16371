import torch

from caselock.slides.generated import draw_slide
from caselock.slides.preprocessing.stain import augment_stain


def test_stain_augmentation_varies_tissue_and_leaves_glass_nearly_white():
    slide = draw_slide(0, 0.3, size_px=256)
    tiles = (torch.from_numpy(slide.image).permute(2, 0, 1) / 255).expand(16, -1, -1, -1)

    varied = augment_stain(tiles, torch.Generator().manual_seed(0))

    assert torch.equal(varied, augment_stain(tiles, torch.Generator().manual_seed(0)))
    assert torch.allclose(augment_stain(tiles, strength=0), tiles, atol=1e-5)
    assert varied[:, :, slide.tumour].mean(2).std(0).min() > 0.02
    assert 0.85 < varied[:, :, 0, 0].min() <= varied.max() <= 1
    for tile in varied:
        assert torch.corrcoef(torch.stack([tile[1].flatten(), tiles[0, 1].flatten()]))[0, 1] > 0.98
