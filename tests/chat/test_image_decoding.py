"""Pictures as people save them come out as they look."""

import base64
import struct
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from hypothesis import given
from PIL import Image, ImageFile

from mag.chat.images.decoding import FORMATS, UnreadableImageError, decoded, is_address
from mag.engine import InvalidRequestError
from tests.support.mutation import RANDOMS, mutate_text, seeded
from tests.support.vision import encoded, picture

UPRIGHT = picture((48, 32))


def distance(image, expected):
    assert image.mode == "RGB" and image.size == expected.size
    return np.abs(np.asarray(image, float) - np.asarray(expected.convert("RGB"))).mean()


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "TIFF"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(2, "FLIP_LEFT_RIGHT"), (3, "ROTATE_180"), (6, "ROTATE_90"), (8, "ROTATE_270")],
)
def test_a_photo_is_turned_upright(format, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"quality": 100, "subsampling": 0, "lossless": True} if format != "TIFF" else {}
    source = encoded(UPRIGHT.transpose(Image.Transpose[stored]), format, exif=exif, **options)
    assert distance(decoded(source), UPRIGHT) < 1


@pytest.mark.parametrize("kind", ["RGBA", "LA", "P", "GIF", "colour key"])
def test_what_is_transparent_is_white_and_not_the_colour_that_it_hides(kind):
    image = Image.new("RGBA", (8, 8), (0, 0, 0, 0))
    image.paste((40, 40, 40, 255), (0, 0, 4, 8))
    source = {
        "RGBA": lambda: encoded(image),
        "LA": lambda: encoded(image.convert("LA")),
        "P": lambda: encoded(image.quantize()),
        "GIF": lambda: encoded(image, "GIF"),
        "colour key": lambda: encoded(image.convert("RGB"), transparency=(0, 0, 0)),
    }[kind]()
    assert [decoded(source).getpixel((x, 0)) for x in (0, 7)] == [(40, 40, 40), (255, 255, 255)]


def test_half_transparency_is_blended():
    assert decoded(encoded(Image.new("RGBA", (1, 1), (255, 0, 0, 128)))).getpixel((0, 0)) == (
        255,
        127,
        127,
    )


@pytest.mark.parametrize(
    ("mode", "format"),
    [
        ("P", "PNG"),
        ("P", "GIF"),
        ("P", "BMP"),
        ("CMYK", "JPEG"),
        ("CMYK", "TIFF"),
        ("L", "JPEG"),
        ("1", "PNG"),
    ],
)
def test_palettes_cmyk_and_grey_keep_their_colours(mode, format):
    image = UPRIGHT.quantize() if mode == "P" else UPRIGHT.convert(mode)
    source = encoded(image, format, **({"quality": 100} if format == "JPEG" else {}))
    assert distance(decoded(source), image if mode in "L1" else UPRIGHT) < 1


def test_sixteen_bits_of_grey_are_scaled_and_not_clipped():
    image = Image.fromarray(np.array([[0, 0x4000, 0xFFFF]], np.uint16))
    assert np.asarray(decoded(encoded(image)))[0, :, 0].tolist() == [0, 64, 255]


def test_an_animation_is_its_first_frame():
    source = encoded(UPRIGHT, "GIF", save_all=True, append_images=[picture((48, 32), 5)])
    assert distance(decoded(source), UPRIGHT) < 1


@pytest.mark.parametrize(
    "typed",
    [
        lambda text: f"data:image/jpeg;base64,{text}",  # the wrong type
        lambda text: f" DATA:;base64,{text.rstrip('=')}\n",
        lambda text: "\r\n".join(text[at : at + 76] for at in range(0, len(text), 76)),
        lambda text: text.replace("+", "-").replace("/", "_"),
        lambda text: "data:image/png;base64," + text.replace("+", "%2B").replace("=", "%3D"),
    ],
)
def test_base64_is_read_however_it_was_wrapped(typed):
    source = typed(encoded(UPRIGHT))
    assert not is_address(source) and distance(decoded(source), UPRIGHT) == 0


def declaring(width, height):
    content = bytearray(base64.b64decode(encoded(UPRIGHT)))
    content[16:24] = struct.pack(">II", width, height)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return base64.b64encode(content).decode()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(8001, 8000), (10_000, 10_000), (50_000, 50_000), (40_000, 1)])
def test_too_many_pixels_are_refused_before_decoding(size, monkeypatch):
    source = declaring(*size)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(InvalidRequestError, match="the limit is 64,000,000") as refusal:
        decoded(source)
    assert not isinstance(refusal.value, UnreadableImageError)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (encoded(UPRIGHT)[:200], "is damaged"),
        (base64.b64encode(b"<svg/>").decode(), "is not in any of PNG"),
        (encoded(UPRIGHT, "PPM"), "is not in any of PNG"),
        ("é not base64", "is not in any of PNG"),
    ],
)
def test_what_is_no_whole_image_is_named(source, cause):
    with pytest.raises(UnreadableImageError, match=cause):
        decoded(source)


def test_a_data_url_may_have_escapes():
    text = encoded(UPRIGHT)
    escaped = quote(f"{text[:76]}\r\n{text[76:]}", safe="").replace("%2F", "%2f")
    assert "%2B" in escaped and distance(decoded(f"data:image/png;base64,{escaped}"), UPRIGHT) == 0


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("format", FORMATS)
@seeded(40)
@given(random=RANDOMS)
def test_a_damaged_image_is_decoded_whole_or_refused(format, random):
    mode = random.choice(["RGB", "L", *["RGBA", "P", "1"] * (format != "JPEG")])
    (exif := Image.Exif())[0x0112] = 6
    content = base64.b64decode(encoded(UPRIGHT.convert(mode), format, exif=exif))
    head = random.choice([40, 200, len(content)])
    changed = bytearray(content)
    for at in random.sample(range(min(head, len(content))), random.randint(1, 3)):
        changed[at] = random.choice([0, 1, 127, 255, random.randrange(256)])
    content = random.choice([changed, changed, mutate_text(content, random, [b"\xff" * 4, b"\0"])])
    try:
        image = decoded(base64.b64encode(content).decode())
    except InvalidRequestError as error:
        assert str(error).isprintable()
    else:
        assert image.mode == "RGB" and len(image.tobytes()) == 3 * image.width * image.height > 0
