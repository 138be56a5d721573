// Connects to the mesh, and tells its calls from anyone else's.
import { createPublicKey, verify, type KeyObject } from "node:crypto";
import { credentials, Metadata, type CallOptions } from "@grpc/grpc-js";
import type { Dispatch } from "./gen/agentreach/v1/agent.js";
import { ExecutorServiceClient } from "./gen/agentreach/v1/executor.js";
import { DiscoverRequest, RegistryServiceClient } from "./gen/agentreach/v1/registry.js";
import type { DiscoverResponse } from "./gen/agentreach/v1/registry.js";

const { REACH_ADDRESS: address, REACH_TOKEN: token } = process.env;
if (!address || !token) {
  console.error("set REACH_ADDRESS to the registry's HOST:PORT, and REACH_TOKEN");
  process.exit(1);
}
const onLoopback = /^(localhost|127\.0\.0\.1|\[::1\]):\d+$/.test(address);
const transport = onLoopback ? credentials.createInsecure() : credentials.createSsl();
export const limits = { "grpc.max_receive_message_length": 48 << 20 };
export const registry = new RegistryServiceClient(address, transport, limits);
export const executor = new ExecutorServiceClient(address, transport, limits);
export const bearer = new Metadata();
bearer.set("authorization", `Bearer ${token}`);

type Done<Response> = (error: Error | null, response: Response) => void;

/** A unary call with the token and a deadline, as a promise. */
export function ask<Response>(
  start: (metadata: Metadata, options: CallOptions, done: Done<Response>) => void,
  timeoutMs = 10_000,
): Promise<Response> {
  return new Promise((resolve, reject) =>
    start(bearer, { deadline: Date.now() + timeoutMs }, (error, response) =>
      error ? reject(error) : resolve(response),
    ),
  );
}

export const discover = () =>
  ask<DiscoverResponse>((...rest) => registry.discover(DiscoverRequest.create(), ...rest));

const dispatchKeys = new Map<string, KeyObject>();

/** Whether an executor signed the dispatch's token for this agent and task. */
export async function sent(agentId: string, dispatch?: Dispatch): Promise<boolean> {
  const decode = (part: string) => Buffer.from(part, "base64url");
  try {
    const [header, body, signature] = dispatch!.dispatchToken.split(".");
    const [{ kid }, claims] = [header, body].map((part) => JSON.parse(decode(part).toString()));
    // An executor makes a key at each start.
    for (const { dispatchKey } of dispatchKeys.has(kid) ? [] : (await discover()).replicas) {
      if (!dispatchKey) continue;
      const key = { kty: "OKP", crv: "Ed25519", x: dispatchKey.ed25519.toString("base64url") };
      dispatchKeys.set(dispatchKey.keyId, createPublicKey({ key, format: "jwk" }));
    }
    return (
      verify(null, Buffer.from(`${header}.${body}`), dispatchKeys.get(kid)!, decode(signature)) &&
      claims.aud === agentId &&
      claims.task_id === dispatch!.taskId &&
      claims.exp > Date.now() / 1000
    );
  } catch {
    return false;
  }
}
