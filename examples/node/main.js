// Creates an experiment, selects an arm and rewards it, with nothing but the proto file.
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const proto = fileURLToPath(new URL("../../proto/banditd/v1/banditd.proto", import.meta.url));
const definition = protoLoader.loadSync(proto, { enums: String, longs: Number, defaults: true });
const { BanditService, ExperimentService } = grpc.loadPackageDefinition(definition).banditd.v1;

const server = process.env.BANDITD_SERVER ?? "localhost:50051";
const bandit = new BanditService(server, grpc.credentials.createInsecure());
const experiments = new ExperimentService(server, grpc.credentials.createInsecure());

function call(client, method, request) {
  return promisify(client[method]).call(client, request, { deadline: Date.now() + 5000 });
}

const name = "node-example";
await call(experiments, "createExperiment", {
  experiment: { name, arms: [{ name: "blue" }, { name: "green" }], policy: "POLICY_THOMPSON" },
});

const decision = await call(bandit, "selectArm", { experiment: name, unit: "user-42" });
console.log(`arm: ${decision.arm}`);

const receipt = await call(bandit, "reportReward", {
  experiment: name,
  decisionId: decision.decisionId,
  reward: 1,
});
console.log(`outcome: ${receipt.outcome}`);

const audit = await call(experiments, "auditRegret", { name });
console.log(audit.verdict);

bandit.close();
experiments.close();
