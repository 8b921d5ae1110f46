"""The reader of safetensors files, against the format's own library and NumPy."""

import json
import random
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save, save_file

from byways.base.errors import FailureError
from byways.base.shapes import slices_of
from byways.ifrt.sharding import box_shape
from byways.safetensors.catalog import find_tensors
from byways.safetensors.files import open_file
from byways.safetensors.header import read_header
from byways.safetensors.shards import plan_reads

TYPES = [np.bool_, np.uint8, np.int16, np.float16, ml_dtypes.bfloat16, np.float32, np.int64]
GOOD = save({"a": np.arange(6, dtype="f").reshape(2, 3), "b": np.arange(4, dtype=np.int16)})


def with_header(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(start, stop, shape=None, dtype="U8"):
    shape = [stop - start] if shape is None else shape
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


@pytest.mark.parametrize("seed", range(4))
def test_any_boxes_of_any_tensor_in_reads_of_any_size(tmp_path, seed):
    pick, numbers, path = random.Random(seed), np.random.default_rng(seed), tmp_path / "model"
    shapes = [pick.choices([0, 1, 1, 2, 5, 5, 8, 8, 13], k=pick.randrange(5)) for _ in range(60)]
    tensors = {
        f"t{n}": np.asarray(numbers.uniform(0, 99, shape)).astype(pick.choice(TYPES))
        for n, shape in enumerate(shapes)
    }
    save_file(tensors, path, metadata={"format": "np"})
    file = open_file(str(path))
    header, read_into, sizes = read_header(file, str(path)), file.read_into, []
    file.read_into = lambda target, start: sizes.append(len(target)) or read_into(target, start)
    for name, value in tensors.items():
        file.read_bytes, dtype = pick.choice([8, 24, 100, 4096]), pick.choice([value.dtype, *TYPES])
        boxes = {
            tuple(tuple(sorted(pick.choices([0, n, pick.randint(0, n)], k=2))) for n in value.shape)
            for _ in range(pick.randint(1, 4))
        } | {tuple((0, n) for n in value.shape) for _ in range(pick.randrange(2))}
        shards = {box: np.full(box_shape(box), 101, dtype) for box in boxes}
        reads = list(plan_reads(file, header, name, shards))
        sizes.clear()
        for read in pick.sample(reads, len(reads)):
            read()
        for box, shard in shards.items():
            assert shard.tobytes() == value[slices_of(box)].astype(dtype).tobytes()
        assert max(sizes, default=0) <= file.read_bytes and sum(sizes) <= value.nbytes


def test_a_shard_of_rows_reads_only_those(tmp_path):
    save_file({"w": np.zeros((64, 32), "f")}, path := str(tmp_path / "model"))
    file, sizes = open_file(path), []
    header = read_header(file, path)
    file.read_into = lambda target, _: sizes.append(len(target)) or True
    for read in plan_reads(file, header, "w", {((16, 24), (0, 32)): np.empty((8, 32), "f")}):
        read()
    assert sizes == [8 * 32 * 4]


def test_every_bfloat16_becomes_the_same_float32(tmp_path):
    every = np.arange(1 << 16, dtype=np.uint16).view(ml_dtypes.bfloat16)
    save_file({"w": every}, path := str(tmp_path / "model"))
    file, shard = open_file(path), np.empty(1 << 16, "f")
    for read in plan_reads(file, read_header(file, path), "w", {((0, 1 << 16),): shard}):
        read()
    np.testing.assert_array_equal(shard, every.astype("f"))


DAMAGE = {
    "empty": (b"", "is empty or truncated"),
    "cut in the header": (GOOD[:20], "ends within its header"),
    "cut in the data": (GOOD[:-1], f"truncated: its header describes {len(GOOD)} bytes"),
    "downloaded twice": (GOOD + GOOD, "is longer than"),
    "pointer": (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    "error page": (b"<!DOCTYPE html><title>401</title>", "a web page"),
    "pickle": (b"PK\3\4\0\0\x08\x08\0\0\0\0", "a zip archive"),
    "zeros": (bytes(64), "is not a safetensors file"),
    "huge header": ((1 << 60).to_bytes(8, "little") + b"{}", "the limit is 100,000,000"),
    "large header": ((99_999_999).to_bytes(8, "little") + b"{}", "ends within its header"),
    "huge tensor": (with_header({"a": entry(0, 1 << 50)}, b"1"), "is truncated"),
    "huge shape": (with_header({"a": entry(0, 1, [1 << 40] * 2)}, b"1"), "'a' is U8 of shape"),
    "negative": (with_header({"a": entry(0, 1, [-1, -1])}, b"1"), "in 'a', Expected"),
    "overlap": (with_header({"a": entry(0, 2), "b": entry(1, 3)}, b"123"), "'b' overlaps"),
    "gap": (with_header({"a": entry(1, 2)}, b"12"), "leaves a gap"),
    "no JSON": (with_header(b'{"a": nope}'), "is damaged"),
    "no UTF-8": (with_header(b'{"\xff": {}}'), "is damaged"),
    "deep": (with_header(b'{"a":' + b"[" * 100_000), "is damaged"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_bad_file_is_named_before_memory_is_taken(tmp_path, kind):
    data, cause = DAMAGE[kind]
    (path := tmp_path / "model.safetensors").write_bytes(data)
    tracemalloc.start()
    try:
        with pytest.raises(FailureError, match=cause) as caught:
            find_tensors(str(tmp_path))
        assert str(path) in str(caught.value) and tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_no_change_to_a_header_gives_another_error(tmp_path):
    pick, path, refused = random.Random(0), tmp_path / "model", 0
    for _ in range(500):
        data = bytearray(GOOD)
        data[pick.randrange(len(data) - 32)] = pick.choice(b'\0\xff-019[]{}",')
        path.write_bytes(data)
        try:
            read_header(open_file(str(path)), str(path))
        except FailureError:
            refused += 1
    assert refused > 400


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_index_chooses_the_files(tmp_path, encoding):
    for name in "one", "consolidated":
        (tmp_path / f"{name}.safetensors").write_bytes(GOOD)
    (tmp_path / "._one.safetensors").write_bytes(bytes(99))
    with pytest.raises(FailureError, match=r"both .* have the tensor"):
        find_tensors(str(tmp_path))
    index = tmp_path / "model.safetensors.index.json"
    text = json.dumps({"weight_map": dict.fromkeys("ab", "one.safetensors")}, indent=2)
    index.write_text(text, encoding, newline="\r\n")
    for path in tmp_path, index:
        found = {name: header.path for name, header in find_tensors(str(path)).items()}
        assert found == dict.fromkeys("ab", f"{tmp_path}/one.safetensors")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is not an index"),
        ("[" * 100_000, "is not an index"),
        ('{"weight_map": {"a": 1}}', "is not an index"),
        ('{"weight_map": {"a": "../one.safetensors"}}', "not a file in its own folder"),
        ('{"weight_map": {"a": "/one.safetensors"}}', "not a file in its own folder"),
        ('{"weight_map": {"c": "one.safetensors"}}', "'c' is in one.safetensors, but it is not"),
    ],
    ids=range(6),
)
def test_a_bad_index_is_named(tmp_path, text, cause):
    (tmp_path / "one.safetensors").write_bytes(GOOD)
    (tmp_path / "model.safetensors.index.json").write_text(text)
    with pytest.raises(FailureError, match=cause):
        find_tensors(str(tmp_path))
