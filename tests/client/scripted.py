"""A stand-in for the service, for what the real one cannot be made to do or show.

It keeps every request. A test scripts it by replacing `select`, `reward`, `cancel` or `before`.
"""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from banditd.v1 import banditd_pb2 as pb
from banditd.v1 import banditd_pb2_grpc as pb_grpc


class Refusal(Exception):
    def __init__(self, code, reason, message="refused by the script"):
        self.error = pb.Error(code=grpc.StatusCode[code].value[0], reason=reason, message=message)


def refuse(code, reason, message="refused by the script"):
    def script(_):
        raise Refusal(code, reason, message)

    return script


def log_page(*events):
    """Each event is the one of its template."""
    zeros = [0] * len(events)
    own = {"times_ms": zeros, "rounds": zeros, "values": zeros, "decision_ids": [""] * len(events)}
    own["cursors"] = [event.get("cursor", "") for event in events]
    indexes = range(len(events))
    return pb.ExportLogResponse(columns={"templates": events, "template_indexes": indexes, **own})


class Scripted(pb_grpc.BanditServiceServicer, pb_grpc.ExperimentServiceServicer):
    def __init__(self, address="127.0.0.1:0"):
        self.requests = []
        self.tokens = []
        self.pages = []
        self.released = threading.Event()
        self._rounds = itertools.count(1)
        self._server = grpc.server(ThreadPoolExecutor(32), options=[("grpc.so_reuseport", 0)])
        pb_grpc.add_BanditServiceServicer_to_server(self, self._server)
        pb_grpc.add_ExperimentServiceServicer_to_server(self, self._server)
        self.address = f"127.0.0.1:{self._server.add_insecure_port(address)}"
        self._server.start()

    def stop(self):
        self.released.set()
        self._server.stop(None).wait()

    def rewards(self):
        """The values that came, alone or in batches."""
        items = (one for each in self.requests for one in getattr(each, "rewards", [each]))
        return [item.reward for item in items if isinstance(item, pb.ReportRewardRequest)]

    def hang(self, _=None):
        self.released.wait()

    def before(self, request):
        pass

    def select(self, request):
        number = next(self._rounds)
        return pb.SelectArmResponse(
            arm=request.unit or "a", decision_id=f"id{number}", round=number, reason="REASON_POLICY"
        )

    def reward(self, request):
        return pb.ReportRewardResponse(outcome="OUTCOME_RECORDED", mean=request.reward)

    def cancel(self, request):
        return pb.CancelDecisionResponse()

    def SelectArm(self, request, context):  # noqa: N802
        return self._answer(self.select, request, context)

    def ReportReward(self, request, context):  # noqa: N802
        return self._answer(self.reward, request, context)

    def Batch(self, request, context):  # noqa: N802
        if not (request.rewards or request.selects or request.cancels or request.tracks):
            return pb.BatchResponse()
        return self._answer(self._batch, request, context)

    def ListExperiments(self, request, context):  # noqa: N802
        return self.pages[int(request.page_token or 0)]

    def ExportLog(self, request, context):  # noqa: N802
        for page in self.pages:
            yield self._answer(lambda _, page=page: page, request, context)

    def _batch(self, request):
        return pb.BatchResponse(
            rewards=[_result(self.reward, one) for one in request.rewards],
            cancels=[_result(self.cancel, one) for one in request.cancels],
            selects=[_result(self.select, one) for one in request.selects],
        )

    def _answer(self, script, request, context):
        self.requests.append(request)
        self.tokens.append(dict(context.invocation_metadata()).get("authorization"))
        try:
            self.before(request)
            return script(request)
        except Refusal as refusal:
            error = refusal.error
            status = status_pb2.Status(code=error.code, message=error.message)
            status.details.add().Pack(error_details_pb2.ErrorInfo(reason=error.reason))
            return context.abort_with_status(rpc_status.to_status(status))


def _result(script, request):
    try:
        return {"response": script(request)}
    except Refusal as refusal:
        return {"error": refusal.error}
