import json
import subprocess

from tests.support.redis_server import need


def test_grpcurl_can_create_select_reward_and_audit_by_reflection_alone(server, name):
    def call(method, **request):
        command = [need("grpcurl"), "-plaintext", "-d", json.dumps(request), server.address, method]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    experiment = {"name": name, "arms": [{"name": "a"}, {"name": "b"}], "reward_window": "60s"}
    call("banditd.v1.ExperimentService/CreateExperiment", experiment=experiment)
    decision = call("banditd.v1.BanditService/SelectArm", experiment=name)
    receipt = call(
        "banditd.v1.BanditService/ReportReward",
        experiment=name,
        decision_id=decision.get("decisionId") or decision["decision_id"],
        reward=0,
    )
    assert receipt["outcome"] == "OUTCOME_RECORDED"
    assert call("banditd.v1.ExperimentService/AuditRegret", name=name)["rounds"] == "1"
    assert call("grpc.health.v1.Health/Check") == {"status": "SERVING"}
