import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from banditd import (
    AccessDenied,
    Arm,
    BanditError,
    Conflict,
    DeadlineExceeded,
    InvalidArgument,
    NotFound,
    Overloaded,
    Selection,
    Unavailable,
)
from tests.client.scripted import Refusal, log_page, refuse
from tests.support.waiting import wait_for

ERRORS = [
    (InvalidArgument, "INVALID_ARGUMENT", "REQUEST_ID_REUSED"),
    (NotFound, "NOT_FOUND", "EXPERIMENT_NOT_FOUND"),
    (Conflict, "FAILED_PRECONDITION", "WRONG_STATE"),
    (AccessDenied, "PERMISSION_DENIED", "ROLE_FORBIDDEN"),
    (Overloaded, "RESOURCE_EXHAUSTED", "STORE_FULL"),
    (BanditError, "DATA_LOSS", "STATE_DAMAGED"),
    (BanditError, "INTERNAL", "A_NEW_REASON"),
]


@pytest.mark.parametrize(("kind", "code", "reason"), ERRORS)
def test_a_refusal_is_typed_and_not_retried(connect, scripted, kind, code, reason):
    scripted.select = refuse(code, reason, "Change this.")
    with pytest.raises(BanditError) as caught:
        connect(scripted.address).select("e", request_id="mine")
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert (type(error), error.code, error.reason) == (kind, code, reason)
        assert str(error) == "Change this."
    assert len(scripted.requests) == 1


@pytest.mark.parametrize(("code", "reason"), [error[1:] for error in ERRORS[1:]])
def test_the_fallback_stands_in_for_all_but_a_bad_argument(connect, scripted, code, reason):
    client = connect(scripted.address)
    scripted.select = refuse(code, reason)
    decision = client.select("e", fallback=Arm("blue", "#00f"))
    assert (decision.arm, decision.payload, decision.error) == ("blue", "#00f", reason)
    assert decision.is_fallback

    scripted.select = refuse("INVALID_ARGUMENT", "INVALID_FIELD")
    with pytest.raises(InvalidArgument):
        client.select("e", fallback="blue")
    assert client.counters.fallbacks == 1


def test_a_retry_repeats_the_request_id_and_the_next_call_has_another(connect, scripted):
    def fail_twice(_):
        if len(scripted.requests) <= 2:
            raise Refusal("UNAVAILABLE", "STORE_UNAVAILABLE")

    scripted.before = fail_twice
    client = connect(scripted.address)
    client.select("e")
    client.select("e")
    first, second, third, following = scripted.requests
    assert first == second == third
    assert "" != first.request_id != following.request_id
    assert client.counters.retries == 2


def test_a_batch_is_resent_unchanged_and_keeps_what_was_answered(connect, scripted):
    answer = scripted.select

    def select(request):
        if request.unit == "never" or (request.unit == "later" and len(scripted.requests) == 1):
            raise Refusal("UNAVAILABLE", "STORE_UNAVAILABLE")
        return answer(request)

    scripted.select = select
    selections = [Selection("e", unit=unit) for unit in ("now", "later", "never")]
    now, later, never = connect(scripted.address).select_many(selections)
    assert (now.round, later.arm, never.reason) == (1, "later", "STORE_UNAVAILABLE")
    first, *repeats = scripted.requests
    assert all(repeat == first for repeat in repeats)
    assert first.request_id
    assert not any(item.request_id for item in first.selects)


def test_a_cancelled_call_is_tried_again_only_until_that_shows_overload(connect, scripted):
    """gRPC cancels alike the calls that it sheds, and those still unread when a replica stops."""
    scripted.before = refuse("CANCELLED", "")
    client = connect(scripted.address)

    def attempts():
        scripted.requests.clear()
        with pytest.raises(Overloaded) as caught:
            client.select("e")
        assert caught.value.reason == "OVERLOADED"
        return len(scripted.requests)

    assert attempts() >= 2
    wait_for(lambda: attempts() == 1)


def test_many_items_stop_at_the_first_batch_without_an_answer(connect, scripted):
    scripted.before = refuse("RESOURCE_EXHAUSTED", "OVERLOADED")
    results = connect(scripted.address).select_many(["e"] * 1000)
    assert [type(result) for result in results] == [Overloaded] * 1000
    assert len(scripted.requests) == 1


def test_a_failing_experiment_is_spared_and_the_others_are_not(connect, scripted):
    answer, overloaded = scripted.select, refuse("RESOURCE_EXHAUSTED", "OVERLOADED")
    scripted.select = lambda request: (overloaded if request.experiment == "hot" else answer)(
        request
    )
    client = connect(scripted.address)
    assert {client.select("hot", fallback="a").error for _ in range(100)} == {"OVERLOADED"}
    assert len(scripted.requests) < 10
    assert not client.select("calm", fallback="a").is_fallback

    scripted.select = answer
    assert not client.select("hot").is_fallback
    assert not client.select("hot", fallback="a").is_fallback


def test_a_hasty_caller_costs_no_one_else_an_answer(connect, scripted):
    client = connect(scripted.address)
    scripted.before = scripted.hang
    for _ in range(5):
        assert client.select("e", fallback="a", timeout=0.02).error == "DEADLINE_EXCEEDED"
    scripted.released.set()
    assert not client.select("e", fallback="a").is_fallback


def test_fallbacks_are_logged_rarely_and_on_one_line(connect, scripted, caplog):
    scripted.select = refuse("NOT_FOUND", "EXPERIMENT_NOT_FOUND", "No\nsuch %s")
    client = connect(scripted.address)
    for number in range(50):
        client.select(f"forged\nline %d {number}", fallback="a")
    (line,) = wait_for(lambda: caplog.messages)
    assert "EXPERIMENT_NOT_FOUND" in line
    assert line.isprintable()
    assert client.counters.fallbacks == 50


def test_reporting_on_a_fallback_sends_nothing(connect, scripted):
    scripted.select = refuse("NOT_FOUND", "EXPERIMENT_NOT_FOUND")
    client = connect(scripted.address)
    decision = client.select("e", fallback="a")
    receipts = [client.report(decision, 1), client.report(decision.id, 1)]
    receipts += client.report_many([(decision, 1)])
    client.report_later(decision.id, 1)
    assert client.flush()
    assert [receipt.outcome for receipt in receipts] == ["ignored"] * 3
    assert len(scripted.requests) == 1


def test_the_token_is_read_for_each_call_and_never_quoted(connect, scripted):
    tokens = ["old", "new\n", "sec\0ret"]
    client = connect(scripted.address, token=lambda: tokens.pop(0))
    client.select("e")
    client.select("e")
    assert scripted.tokens == ["Bearer old", "Bearer new"]
    with pytest.raises(AccessDenied, match=r"^The token must be a string of printable ASCII\.$"):
        client.select("e")
    assert client.select("e", fallback="a").error == "TOKEN_INVALID"


def test_a_closed_client_raises_its_own_error_or_falls_back(connect, scripted):
    client = connect(scripted.address)
    client.select("e")
    client.close()
    for call in (client.select, client.get, lambda name: list(client.export(name))):
        with pytest.raises(BanditError, match="closed"):
            call("e")
    assert client.select("e", fallback="a").error == "CLIENT_CLOSED"
    assert client.select_many(["e"])[0].reason == "CLIENT_CLOSED"
    client.report_later("e~id", 1)
    assert client.counters.rewards_dropped == 1


def test_an_export_that_stalls_or_breaks_raises_after_what_it_had(connect, scripted):
    def from_the_second_page(script):
        scripted.requests.clear()
        scripted.before = lambda request: len(scripted.requests) == 2 and script(request)

    scripted.pages = [log_page({"cursor": cursor}) for cursor in "12"]
    client = connect(scripted.address)
    breaks = refuse("UNAVAILABLE", "STORE_UNAVAILABLE")
    for script, kind in ((breaks, Unavailable), (scripted.hang, DeadlineExceeded)):
        from_the_second_page(script)
        events = client.export("e", timeout=0.5)
        assert next(events).cursor == "1"
        with pytest.raises(kind):
            next(events)


def test_a_replaced_connection_finishes_its_calls_and_then_ends(connect, scripted):
    def connections():
        gc.collect()
        mine = psutil.Process().net_connections()
        return sum(
            f"{one.raddr.ip}:{one.raddr.port}".endswith(scripted.address)
            for one in mine
            if one.raddr
        )

    client = connect(scripted.address)
    scripted.before = scripted.hang
    with ThreadPoolExecutor() as threads:
        patient = threads.submit(client.select, "e", unit="patient")
        try:
            wait_for(lambda: scripted.requests)
            assert client.select("e", fallback="a", timeout=0.05).is_fallback
            wait_for(lambda: connections() == 2, timeout=10)
        finally:
            scripted.released.set()
        assert patient.result().arm == "patient"
    wait_for(lambda: connections() == 1, timeout=10)
