import asyncio
import gzip
import tracemalloc

import pytest

import inference_engine as ie
from inference_engine.service.bodies import Bodies

LIMIT = 32 << 20


def read(bodies, *pieces):
    messages = [{"type": "http.request", "body": each, "more_body": True} for each in pieces]
    messages[-1]["more_body"] = False

    async def receive():
        return messages.pop(0)

    return asyncio.run(bodies.read({b"content-encoding": b"gzip"}, receive, LIMIT))


@pytest.mark.parametrize("cut", [0, 5, 100, -8, -1])
def test_a_compressed_body_may_arrive_in_any_pieces(cut):
    data = bytes(range(256)) * 20_000
    packed = gzip.compress(data)
    assert read(Bodies(), packed[:cut], packed[cut:]) == data


def test_a_compressed_body_is_refused_before_it_is_inflated_when_there_is_no_room():
    bodies, packed = Bodies(), gzip.compress(bytes(LIMIT))
    bodies.hold(4 * LIMIT, LIMIT)
    tracemalloc.start()
    try:
        with pytest.raises(ie.InferenceError, match="too many large"):
            read(bodies, packed)
        assert tracemalloc.get_traced_memory()[1] < LIMIT // 4
    finally:
        tracemalloc.stop()
    bodies.release(LIMIT)
    assert len(read(bodies, packed)) == LIMIT
