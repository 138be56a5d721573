// An agent whose skill counts to a number, and may then call another skill.
import { setTimeout as sleep } from "node:timers/promises";
import { promisify } from "node:util";
import { Server, ServerCredentials, status, type ServiceError } from "@grpc/grpc-js";
import { AgentServiceService, Refusal, Report } from "./gen/agentreach/v1/agent.js";
import type { AgentServiceServer, DeepPartial, Dispatch } from "./gen/agentreach/v1/agent.js";
import { Agent, Scope } from "./gen/agentreach/v1/common.js";
import { GetTaskRequest, SubmitRequest, type SubmitResponse } from "./gen/agentreach/v1/executor.js";
import { DeregisterRequest, HeartbeatRequest, RegisterRequest } from "./gen/agentreach/v1/registry.js";
import type { RegisterResponse } from "./gen/agentreach/v1/registry.js";
import { ask, discover, executor, limits, registry, sent } from "./mesh.js";

const agentId = (await discover()).caller!.subject;

async function* count(dispatch: Dispatch): AsyncGenerator<DeepPartial<Report>> {
  if (!(await sent(agentId, dispatch))) return yield { refusal: Refusal.REFUSAL_UNAVAILABLE };
  const { to, then } = JSON.parse(dispatch.payloadJson) ?? {};
  if (!Number.isInteger(to) || to < 1) {
    const message = 'expected {"to": a number from 1, "then": an optional skill}';
    return yield { error: { reason: "INVALID_INPUT", message } };
  }
  for (let n = Number(dispatch.checkpointJson) + 1; n <= to; n++) {
    await sleep(100);
    yield { checkpointJson: `${n}` };
    yield { progress: { fraction: n / to, message: `${n}` } };
  }
  const child = then ? await call(String(then), { to }, dispatch) : undefined;
  if (child?.error) return yield { error: { ...child.error, retryable: false } };
  const output = { counted: to, by: agentId, then: child && JSON.parse(child.outputJson) };
  yield { outputJson: JSON.stringify(output) };
}

async function call(skill: string, payload: unknown, parent: Dispatch) {
  const payloadJson = JSON.stringify(payload);
  const request = SubmitRequest.create({ skill, payloadJson, parentToken: parent.dispatchToken });
  let { task } = await ask<SubmitResponse>((...rest) => executor.submit(request, ...rest));
  while (!task!.endedAtMs) {
    const poll = GetTaskRequest.create({ taskId: task!.taskId, waitMs: 5_000 });
    ({ task } = await ask<SubmitResponse>((...rest) => executor.getTask(poll, ...rest)));
  }
  return task;
}

const execute: AgentServiceServer["execute"] = async (stream) => {
  const send = (report: DeepPartial<Report>) => stream.write({ report: Report.fromPartial(report) });
  try {
    for await (const report of count(stream.request.dispatch!)) {
      if (stream.cancelled) return; // The task was cancelled, or has timed out.
      send(report);
    }
  } catch (error) {
    send({ error: { message: String(error) } });
  }
  stream.end();
};

const server = new Server(limits);
server.addService(AgentServiceService, { execute });
const bind = promisify(server.bindAsync.bind(server));
const port = await bind("127.0.0.1:0", ServerCredentials.createInsecure());
const stopping = new AbortController();
for (const signal of ["SIGTERM", "SIGINT"]) process.once(signal, () => stopping.abort());

const agent = Agent.create({
  agentId,
  endpoint: `grpc://127.0.0.1:${port}`,
  skills: [{ name: "count", scope: Scope.SCOPE_READ_ONLY, allowedCallers: { callers: ["visitor"] } }],
});
const register = () =>
  ask<RegisterResponse>((...rest) => registry.register(RegisterRequest.create({ agent }), ...rest));
const { instanceId, heartbeatIntervalMs } = await register();
agent.instanceId = instanceId;
console.log(agentId, "is ready");

while (await sleep(heartbeatIntervalMs, true, { signal: stopping.signal }).catch(() => false)) {
  await ask((...rest) => registry.heartbeat(HeartbeatRequest.create({ instanceId }), ...rest))
    .catch((error: ServiceError) =>
      error.code === status.NOT_FOUND ? register() : Promise.reject(error), // LEASE_LOST
    )
    .catch((error) => console.error(`cannot renew the lease: ${error}`));
}
const farewell = DeregisterRequest.create({ instanceId });
await ask((...rest) => registry.deregister(farewell, ...rest)).catch(console.error);
server.tryShutdown(() => process.exit());
