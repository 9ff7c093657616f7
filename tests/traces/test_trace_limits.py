"""A trace past a limit is refused after little work, and one within the limits is read whole."""

import gzip
import json
import random
import zlib
from pathlib import Path

import pytest
from support import some

from trainspeed.errors import UsageError
from trainspeed.traces import json_stream
from trainspeed.traces.columns import read_trace

MB = 2**20
OPENING = b'{"traceEvents": ['
PER_MB = 4096


def operators():
    """A megabyte of events that compress as real ones do."""
    draw = random.Random(0).randrange
    events = (
        {"ph": "X", "cat": "cpu_op", "name": "aten::mm", "ts": 10**9 + draw(10**6), "dur": draw(99)}
        for _ in range(PER_MB)
    )
    return b"".join(json.dumps(event).ljust(255).encode() + b"," for event in events)


def one_member(*pieces):
    """Of (text, repeats). Its checksum is right up to 2 GiB, past which it is never reached."""
    packed, size, checksum = [gzip.compress(b"")[:10]], 0, 0
    for text, repeats in pieces:
        packer = zlib.compressobj(wbits=-15)
        packed.append((packer.compress(text) + packer.flush(zlib.Z_FULL_FLUSH)) * repeats)
        size += len(text) * repeats
        for _ in range(repeats if size < 2**31 else 0):
            checksum = zlib.crc32(text, checksum)
    trailer = checksum.to_bytes(4, "little") + (size % 2**32).to_bytes(4, "little")
    return b"".join(packed) + b"\x03\x00" + trailer


@pytest.fixture
def parsed(monkeypatch):
    """The length of each text that is handed to the JSON decoder."""
    lengths, decode = [], json_stream.EventStream._decode

    def counting(self, text):
        lengths.append(len(text))
        return decode(self, text)

    monkeypatch.setattr(json_stream.EventStream, "_decode", counting)
    return lengths


def read(content, limit_mb):
    Path("trace.json.gz").write_bytes(content)
    return read_trace(Path("trace.json.gz"), limit_mb)


TOO_LARGE = {
    "a little": lambda real: one_member((OPENING, 1), (real, 210)),
    "whose stated size has wrapped": lambda real: one_member((OPENING, 1), (real, 4096 + 150)),
    "in many members": lambda real: gzip.compress(OPENING) + gzip.compress(real) * 210,
    "cut off": lambda real: one_member((OPENING, 1), (real, 230))[:-1000],
    "behind a real start": lambda real: one_member((OPENING, 1), (real, 12), (b" " * MB, 4096)),
}


@pytest.mark.parametrize("how", TOO_LARGE)
def test_a_gzip_past_the_limit_is_refused_after_a_sample(parsed, how):
    with pytest.raises(UsageError, match="larger than 200 MB"):
        read(TOO_LARGE[how](operators()), 200)
    assert sum(parsed) < 14 * MB


@pytest.mark.parametrize(
    ("real_mb", "filler", "cause"),
    some(
        [
            (0, b"{},", "holds no PyTorch operator"),
            (2, b"{},", "too many events"),
            (0, b'{"ph":"X","cat":"cpu_op","name":"aten::mm","ts":1,"dur":1},', "too many events"),
        ],
        3,
    ),
)
def test_a_flood_of_small_events_is_refused_after_a_sample(parsed, real_mb, filler, cause):
    """Half a billion of the smallest, within the limit on size."""
    flood = filler * (3_000_000 // len(filler)), 500
    with pytest.raises(UsageError, match=cause):
        read(one_member((OPENING, 1), (operators(), real_mb), flood), 2000)
    assert sum(parsed) < 14 * MB


@pytest.mark.slow
@pytest.mark.parametrize(("start", "filler"), [(b'{"a":[', b"{},"), (b"", b"}"), (b"", b'{"a":')])
def test_an_event_without_end_is_not_tried_again_and_again(parsed, start, filler):
    with pytest.raises(UsageError, match="cut off"):
        read(one_member((OPENING + start, 1), (filler * (MB // len(filler)), 100)), 2000)
    assert sum(parsed) < 600 * MB  # 100 MB at each doubling, from 1 to 16 MB


def test_a_gzip_of_empty_members_is_refused():
    with pytest.raises(UsageError, match="cut off before its first operator"):
        read(gzip.compress(OPENING) + gzip.compress(b"") * 20_000, 2000)


WITHIN = {
    "in one member": lambda real: one_member((OPENING, 1), (real, 18), (b"{}]}", 1)),
    "in many, padded": lambda real: (
        gzip.compress(OPENING) + gzip.compress(real) * 18 + gzip.compress(b"{}]}") + bytes(512)
    ),
    "whose start packs far better": lambda real: one_member(
        (OPENING, 1), (b'{"ph": "M"},'.ljust(MB), 10), (real, 18), (b"{}]}", 1)
    ),
}


@pytest.mark.parametrize("how", WITHIN)
def test_a_gzip_within_the_limit_is_read_whole(how):
    trace = read(WITHIN[how](operators()), 30)
    assert (len(trace.events), trace.cut_off) == (18 * PER_MB, False)


def test_an_ordinary_gzip_is_unpacked_once(monkeypatch):
    members, begin = [], gzip.open
    monkeypatch.setattr(gzip, "open", lambda file: members.append(file) or begin(file))
    read(WITHIN["in one member"](operators()), 2000)
    assert len(members) == 1
