"""Writing an image as a pyramidal TIFF that OpenSlide and QuPath open."""

from pathlib import Path

from tifffile import TiffWriter

from caselock.slides.formats.source import Pixels, shrink_image
from caselock.slides.formats.tiff import SOFTWARE

_LEVEL_DOWNSAMPLE = 4


def write_pyramid(
    path: Path | str,
    image: Pixels,
    mpp: float | None,
    *,
    note: str = "",
    tile_px: int = 256,
    quality: int | None = 90,
) -> None:
    """Write an RGB image as a tiled, pyramidal TIFF.

    Args:
        path: The file to write.
        image: Bytes of shape [y, x, RGB].
        mpp: The resolution in um/px. None writes no resolution.
        note: How the image was made. Every output from the slide shows it.
        tile_px: The side of a stored tile.
        quality: The JPEG quality. None is lossless.
    """
    with TiffWriter(path, bigtiff=image.nbytes > 2**32) as tiff:
        downsample = 1
        while True:
            tiff.write(
                image,
                tile=(tile_px, tile_px),
                photometric="rgb",
                compression="jpeg" if quality else "zlib",
                compressionargs={"level": quality or 1},
                resolution=(1e4 / (mpp * downsample),) * 2 if mpp else None,
                resolutionunit="centimeter" if mpp else None,
                subfiletype=int(downsample > 1),
                description=note,
                software=SOFTWARE,
                metadata=None,
            )
            if max(image.shape[:2]) <= 2 * tile_px:
                return
            image, downsample = shrink_image(image, _LEVEL_DOWNSAMPLE), downsample * _LEVEL_DOWNSAMPLE
