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


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("p1/01", "p2/01", "the policy chooses 'a'"),
        ("p1/01", "p1/02", "another time or context"),
        ('\\":60000', '\\":1000', "another model"),
        ("@", "@1", "when it was decided"),
    ],
    ids=["an arm", "a context", "a half-life", "a decision's time"],
)
def test_an_altered_log_of_a_learning_model_fails(server, shared_redis, name, old, new, words):
    api = server.api
    api.create(name, segment_by=["device"], uniform_share=1e-9, policy="POLICY_BAYES_UCB")
    made = [api.select(name, context={"device": device}) for device in ("phone", "desktop")]
    api.update(name, half_life={"seconds": 60})
    api.report_many(name, [(each, 1) for each in made])

    rewrite(shared_redis.client, f"banditd:{{{name}}}:log", lambda text: text.replace(old, new))
    done = banditd("verify", name, "--json", "--server", server.address, check=False)
    assert words in json.loads(done.stdout)["problem"]
