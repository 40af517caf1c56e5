"""Pillow's images, sent as the state that Pillow itself copies: mode, size, palette, `info` and pixels."""

from typing import Any

from PIL import Image, PngImagePlugin, TiffImagePlugin

from actors._base.class_names import find_class, qualified_name
from actors._values.formats import Format
from actors._values.mismatches import Mismatch, Unsendable, brief


def _split_image(image: Any) -> tuple[Any, ...]:
    if not type(image).__module__.startswith("PIL."):
        raise Unsendable(f"a value of type {type(image).__qualname__}")
    state = [memoryview(each) if type(each) is bytes else each for each in image.__getstate__()]
    # The state's palette has no alpha channel.
    palette = image.getpalette("RGBA") if image.palette and image.palette.mode == "RGBA" else None
    return qualified_name(type(image)), state, palette


def _join_image(name: str, state: list[Any], palette: list[int] | None) -> Any:
    if find_class(name) is None:
        Image.init()  # An image from a file has the class of its file format.
    cls = find_class(name)
    if cls is None or not issubclass(cls, Image.Image):
        raise Mismatch(f"the receiver's Pillow has no {brief(name)}", "Send `image.copy()`.")
    image: Any = object.__new__(cls)
    image.__setstate__(state)
    if palette is not None:
        image.putpalette(palette, "RGBA")
    # An image from a file looks at these to find out whether it has been loaded.
    vars(image).update(fp=None, _fp=None, _exclusive_fp=False, map=None)
    return image


FORMATS = (
    Format("Image", Image.Image, _split_image, _join_image, subclasses=True),
    # An image's `info` may hold these two.
    Format("iTXt", PngImagePlugin.iTXt, lambda text: (str(text), text.lang, text.tkey), PngImagePlugin.iTXt),
    Format(
        "IFDRational",
        TiffImagePlugin.IFDRational,
        lambda number: (number.numerator, number.denominator),
        TiffImagePlugin.IFDRational,
    ),
)
