import os
import random
import sys
from collections import defaultdict, deque

import msgpack
import pytest

from actors._transport import ring, transfers
from actors._transport import session as _session
from actors._transport.messages import CALL_REQUEST, CANCEL, ProtocolError
from actors._transport.session import CHUNK_SIZE, MAX_FRAME_SIZE, LinkSession
from actors._values.payloads import MultipartPayload


def call(id, lane, payload):
    return [CALL_REQUEST, id, lane, payload]


def take(session, frame, max_size=2**30):
    return session.receive(frame, max_size)


def step(sender, receiver):
    """Pass one frame, and acknowledge it."""
    frame = sender.next_frame()
    assert len(frame) <= MAX_FRAME_SIZE
    messages = take(receiver, frame)
    take(sender, receiver.next_frame())
    return messages


def deliver(sender, receiver):
    messages = []
    while sender.has_frame:
        messages += step(sender, receiver)
    return messages


class End:
    def __init__(self):
        self.session = LinkSession()
        self.in_flight = deque()
        self.sent = defaultdict(list)
        self.arrived = defaultdict(list)

    def write(self):
        if self.session.has_frame:
            self.in_flight.append(self.session.next_frame())

    def arrive_at(self, other):
        if self.in_flight:
            for message in take(other.session, self.in_flight.popleft()):
                self.arrived[message[2]].append(message)


needs_memfd = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares memory")


def make_payload(rng):
    if rng.random() < 0.2:
        buffers = [rng.randbytes(rng.choice([1, 40, 300])) for _ in range(rng.randint(1, 3))]
        return MultipartPayload(b"head", [memoryview(each) if each[0] % 2 else each for each in buffers])
    return rng.randbytes(rng.choice([0, 5, 32, 33, 64, 200]))


def contents(messages):
    return [(*message, getattr(message[-1], "buffers", None)) for message in messages]


@pytest.mark.parametrize("may_share", [False, pytest.param(True, marks=needs_memfd)])
def test_cuts_lose_repeat_and_reorder_nothing(monkeypatch, may_share):
    monkeypatch.setattr(_session, "CHUNK_SIZE", 32)
    monkeypatch.setattr(transfers, "CHUNK_SIZE", 32)
    monkeypatch.setattr(transfers, "_WORTH_SHARING_BYTES", 8)
    monkeypatch.setattr(transfers, "_SHARED_CHUNK_SIZE", 70)
    monkeypatch.setattr(ring, "RING_BYTES", 256)
    monkeypatch.setattr(_session, "_ACKNOWLEDGE_AFTER_BYTES", 128)
    monkeypatch.setattr(_session, "_MAX_UNACKNOWLEDGED_BYTES", 512)
    for seed in range(100):
        rng = random.Random(seed)
        ends = End(), End()
        for each in ends:
            each.session.rewind(may_share=may_share)
        for id in range(400):
            end, other = rng.sample(ends, 2)
            lane, chance = rng.choice("abcdefg"), rng.random()
            if chance < 0.25:
                message = call(id, lane, make_payload(rng))
                end.sent[lane].append(message)
                end.session.put(message, lane)
            elif chance < 0.3 and end.sent[lane]:
                message = rng.choice(end.sent[lane][-3:])
                if end.session.withdraw(message[1], lane):
                    end.sent[lane].remove(message)
            elif chance < 0.34:
                for each in ends:
                    each.in_flight.clear()
                    each.session.rewind(may_share=may_share)
            elif chance < 0.4:
                end.session.request_heartbeat()
            elif chance < 0.7:
                end.write()
            else:
                end.arrive_at(other)
        while any(end.in_flight or not end.session.delivered for end in ends):
            for end, other in ends, ends[::-1]:
                while end.in_flight:
                    end.arrive_at(other)
            for end, other in ends, ends[::-1]:
                end.session.request_heartbeat()
                end.write()
                end.arrive_at(other)
        for end in ends:
            for lane in "abcdefg":
                assert contents(end.arrived[lane]) == contents(end.sent[lane]), seed
            end.session.close()


def sharing_pair(receiver_may_share=True):
    sender, receiver = LinkSession(), LinkSession()
    sender.rewind(may_share=True)
    receiver.rewind(may_share=receiver_may_share)
    return sender, receiver


def bytes_in_frames(sender, receiver, payload):
    sender.put(message := call(1, "a", payload), "a")
    size, arrived = 0, []
    while sender.has_frame:
        size += len(frame := sender.next_frame())
        arrived += take(receiver, frame)
        take(sender, receiver.next_frame())
    assert arrived == [message]
    return size


def ring_files():
    paths = (f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd"))
    return [path for path in paths if os.path.exists(path) and "trio-actors-ring" in os.readlink(path)]


@needs_memfd
def test_shared_memory_is_bounded_private_and_given_back():
    sender, receiver = sharing_pair()
    payload = os.urandom(3 * ring.RING_BYTES + 5)
    assert bytes_in_frames(sender, receiver, payload) < 2 * CHUNK_SIZE
    status = os.stat(ring_files()[0])
    assert (status.st_size, status.st_mode & 0o777) == (ring.RING_BYTES, 0o600)
    assert status.st_blocks
    for _ in range(5):
        sender.request_heartbeat()
    assert not os.stat(ring_files()[0]).st_blocks
    assert bytes_in_frames(sender, receiver, payload) < 1000
    sender.close()
    receiver.close()
    assert not ring_files()


@needs_memfd
def test_a_message_that_waited_for_the_first_connection_is_shared_too():
    sender, receiver = LinkSession(), LinkSession()
    sender.put(message := call(1, "a", bytes(10 * CHUNK_SIZE)), "a")
    for each in sender, receiver:
        each.rewind(may_share=True)
    assert step(sender, receiver) == []
    assert len(frame := sender.next_frame()) < 1000
    assert take(receiver, frame) + deliver(sender, receiver) == [message]
    sender.close()
    receiver.close()


@needs_memfd
def test_a_peer_that_cannot_share_gets_chunks():
    sender, receiver = sharing_pair(receiver_may_share=False)
    assert bytes_in_frames(sender, receiver, bytes(10 * CHUNK_SIZE)) > 10 * CHUNK_SIZE
    assert not ring_files()


@needs_memfd
def test_only_the_offered_memory_is_opened(tmp_path):
    writer = ring.RingWriter.create()
    pid, fd, nonce = writer.offer
    assert ring.RingReader.open(pid, fd, bytes(16)) is None
    with open(tmp_path / "lookalike", "wb+") as file:
        file.write(nonce + bytes(ring.RING_BYTES))
        file.flush()
        assert ring.RingReader.open(pid, file.fileno(), nonce) is None
    ring.RingReader.open(pid, fd, nonce).close()
    writer.close()


def test_waiting_messages_share_a_frame():
    sender = LinkSession()
    for id in range(100):
        sender.put(call(id, "a", b""), "a")
    assert len(step(sender, LinkSession())) == 100


def test_large_message_is_overtaken_by_other_lanes_but_not_by_its_own():
    sender, receiver = LinkSession(), LinkSession()
    messages = [call(1, "a", bytes(10 * CHUNK_SIZE)), call(2, "a", b""), call(3, "b", b"")]
    sender.put(messages[0], "a")
    assert step(sender, receiver) == []
    sender.put(messages[1], "a")
    sender.put(messages[2], "b")
    sender.put([CANCEL, 9], None)
    assert step(sender, receiver) == [messages[2], [CANCEL, 9]]
    assert deliver(sender, receiver) == messages[:2]


@pytest.mark.parametrize("busy_lanes", [1, 4])
def test_lanes_that_never_empty_starve_no_other(busy_lanes):
    sender, receiver = LinkSession(), LinkSession()
    medium = bytes(CHUNK_SIZE + 1)
    for lane in list(range(busy_lanes)) * 100:
        sender.put(call(0, lane, medium), lane)
    sender.put(call(1, "huge", bytes(5 * CHUNK_SIZE)), "huge")
    assert "huge" in [message[2] for _ in range(40) for message in step(sender, receiver)]


def test_chunks_wait_for_acknowledgement():
    sender = LinkSession()
    sender.put(call(1, "a", bytes(100 * CHUNK_SIZE)), "a")
    sent = 0
    while sender.has_frame:
        sent += len(sender.next_frame())
    assert sent < 5 * 1024**2


def test_withdrawing_a_half_sent_message_frees_both_ends():
    sender, receiver = LinkSession(), LinkSession()
    for id in range(10):
        sender.put(call(id, "a", bytes(3 * CHUNK_SIZE)), "a")
        assert step(sender, receiver) == []
        assert sender.withdraw(id, "a")
    sender.put(small := call(10, "a", b""), "a")
    assert not sender.withdraw(10, "a")
    assert deliver(sender, receiver) == [small]
    assert sender.delivered


def test_message_over_the_limit_is_refused_before_it_is_whole():
    sender, receiver = LinkSession(), LinkSession()
    sender.put(call(1, "a", bytes(10 * CHUNK_SIZE)), "a")
    with pytest.raises(ProtocolError, match="over the limit"):
        take(receiver, sender.next_frame(), CHUNK_SIZE)


@pytest.mark.parametrize("frame", [[2, 0, [[CANCEL, 1]]], [0, 1, []]])
def test_frame_out_of_sequence_is_refused(frame):
    with pytest.raises(ProtocolError):
        take(LinkSession(), msgpack.packb(frame))
