"""The inert pickle reader and writer, against the standard ones and against hostile input."""

import argparse
import collections
import io
import os
import pickle
import re
import struct
import zipfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptd.formats.common import limits, unpickle
from ckptd.formats.common.inert import Global, mapping_of
from ckptd.formats.common.limits import CutShortError, LimitError
from ckptd.formats.common.repickle import dumps
from ckptd.formats.common.unpickle import loads
from ckptd.model.errors import DamagedError
from tests.support import examples

PROTOCOLS = range(pickle.HIGHEST_PROTOCOL + 1)
keys = st.integers() | st.text() | st.tuples(st.integers(), st.binary())
values = st.recursive(
    keys | st.none() | st.booleans() | st.floats(allow_nan=False) | st.sets(keys) | st.frozensets(keys),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.lists(inner).map(collections.deque)
        | st.dictionaries(keys, inner)
        | st.dictionaries(keys, inner).map(collections.OrderedDict)
        | inner.map(lambda value: argparse.Namespace(value=value))
    ),
    max_leaves=12,
)


def round_trip(value, protocol):
    return pickle.loads(dumps(loads(pickle.dumps(value, protocol)), max(2, protocol)))


@settings(max_examples=examples(150), derandomize=True, deadline=None, database=None)
@given(values, st.sampled_from(PROTOCOLS))
def test_what_is_read_and_written_loads_as_it_was(value, protocol):
    result = round_trip(value, protocol)
    assert (result, type(result)) == (value, type(value))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_sharing_and_cycles_survive(protocol):
    shared = [str(n) for n in range(300)]
    loop = ([], 2**3000)
    loop[0].append(loop)
    node = argparse.Namespace()
    node.parent = node
    first, second, loop, node = round_trip([shared, shared, loop, node], protocol)
    assert (first, loop[1]) == (shared, 2**3000)
    assert first is second and loop[0][0] is loop and node.parent is node


class Keywords:
    def __new__(cls, *, size):
        made = super().__new__(cls)
        made.size = size
        return made

    def __getnewargs_ex__(self):
        return (), {"size": self.size}


@pytest.mark.parametrize("protocol", [2, 4])
def test_keyword_arguments_to_new_survive(protocol):
    assert round_trip(Keywords(size=3), protocol).size == 3


def test_the_shortcut_for_tensors_reads_what_the_opcodes_say(monkeypatch):
    dtypes = [torch.float32, torch.int8, torch.bfloat16]
    tensors = [torch.ones([2] * (n % 7), dtype=dtypes[n // 40]) for n in range(120)]
    tensors += [
        torch.ones(70_000)[300:],
        torch.ones(0, 3),
        torch.ones(1, requires_grad=True),
        tensors[99][:1],
    ]
    buffer = io.BytesIO()
    torch.save([tensors, tensors[::-1]], buffer)
    data = zipfile.ZipFile(buffer).read("archive/data.pkl")
    assert len(unpickle._TENSOR.findall(data)) > 70
    quick = repr(loads(data))
    monkeypatch.setattr(unpickle, "_TENSOR", re.compile(b"(?!)"))
    assert repr(loads(data)) == quick


def test_a_python_2_pickle():
    data = b"\x80\x02ccollections\nOrderedDict\nq\x01]q\x02]q\x03(U\x01kU\x02\xff\xfeea\x85Rq\x04."
    assert loads(data) == {"k": b"\xff\xfe"}
    assert pickle.loads(dumps(loads(data)), encoding="latin1") == {"k": "\xff\xfe"}


def test_a_call_is_recorded_and_not_made(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),), {"note": 1}

    record = loads(pickle.dumps(Maker()))
    assert (record.maker, mapping_of(record)) == (Global("posix", "mkdir"), {"note": 1})
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_every_prefix_is_cut_short(protocol):
    data = pickle.dumps(
        {"name": argparse.Namespace(text="é" * 30, numbers=[1.5, 2**80, b"b" * 30])}, protocol
    )
    for length in range(len(data)):
        with pytest.raises(CutShortError):
            loads(data[:length])


HOSTILE = {
    "a far memo index": b"Nr\xff\xff\xff\x7f.",
    "a far memo index as text": b"Np99999999999999\n.",
    "an unset memo index": b"Nq\x05h\x01" + b"N" * 20 + b".",
    "a huge length": b"\x8e" + struct.pack("<Q", 1 << 60) + b".",
    "a huge bytearray": b"\x96" + struct.pack("<Q", 1 << 40) + b".",
    "a key that doubles 90 times": b"})" + b"2\x86" * 90 + b"Ns.",
    "a key nested 100,000 deep": b"})" + b"\x85" * 100_000 + b"Ns.",
    "a huge decimal": b"L" + b"9" * 1_000_000 + b"L\n.",
    "state for a plain value": b"K\x01}b.",
    "an extension code": b"\x82\x01.",
}


@pytest.mark.parametrize("data", HOSTILE.values(), ids=HOSTILE)
def test_hostile_pickles_are_refused(data):
    with pytest.raises(DamagedError):
        loads(data)


def test_a_value_that_doubles_90_times_is_written_back_as_small_as_it_came():
    assert len(dumps(loads(b")" + b"2\x86" * 90 + b"."))) < 1000


@pytest.mark.parametrize(
    ("limit", "value", "words"),
    [
        ("MAX_PICKLE_BYTES", 99, "size"),
        ("MAX_PICKLE_OPCODES", 99, "opcodes"),
        ("MAX_PICKLE_SECONDS", -1, "time"),
    ],
)
def test_each_limit_is_named(monkeypatch, limit, value, words):
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(LimitError, match=f"{words}.* is past the limit of {value}"):
        loads(pickle.dumps(dict.fromkeys(range(100))))
