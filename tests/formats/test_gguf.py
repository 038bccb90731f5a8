import contextlib
import struct

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mag.errors import MagError
from mag.formats import open_checkpoint
from mag.models import trace
from tests.support.convert import write_gguf
from tests.support.logits import reference_logits
from tests.support.models import tiny_model

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 4000000000\n"


def text(value):
    return struct.pack("<Q", len(value)) + value


def header(tensors=0, entries=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, entries)


def setting(key, kind, value):
    return header(entries=1) + text(key) + struct.pack("<I", kind) + value + bytes(64)


def entry(name=b"t", shape=(32,), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def tensors(*entries):
    return header(len(entries)) + b"".join(entries) + bytes(512)


DAMAGED = {
    "it is empty": b"",
    "not a GGUF file": b"<html>Not found</html>",
    "Git LFS pointer": LFS_POINTER,
    "version 9": header(version=9),
    "big-endian": header(version=3 << 24),
    "1,000,000,000 tensors": header(tensors=10**9).ljust(64, b"\0"),
    "1,000,000,000 settings": header(entries=10**9).ljust(64, b"\0"),
    "bytes of text": setting(b"k", 8, struct.pack("<Q", 2**63)),
    "list items": setting(b"k", 9, struct.pack("<IQ", 8, 2**40)),
    "within its header": setting(b"k", 9, struct.pack("<IQQ", 8, 2, 2**64 - 1)),
    "nested too deeply": setting(b"k", 9, struct.pack("<IQ", 9, 1) * 5000),
    "unknown type 77": setting(b"k", 77, b""),
    "alignment, 0,": setting(b"general.alignment", 4, bytes(4)),
    "9 dimensions": tensors(entry(shape=(1,) * 9)),
    "cannot be Q4_K": tensors(entry(kind=12)),
    "cannot be F32": tensors(entry(shape=(0,))),
    "within tensor 't'": tensors(entry(shape=(2**63, 2**63))),
    "misaligned": tensors(entry(offset=4)),
    "overlaps": tensors(entry(), entry(b"u", offset=32)),
    "'t' twice": tensors(entry(), entry(offset=128)),
    "'t' of type TQ1_0": tensors(entry(kind=34)),
    r"'a\\n\\x1b' of type 999": tensors(entry(b"a\n\x1b", kind=999)),
    "lacks the setting general.architecture": tensors(entry()),
}


@pytest.mark.parametrize("cause", DAMAGED)
def test_a_damaged_file_is_refused_in_one_line_that_names_it(tmp_path, cause):
    path = tmp_path / "bad.gguf"
    path.write_bytes(DAMAGED[cause])
    with pytest.raises(MagError, match=cause) as caught:
        open_checkpoint(path)
    assert str(path) in str(caught.value) and str(caught.value).isprintable()


def test_a_file_cut_anywhere_is_refused(tmp_path):
    data = tiny_model(tmp_path).read_bytes()
    for size in [*range(1, 7000, 61), len(data) // 2, len(data) - 33]:
        (path := tmp_path / f"{size}.gguf").write_bytes(data[:size])
        with pytest.raises(MagError):
            open_checkpoint(path)


def test_a_changed_header_loads_or_is_refused_but_never_crashes(tmp_path):
    source = tiny_model(tmp_path, "qwen35moe")
    data, end = source.read_bytes(), gguf.GGUFReader(source).data_offset

    @settings(max_examples=400)
    @given(st.randoms(use_true_random=True))
    def check(random):
        changed = bytearray(data)
        changed[random.randrange(end)] = random.randrange(256)
        path = tmp_path / "changed.gguf"
        path.unlink(missing_ok=True)
        path.write_bytes(changed)
        with contextlib.suppress(MagError):
            checkpoint = open_checkpoint(path)
            assert trace(checkpoint).graph.vocabulary == checkpoint.tokenizer.vocab_size
            checkpoint.tokenizer.encode("some text~~<|im_end|>", special=False)

    check()


def test_settings_of_every_kind_are_read(tmp_path):
    given = {"int": 7, "float": 0.5, "flag": True, "text": "é", "lists": [[1, 2], [3]]}
    metadata = {"general.architecture": "x", **{f"x.{key}": value for key, value in given.items()}}
    metadata |= {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    metadata |= {"general.sampling.top_p": 7.0, "x.words": ["a", "", "ü"]}
    data = [("t", np.zeros(3, np.float32), "F32")]
    checkpoint = open_checkpoint(write_gguf(tmp_path / "m-UD-Q4_K_XL.gguf", metadata, data))
    assert {key: checkpoint.config.get(key) for key in given} == given
    assert checkpoint.config.get("words").read() == ["a", "", "ü"]
    assert checkpoint.sampling_defaults == {"temperature": 0.6, "top_k": 20}
    assert checkpoint.quant == "UD-Q4_K_XL"


def test_identity_follows_the_weights(tmp_path):
    before = open_checkpoint(path := tiny_model(tmp_path)).identity
    assert open_checkpoint(path).identity == before
    tiny_model(tmp_path / "new", seed=1).replace(path)
    assert open_checkpoint(path).identity != before


@pytest.fixture
def shards(tmp_path):
    tiny_model(tmp_path / "split", shard_tensors=8)
    return sorted((tmp_path / "split").iterdir())


def test_any_shard_opens_the_whole_model(tmp_path, shards):
    expected = reference_logits(tiny_model(tmp_path), [5, 6])
    assert len(shards) == 4
    assert all(reference_logits(shard, [5, 6]).equal(expected) for shard in shards)


def test_a_missing_or_unfetched_shard_is_named(shards):
    shards[2].unlink()
    with pytest.raises(MagError, match=r"00003-of-00004\.gguf is missing"):
        open_checkpoint(shards[0])
    shards[2].write_bytes(LFS_POINTER)
    with pytest.raises(MagError, match=r"00003-of-00004\.gguf is a Git LFS pointer"):
        open_checkpoint(shards[0])


def test_a_renamed_shard_is_explained(tmp_path, shards):
    with pytest.raises(MagError, match="is shard 1 of 4"):
        open_checkpoint(shards[0].rename(tmp_path / "model.gguf"))


@pytest.mark.parametrize("key", ["rope.scaling.factor", "rope.scale_linear"])
def test_a_rope_factor_without_a_type_scales_linearly(tmp_path, key):
    def logits(name, settings):
        given = {f"llama.{key}": value for key, value in settings.items()}
        path = tiny_model(tmp_path / name, edit=lambda data, _: data.update(given))
        return reference_logits(path, [5, 6, 7])

    named = logits("named", {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0})
    assert logits("bare", {key: 4.0}).equal(named) and not logits("plain", {}).equal(named)
