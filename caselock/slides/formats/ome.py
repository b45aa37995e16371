"""OME-XML metadata: the name, resolution, bit depth and channel order of each image in a TIFF."""

import re
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from defusedxml import ElementTree

from caselock.errors import UnusableSlideError
from caselock.slides.formats.resolution import UM_PER_UNIT, parse_positive_number

_COMPONENT_BY_WORD = {"r": 0, "red": 0, "g": 1, "green": 1, "b": 2, "blue": 2}


@dataclass(frozen=True)
class OmeImage:
    """An `Image` element, by its `name` and its `pixels` element."""

    name: str
    pixels: Element

    @property
    def size(self) -> tuple[int, int]:
        """The width and height, in pixels."""
        return int(self.pixels.get("SizeX", 0)), int(self.pixels.get("SizeY", 0))

    @property
    def mpp(self) -> tuple[float, float]:
        """The um/px across and down, or zeros if they are not stated."""
        x, y = (
            (parse_positive_number(self.pixels.get(size)) or 0)
            * UM_PER_UNIT.get(self.pixels.get(f"{size}Unit", "µm"), 0)
            for size in ("PhysicalSizeX", "PhysicalSizeY")
        )
        return x, y or x

    @property
    def channel_count(self) -> int:
        """The number of samples of a pixel, over all its pages."""
        return int(self.pixels.get("SizeC", 1))

    @property
    def significant_bits(self) -> int | None:
        """The number of a sample's bits that are used, if it is stated."""
        return int(self.pixels.get("SignificantBits", 0)) or None

    def find_components(self) -> list[int]:
        """Return the component (0 is red, 1 green, 2 blue) of each of three channels, in the pages' order.

        Channels that have neither a colour nor the name of one are red, green and blue, in that order.

        Raises:
            UnusableSlideError: If the names and colours disagree, or do not give one channel of each.
        """
        channels = self.pixels.findall("{*}Channel")
        orders = set()
        for find_component in (_find_named_component, _find_coloured_component):
            components = tuple(map(find_component, channels))
            if len(channels) == 3 and len(set(components)) > 1:  # writers repeat one default colour
                missing = {0, 1, 2}.difference(components)
                if len(missing) > 1:
                    if any(component not in (index, None) for index, component in enumerate(components)):
                        orders.add(components)
                    continue
                orders.add(tuple(min(missing) if value is None else value for value in components))
        order = orders.pop() if orders else (0, 1, 2)
        if orders or set(order) != {0, 1, 2}:
            raise UnusableSlideError(
                "the names and colours of the OME channels do not give one red, one green and one blue "
                "channel; save the slide as RGB"
            )
        channel_by_page = {
            int(block.get("IFD", 0)): int(block.get("FirstC", 0))
            for block in self.pixels.iterfind("{*}TiffData")
        }
        page_channels = [channel for _, channel in sorted(channel_by_page.items())]
        if sorted(page_channels) != [0, 1, 2]:
            page_channels = [0, 1, 2]
        return [order[channel] or 0 for channel in page_channels]


def parse_ome_images(xml: str | None) -> list[OmeImage]:
    """Return the images that the OME metadata `xml` describes, or none if `xml` is None."""
    if not xml:
        return []
    return [
        OmeImage(image.get("Name", ""), pixels)
        for image in ElementTree.fromstring(xml.encode()).iterfind(".//{*}Image")
        for pixels in image.iterfind("{*}Pixels")
    ]


def _find_named_component(channel: Element) -> int | None:
    words = re.findall("[a-z]+", channel.get("Name", "").lower())
    components = {_COMPONENT_BY_WORD[word] for word in words if word in _COMPONENT_BY_WORD}
    return components.pop() if len(components) == 1 else None


def _find_coloured_component(channel: Element) -> int | None:
    """`Color` is RGBA, packed into a signed 32-bit integer. The default is white."""
    rgb = (int(channel.get("Color", -1)) & 0xFFFFFFFF).to_bytes(4)[:3]
    return rgb.index(max(rgb)) if max(rgb) > 2 * sorted(rgb)[1] else None
