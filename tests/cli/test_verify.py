import json

import pytest

from tests.support.server import banditd


def rewrite(client, key, alter):
    """Writes the log anew, with each entry's text passed through `alter`."""
    entries = client.xrange(key)
    pipeline = client.pipeline().delete(key)
    for position, fields in entries:
        if text := alter(fields["e"]):
            pipeline.xadd(key, {"e": text}, position)
    pipeline.execute()


@pytest.mark.parametrize(
    ("alter", "round_", "words"),
    [
        (lambda text: text.replace(" p1 p2 p3", " p1 p3 p2"), 2, "the policy chooses 'b'"),
        (lambda text: text.replace(" 2,2,1", " 2,2,0"), 4, "the policy chooses 'a'"),
        (lambda text: text.replace(" 3,3,0", " 2,2,0"), 2, "rewarded twice"),
        (lambda text: "" if text.endswith("0,3 p2") else text, 4, "missing"),
        (lambda text: "" if text.startswith("d") and text.count(" ") == 7 else text, 5, "4 rounds"),
    ],
    ids=[
        "a decision swapped",
        "a reward changed",
        "a reward repeated",
        "a decision removed",
        "the end cut off",
    ],
)
def test_an_altered_log_fails_at_the_first_round_that_differs(
    run, server, shared_redis, name, alter, round_, words
):
    api = server.api
    api.create(name, "abc")
    api.report_many(name, [(d, d.arm == "b") for d in api.select_many(name, 3)])
    api.select(name)
    api.select_many(name, 5)
    assert "rounds 1 to 9 and 3 rewards add up" in run("verify", name)

    rewrite(shared_redis.client, f"banditd:{{{name}}}:log", alter)
    done = banditd("verify", name, "--json", "--server", server.address, check=False)
    result = json.loads(done.stdout)
    assert (done.returncode, result["ok"], result["round"]) == (1, False, round_)
    assert words in result["problem"]
