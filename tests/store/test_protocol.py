"""The scripts' text formats, with no server: Python's side alone, and Lua's against it."""

import base64
from hashlib import blake2b

import pytest
from fakeredis import FakeRedis

from banditd_service.domain import errors
from banditd_service.domain.history import Bucket
from banditd_service.domain.traffic import Outcome, Reason, Receipt, Report, Select
from banditd_service.store import lua, protocol, records
from banditd_service.store.ids import Signer
from tests.stats.snapshots import experiment

SECRET = bytes(32)
SIGNER = Signer(SECRET)
EXPERIMENT = experiment(4, reward_min=-1)


def decisions(answer):
    return protocol.read_decisions(EXPERIMENT, SIGNER, answer)


def reward_item(**fields):
    return protocol.reward_item(EXPERIMENT, SIGNER, Report(**fields))


def test_each_kind_of_selection_has_its_item_and_no_item_holds_a_users_text():
    selects = Select(), Select(force_arm="a2", unit="u"), Select(unit="a b=c\n")
    anyone, forced, unit = (protocol.select_item(EXPERIMENT, SIGNER, each) for each in selects)
    assert (anyone, forced, unit) == ("-", "!3", "@" + SIGNER.digest("a b=c\n"))
    assert not set(unit) & set(" =\n")


def test_each_token_gives_its_reason_round_and_propensity():
    read = decisions("1000,7,10 0.5,4 p1 x b2 u3 s900,6,4,2,1 P4 U1 f2 h1 c3")
    assert read.pop(1) is None
    assert [(d.arm.name, d.round, d.reason, d.propensity) for d in read] == [
        ("a0", 11, Reason.POLICY, 0.625),
        ("a1", 12, Reason.UNIFORM, 0.625),
        ("a2", 13, Reason.UNIFORM, 0.125),
        ("a1", 4, Reason.STICKY, None),
        ("a3", 14, Reason.POLICY, None),
        ("a0", 15, Reason.UNIFORM, None),
        ("a1", 0, Reason.FORCED, None),
        ("a0", 0, Reason.PAUSED, None),
        ("a2", 0, Reason.CONCLUDED, None),
    ]


def test_a_decisions_id_comes_back_as_its_item_with_every_digit_of_the_reward():
    pull, sticky, forced = decisions("1000,7,10 0.5,4 b2 s900,6,4,2,0 f3")
    assert reward_item(decision_id=pull.id, reward=0.1 + 0.2) == f"#1000,7,11,2,1={0.1 + 0.2!r}"
    assert reward_item(decision_id=f"test~{sticky.id}", reward=-1.0) == "#900,6,4,2,0=-1"
    assert reward_item(decision_id=forced.id, reward=1.0) == "!3=1"


@pytest.mark.parametrize("length", [24, 30])
def test_an_id_in_a_later_layout_is_refused_rather_than_misread(length):
    body = b"\x02" + bytes(length - 1)
    mac = blake2b(body, key=SECRET, digest_size=12, person=b"decision").digest()
    with pytest.raises(errors.FormatTooNew):
        reward_item(decision_id=base64.urlsafe_b64encode(body + mac).decode(), reward=1.0)
    with pytest.raises(errors.DecisionNotFound):
        reward_item(decision_id=base64.urlsafe_b64encode(body + mac[::-1]).decode(), reward=1.0)


def test_each_receipt_gives_its_outcome():
    *receipts, lost, refused = protocol.read_receipts(
        EXPERIMENT, "r R1,3,0.5 D2,1,-1 L3,0,0 I4,2,1e-05 I n x"
    )
    assert receipts == [
        Receipt(Outcome.RECORDED, "a0", 3, 0.5),
        Receipt(Outcome.DUPLICATE, "a1", 1, -1),
        Receipt(Outcome.LATE, "a2", 0, 0),
        Receipt(Outcome.IGNORED, "a3", 2, 1e-5),
        Receipt(Outcome.IGNORED, "", 0, 0),
    ]
    assert (type(lost), refused) == (errors.DecisionNotFound, None)


def in_lua(expression):
    """Evaluates an expression with the Lua module as `protocol`."""
    code = f"local protocol, format = require('protocol'), string.format return {expression}"
    return FakeRedis(decode_responses=True).eval(lua.link("test.lua", code).source, 0)


def read_in_lua(pattern, text):
    return in_lua(f"{{protocol.read('part', protocol.READ_{pattern}, '{text}')}}")


def test_python_reads_what_lua_writes_to_the_last_digit():
    big, fraction = 10**15 - 1, -1.2345678901234567e-300
    record = in_lua(f"format(protocol.RECORD, 1, {big}, 2, {fraction!r})")
    assert len(record) == in_lua("protocol.RECORD_BYTES")
    assert records.read_counts(record * 2).tolist() == [[1, big, 2, fraction]] * 2
    cell = in_lua(f"format(protocol.CELL_NAME, {big}, 2, 1)")
    cell += " " + in_lua(f"format(protocol.CELL, 3, 2, {fraction!r}, 4)")
    assert records.read_cells(cell).tolist() == [[big, 2, 1, 3, 2, fraction, 4]]
    assert records.read_mark(in_lua(f"format(protocol.MARK, 5, {big}, 6)")) == (5, (big, 6), "")
    bucket = in_lua(f"format(protocol.BUCKET, {big}, 1, 2, 3)")
    assert records.read_buckets([bucket]) == (Bucket(big, 1, 2, 3),)
    assert records.bucket_member(Bucket(big, 1, 2, 3)) == bucket
    receipt = in_lua(f"protocol.LATE .. 2 .. format(protocol.RECEIPT, {big}, {fraction!r})")
    assert protocol.read_receipts(EXPERIMENT, f"r {receipt}") == [
        Receipt(Outcome.LATE, "a1", big, fraction)
    ]


@pytest.mark.parametrize("total", [0, -0.5, 1e30, -1.5e-300])
def test_lua_reads_back_any_cell_that_it_writes(total):
    cell = in_lua(f"format(protocol.CELL, 3, 2, {total!r}, {total**2!r})")
    read = read_in_lua("CELL", cell)
    assert list(map(float, read)) == [3, 2, total, total**2]


def test_lua_reads_what_python_sends():
    (pull,) = decisions("1000,7,10 0.5,4 b2")
    item = reward_item(decision_id=pull.id, reward=0.25)
    _, target, reward, *_ = read_in_lua("REWARD_ITEM", item)
    assert read_in_lua("DECISION", target) == ["1000,7", "1000", "11,2,", "11", "2", "1", ""]
    assert reward == "0.25"
    words = in_lua("{protocol.ANYONE, protocol.REFUSED, protocol.REUSED, protocol.UNIT}")
    assert words == [
        protocol.ANYONE,
        protocol.REFUSED,
        protocol.REUSED,
        reward_item(unit="u", reward=1)[0],
    ]
