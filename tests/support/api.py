"""The gRPC API with nothing in between: no retries, no batching, no fallback."""

from contextlib import contextmanager

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass
from google.rpc.error_details_pb2 import ErrorInfo
from grpc_status import rpc_status

from banditd.v1 import banditd_pb2 as pb
from banditd.v1 import banditd_pb2_grpc as stubs

METHODS = {
    m.name: m for service in pb.DESCRIPTOR.services_by_name.values() for m in service.methods
}
_OPTIONS = [
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 200),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
]


class Api:
    """`api.call("AddArm", name=...)` makes any unary call; the rest are shorthands."""

    def __init__(self, address, token=None, credentials=None):
        if credentials:
            self.channel = grpc.secure_channel(address, credentials, _OPTIONS)
        else:
            self.channel = grpc.insecure_channel(address, _OPTIONS)
        self.metadata = [("authorization", f"Bearer {token}")] if token else []
        self.stubs = vars(stubs.BanditServiceStub(self.channel)) | vars(
            stubs.ExperimentServiceStub(self.channel)
        )

    def call(self, method, timeout=30, **fields):
        request = GetMessageClass(METHODS[method].input_type)(**fields)
        return self.stubs[method](request, timeout=timeout, metadata=self.metadata)

    def start(self, method, timeout=30, **fields):
        """As `call`, but gives a future."""
        request = GetMessageClass(METHODS[method].input_type)(**fields)
        return self.stubs[method].future(request, timeout=timeout, metadata=self.metadata)

    def create(self, name, arms="ab", **fields):
        arms = [{"name": arm} if isinstance(arm, str) else arm for arm in arms]
        experiment = pb.Experiment(name=name, arms=arms, **fields)
        return self.call("CreateExperiment", experiment=experiment).experiment

    def get(self, name):
        return self.call("GetExperiment", name=name).experiment

    def update(self, name, etag="", **fields):
        experiment = pb.Experiment(name=name, etag=etag, **fields)
        mask = {"paths": list(fields)}
        return self.call("UpdateExperiment", experiment=experiment, update_mask=mask).experiment

    def select(self, name, **fields):
        return self.call("SelectArm", experiment=name, **fields)

    def report(self, name, decision, reward, **fields):
        fields |= {"decision_id": decision.decision_id, "reward": reward}
        return self.call("ReportReward", experiment=name, **fields)

    def cancel(self, name, decision=None, **fields):
        fields |= {"decision_id": decision.decision_id} if decision else {}
        return self.call("CancelDecision", experiment=name, **fields).cancelled

    def track(self, unit, event, value=None, **fields):
        """(experiment, metric) → what became of it."""
        reports = self.call("Track", unit=unit, event=event, value=value, **fields).reports
        return {(each.experiment, each.metric): each for each in reports}

    def link(self, unit, alias, *experiments):
        answer = self.call("LinkUnits", unit=unit, alias=alias, experiments=experiments)
        return answer.experiment_count

    def forget(self, unit):
        return self.call("ForgetUnit", unit=unit).experiments

    def rounds(self, name, *units):
        return list(self.call("LookUpUnits", name=name, units=units).rounds)

    def select_many(self, name, count, **fields):
        selects = [{"experiment": name, **fields}] * count
        return responses(self.call("Batch", selects=selects).selects)

    def report_many(self, name, pairs, **fields):
        rewards = [
            {"experiment": name, "decision_id": decision.decision_id, "reward": reward, **fields}
            for decision, reward in pairs
        ]
        return responses(self.call("Batch", rewards=rewards).rewards)

    def audit(self, name, **fields):
        return self.call("AuditRegret", name=name, **fields)

    def checkpoint(self, name):
        """The counts at which the retained log starts, without reading the rest of it."""
        return next(self.call("ExportLog", name=name)).events[0].checkpoint

    def export(self, name, **fields):
        messages = self.call("ExportLog", name=name, **fields)
        return [event for message in messages for event in message.events]

    def totals(self, name):
        """Arm → (pulls, observations, reward sum)."""
        arms = self.export(name)[-1].totals.arms
        return {arm.name: (arm.pulls, arm.observations, arm.reward_sum) for arm in arms}

    def close(self):
        self.channel.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def responses(results):
    failed = [result.error for result in results if result.HasField("error")]
    assert not failed, failed[0]
    return [result.response for result in results]


def reason_of(error):
    info = ErrorInfo()
    rpc_status.from_call(error).details[0].Unpack(info)
    return info.reason


@contextmanager
def refused(code, *words, reason=None):
    """The block must fail with this status, and a message that has these words."""
    with pytest.raises(grpc.RpcError) as caught:
        yield
    error = caught.value
    assert error.code().name == code, error.details()
    assert all(word in error.details() for word in words), error.details()
    assert reason is None or reason_of(error) == reason
