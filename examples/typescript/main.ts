// Calls banditd over HTTP with a client generated from the proto file. It needs only `fetch`, so
// the same transport works in a browser and in an edge function.
import { Code, ConnectError, createClient } from "@connectrpc/connect";
import { createConnectTransport } from "@connectrpc/connect-web";
import { BanditService, ExperimentService, Outcome, Policy } from "./gen/banditd/v1/banditd_pb.js";
import { ErrorInfoSchema } from "./gen/error_info_pb.js";

const transport = createConnectTransport({
  baseUrl: process.env.BANDITD_URL ?? "http://localhost:8080",
  useBinaryFormat: process.argv.includes("--binary"),
  defaultTimeoutMs: 5000,
  interceptors: [
    (next) => (request) => {
      const token = process.env.BANDITD_TOKEN;
      if (token) request.header.set("authorization", `Bearer ${token}`);
      return next(request);
    },
  ],
});
const bandit = createClient(BanditService, transport);
const experiments = createClient(ExperimentService, transport);

const name = "typescript-example";
await experiments.createExperiment({
  experiment: { name, arms: [{ name: "blue" }, { name: "green" }], policy: Policy.THOMPSON },
});

const { arm, decisionId } = await bandit.selectArm({ experiment: name });
const { outcome } = await bandit.reportReward({
  experiment: name,
  target: { case: "decisionId", value: decisionId },
  reward: 1,
});
console.log(`${arm}: ${Outcome[outcome]}`);
console.log((await experiments.auditRegret({ name }, { timeoutMs: 30_000 })).verdict);

try {
  await bandit.selectArm({ experiment: "typo" });
} catch (caught) {
  const error = ConnectError.from(caught);
  const [info] = error.findDetails(ErrorInfoSchema);
  console.log(`${Code[error.code]}, ${info?.reason}: ${error.rawMessage}`);
}
