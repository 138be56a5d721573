// Calls a skill: progress goes to stderr, and the output to stdout.
import { SubmitRequest, TaskState, WatchTaskRequest } from "./gen/agentreach/v1/executor.js";
import type { Event, SubmitResponse } from "./gen/agentreach/v1/executor.js";
import { ask, bearer, executor } from "./mesh.js";

try {
  const [skill, payloadJson] = process.argv.slice(2);
  if (!payloadJson) throw new Error("usage: caller SKILL JSON");
  const request = SubmitRequest.create({ skill, payloadJson });
  const { task } = await ask<SubmitResponse>((...rest) => executor.submit(request, ...rest));
  const watch = WatchTaskRequest.create({ taskId: task!.taskId });
  for await (const page of executor.watchTask(watch, bearer)) {
    for (const { attempt, progress, state } of page.events as Event[]) {
      if (attempt) console.error(`attempt ${attempt.attempt} on ${attempt.agentId}`);
      if (progress) console.error(`progress ${JSON.stringify(progress.message)}`);
      if (state?.error) throw new Error(`${state.error.reason}: ${JSON.stringify(state.error.message)}`);
      if (state?.state === TaskState.TASK_STATE_SUCCEEDED) console.log(state.outputJson);
    }
  }
} catch (error) {
  console.error((error as Error).message);
  process.exitCode = 1;
}
