"""From base64 to the pixels that a person would see, within limits on their number."""

import base64
import binascii
import io
import warnings

import numpy as np
from PIL import Image, ImageCms, ImageOps

from mag.engine import InvalidRequestError

MAX_PIXELS, MAX_SIDE = 64_000_000, 32_768
FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF")

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # the limit is lower


class UnreadableImageError(InvalidRequestError):
    """Data that is not an image, or a damaged one. The message completes "the image …"."""


def opened(source: str) -> Image.Image:
    """From a data URL or bare base64. Only its header has been decoded."""
    try:
        image = Image.open(io.BytesIO(_content(source)), formats=FORMATS)
    except Image.DecompressionBombError:
        raise _too_large("has too many") from None
    except Exception:  # decoders raise all kinds
        raise UnreadableImageError(f"is not in any of {', '.join(FORMATS)}") from None
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
        raise _too_large(f"has {image.width:,} by {image.height:,}")
    return image


def decoded(source: str) -> Image.Image:
    """In RGB, upright, and on white where it is transparent. Of an animation, the first frame."""
    image = opened(source)
    try:
        ImageOps.exif_transpose(image, in_place=True)
        return _in_rgb(image)
    except Exception as error:
        raise UnreadableImageError(f"is damaged ({error})") from None


def is_address(source: str) -> bool:
    """Base64 has no colon."""
    scheme, colon, _ = source[:64].lstrip().partition(":")
    return bool(colon) and scheme.lower() != "data"


def _content(source: str) -> bytes:
    """Line breaks, missing padding and the alphabet for URLs make no difference."""
    # A URL's escapes are read as quoted-printable's, since `unquote` makes an object of each.
    text = binascii.a2b_qp(source.rpartition(",")[2].replace("=", "").replace("%", "="))
    return base64.urlsafe_b64decode(text + b"==")


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits of grey, which Pillow would clip and not scale
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        profiles = io.BytesIO(profile), ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, *profiles, outputMode="RGB") or image
    if image.has_transparency_data:
        clear, image = _as(image, "RGBA"), Image.new("RGB", image.size, "white")
        image.paste(clear, mask=clear)
    return _as(image, "RGB")


def _as(image: Image.Image, mode: str) -> Image.Image:
    """`convert` always copies, and the largest image takes 244 MiB."""
    image.load()
    return image if image.mode == mode else image.convert(mode)


def _too_large(has: str) -> InvalidRequestError:
    limits = f"{MAX_PIXELS:,} in all and {MAX_SIDE:,} a side"
    return InvalidRequestError(f"an image {has} pixels, but the limit is {limits}: scale it down")
