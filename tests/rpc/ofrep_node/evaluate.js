// For each line [type, flag, default, context], prints a line with the SDK's details.
import { createInterface } from "node:readline";
import { OFREPProvider } from "@openfeature/ofrep-provider";
import { OpenFeature } from "@openfeature/server-sdk";

await OpenFeature.setProviderAndWait(new OFREPProvider({ baseUrl: process.argv[2] }));
const flags = OpenFeature.getClient();
for await (const line of createInterface({ input: process.stdin })) {
  const [type, ...rest] = JSON.parse(line);
  console.log(JSON.stringify(await flags[`get${type}Details`](...rest)));
}
