"""Models' files with a few things wrong in them, for seeded property tests."""

import json
import math
import re
import struct
from functools import cache

import gguf

from mag.formats.gguf_header import Strings, read_header
from tests.support.mutation import mutate

EDGES = (0, 1, 2, 8, 9, 12, 31, 32, 64, 255, 2**31 - 1, 2**32 - 1, 2**63, 2**64 - 1)
_DTYPES = {"F32": 4, "F16": 2, "BF16": 2, "U8": 1, "F8_E4M3": 1, "U32": 4, "I64": 8}


def rewrite(path, content):
    path.unlink(missing_ok=True)
    path.write_bytes(content)
    return path


def encoded(value):
    """GGUF's type for a value, and its bytes. A list keeps the items that are like its first."""
    if isinstance(value, str):
        text = value.encode(errors="surrogatepass")
        return 8, struct.pack("<Q", len(text)) + text
    if isinstance(value, dict | list):
        items = [encoded(item) for item in value]
        kind = items[0][0] if items else 0
        alike = [data for its_kind, data in items if its_kind == kind]
        return 9, struct.pack("<IQ", kind, len(alike)) + b"".join(alike)
    if isinstance(value, float):
        return 12, struct.pack("<d", value)
    if type(value) is int:
        return 11, struct.pack("<q", max(-(2**63), min(value, 2**63 - 1)))
    return 7, bytes([bool(value)])


@cache
def dissected(path):
    """Its bytes, its settings, where each number of its header is, and its tensors' entries."""
    reader, data = gguf.GGUFReader(path), path.read_bytes()
    numbers = []
    for field in [*reader.fields.values(), *(tensor.field for tensor in reader.tensors)]:
        at = field.offset
        for part in field.parts[:9]:
            if part.itemsize > 1:
                numbers += [(at + i * part.itemsize, part.itemsize) for i in range(part.size)]
            at += part.nbytes
    found = read_header(path).metadata
    settings = {key: v.read() if isinstance(v, Strings) else v for key, v in found.items()}
    start = reader.tensors[0].field.offset if reader.tensors else at
    return data, settings, numbers, (start, at, reader.data_offset)


def with_settings(path, settings, tensors=None):
    """`tensors` take the place of its own: each has a name, dimensions, a type and an offset."""
    data, _, _, (start, end, base) = dissected(path)
    header = data[:16] if tensors is None else data[:8] + struct.pack("<Q", len(tensors))
    header += struct.pack("<Q", len(settings))
    for key, value in settings.items():
        kind, content = encoded(value)
        header += encoded(key)[1] + struct.pack("<I", kind) + content
    header += data[start:end] if tensors is None else b""
    for name, shape, *rest in tensors or ():
        header += encoded(name)[1] + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, *rest)
    return header + bytes(-len(header) % 32) + data[base:]


def with_odd_numbers(path, random):
    data, _, numbers, (_, end, _) = dissected(path)
    changed = bytearray(data)
    for at, size in random.sample(numbers, random.randint(1, 2)):
        old = int.from_bytes(data[at : at + size], "little")
        new = random.choice([*EDGES, old - 1, old + 1, old + 32, old * 2, old // 2])
        changed[at : at + size] = (new % 256**size).to_bytes(size, "little")
    cut = random.choice([None] * 6 + [random.randrange(end), random.randrange(len(data))])
    return changed[:cut]


def damaged(path, random):
    """The file's content with a change that suits its kind."""
    content = path.read_bytes()
    if random.random() < 0.03:
        return random.choice([b"", b"null", b"[]", b"\xff", b"[" * 5000, content[:-9]])
    if content.startswith(b"GGUF"):
        change = random.choice([with_odd_numbers, *[_with_odd_settings, _with_odd_tensors] * 3])
        return change(path, random)
    if path.suffix == ".safetensors":
        return _with_odd_entries(content, random)
    return json.dumps(mutate(json.loads(content), random, most=2)).encode()


def _with_odd_settings(path, random):
    return with_settings(path, mutate(dissected(path)[1], random, most=2))


@cache
def _gguf_tensors(path):
    reader = gguf.GGUFReader(path)
    return [
        (t.name, t.shape.tolist(), int(t.tensor_type), int(t.data_offset - reader.data_offset))
        for t in reader.tensors
    ]


def _with_odd_tensors(path, random):
    tensors = [*_gguf_tensors(path)] or [("first", [32], 0, 0)]  # a first shard may have none
    name, shape, kind, offset = tensors.pop(random.randrange(len(tensors)))
    other = _odd_name(name, [name, *(each[0] for each in tensors)], random)
    tensors += random.choice(
        [
            *[[(name, _odd_shape(shape, random), kind, offset)]] * 4,
            [(name, shape, random.choice([1, 2, 4, 8, 30, 39]), offset)],
            [(other, shape, kind, offset)],
            [(name, shape, kind, offset), (other, shape, kind, offset)],
            [],
        ]
    )
    return with_settings(path, dissected(path)[1], tensors)


def _with_odd_entries(content, random):
    """Its offsets still fit its shapes, so that the reader goes on to use the tensor."""
    base = 8 + int.from_bytes(content[:8], "little")
    entries = json.loads(content[8:base])
    names = [name for name in entries if name != "__metadata__"]
    old = entries.pop(name := random.choice(names))
    shape, kind, start = old["shape"], old["dtype"], old["data_offsets"][0]
    match random.randrange(8):
        case 0:
            kind = random.choice([*_DTYPES])
        case 1 | 2:
            entries |= random.choice([{}, {name: old}])
            name = _odd_name(name, names, random)
        case 3:
            name = None
        case _:
            shape = _odd_shape(shape, random)
    if name is not None:
        offsets = [start, start + math.prod(shape) * _DTYPES[kind]]
        entries[name] = {"dtype": kind, "shape": shape, "data_offsets": offsets}
    header = json.dumps(entries).encode()
    return struct.pack("<Q", len(header)) + header + content[base:]


def _odd_shape(shape, random):
    first, *rest = shape or [1]
    flat, last = math.prod(shape), [*shape[:-1], random.choice([0, 1, 3, 32])]
    fewer = ([size, *rest] for size in (0, 1, first - (first > 0), first // 2))
    return random.choice([[], [flat], [1, *shape], [*shape, 1], shape[::-1], rest, last, *fewer])


def _odd_name(name, names, random):
    numbered = re.sub(r"\d+", random.choice(["7", "999999999", "9" * 5000, "²", ""]), name, count=1)
    swapped = name.rpartition(".")[0] + random.choice([".bias", ".weight", ".scales", ""])
    return random.choice([numbered, swapped, random.choice(names), name + "\n\x1b", ""])
