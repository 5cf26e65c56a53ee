"""Long byte strings and pickles of many tensors, which the reader and writer treat specially."""

import codecs
import io
import pickle

import numpy as np
import pytest
import torch

import tensorkeep as tk
from support import MIB, loaded, peak_growth, saved

NOISE = np.random.default_rng(0).bytes(MIB + 3)
WRITERS = {
    "ours": tk.save,
    "torch": torch.save,
    "torch, protocol 4": lambda value, file: torch.save(value, file, pickle_protocol=4),
    "legacy": lambda value, file: torch.save(value, file, _use_new_zipfile_serialization=False),
    **{f"pickle {n}": lambda value, file, n=n: pickle.dump(value, file, n) for n in (2, 3, 5)},
}


class Encoded:
    def __init__(self, text, codec):
        self.arguments = text, codec

    def __reduce__(self):
        return codecs.encode, self.arguments


@pytest.mark.parametrize("writer", WRITERS)
def test_long_strings_come_back_wherever_they_stand(writer, path):
    numbers = np.frombuffer(NOISE[:MIB], np.int32)
    plain = {
        "bytes": NOISE,
        "again": NOISE,
        "mutable": bytearray(NOISE),
        "text": "é€" * 5000,
        NOISE[:5000]: {NOISE[1:5001]},
    }
    arrays = [
        numbers.copy(),
        numbers.reshape(512, -1).T.copy(order="F"),
        numbers.astype(">i4"),
        np.frombuffer(NOISE[:MIB], "S8").copy(),
        *(np.frombuffer(NOISE[:size], np.uint8).copy() for size in range(4090, 4110)),
    ]
    with path.open("wb") as file:
        WRITERS[writer]((plain, arrays), file)
    found_plain, found_arrays = tk.load(path)
    assert found_plain == plain and type(found_plain["mutable"]) is bytearray
    for found, array in zip(found_arrays, arrays, strict=True):
        assert np.array_equal(found, array) and found.flags.writeable


def test_torch_reads_the_long_strings_that_we_write():
    value = NOISE, np.frombuffer(NOISE, np.uint8)
    data, array = torch.load(io.BytesIO(saved(value)), weights_only=False)
    assert data == array.tobytes() == NOISE


@pytest.mark.parametrize("text", ["é" * 300_000, "é" * 300_000 + "€"], ids=["latin1", "more"])
def test_a_long_text_in_another_codec_is_kept_whole(text):
    kept = loaded(pickle.dumps(Encoded(text, "utf-8"), 2), unknown="keep")
    assert tuple(kept.args) == (text, "utf-8")


def test_a_flipped_bit_in_an_array_fails_the_checksum():
    data = bytearray(saved(np.frombuffer(NOISE * 8, np.uint8)))
    for place in (200, len(data) // 2, len(data) - 2000):
        data[place] ^= 1
        with pytest.raises(tk.CorruptError, match="checksum"):
            loaded(bytes(data))
        data[place] ^= 1


def test_an_array_is_held_at_most_once_more(path):
    array, results = np.random.default_rng(0).random(32 * MIB), []
    once = array.nbytes + 64 * MIB
    assert peak_growth(lambda: tk.save(array, path)) < once
    assert peak_growth(lambda: tk.show(path)) < once
    assert peak_growth(lambda: results.append(tk.load(path))) < array.nbytes + once
    path.write_bytes(pickle.dumps(array, 5))
    assert peak_growth(lambda: results.append(tk.load(path))) < once
    assert all(np.array_equal(result, array) for result in results)


@pytest.mark.parametrize("writer", WRITERS)
def test_what_many_tensors_share_stays_shared(writer):
    tensors = [torch.nn.Parameter(torch.full((2, 300), float(i))) for i in range(600)]
    value = {"all": tensors, "again": tensors[::-1], "rows": [t.detach()[1] for t in tensors]}
    found = loaded(saved(value, WRITERS[writer]))
    for i, (tensor, row) in enumerate(zip(found["all"], found["rows"], strict=True)):
        assert tensor is found["again"][-1 - i] and tensor.requires_grad
        assert torch.equal(tensor, tensors[i]) and torch.equal(row, tensors[i][1])


def test_arguments_that_many_tensors_share_stay_whole():
    shape, strides = (300, 2), (2, 1)

    class Tensor:
        def __reduce__(self):
            function, (storage, offset, _, _, *rest) = torch.ones(shape).__reduce_ex__(2)
            return function, (storage, offset, shape, strides, *rest)

    data = saved([*(torch.zeros(1) for _ in range(300)), *(Tensor() for _ in range(9))], torch.save)
    assert all(torch.equal(tensor, torch.ones(shape)) for tensor in loaded(data)[300:])
