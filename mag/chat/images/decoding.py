"""From base64 to the pixels that a person would see, within limits on their number."""

import base64
import io
import warnings
from urllib.parse import unquote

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
        return _in_rgb(ImageOps.exif_transpose(image))
    except Exception as error:
        raise UnreadableImageError(f"is damaged ({error})") from None


def is_address(source: str) -> bool:
    """Base64 has no colon."""
    scheme, colon, _ = source[:64].lstrip().partition(":")
    return bool(colon) and scheme.lower() != "data"


def _content(source: str) -> bytes:
    """Line breaks, missing padding and the alphabet for URLs make no difference."""
    text = unquote(source.rpartition(",")[2])
    return base64.urlsafe_b64decode(text + "==")


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits of grey, which Pillow would clip and not scale
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        profiles = io.BytesIO(profile), ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, *profiles, outputMode="RGB") or image
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def _too_large(has: str) -> InvalidRequestError:
    limits = f"{MAX_PIXELS:,} in all and {MAX_SIDE:,} a side"
    return InvalidRequestError(f"an image {has} pixels, but the limit is {limits}: scale it down")
