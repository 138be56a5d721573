// Talks to the gateway with the viewer's token, which only this tab keeps.

const TOKEN = "agent-reach-token";
const RETRY_MS = 1000;

export class Problem extends Error {
  constructor({ reason, detail, status }) {
    super(detail);
    Object.assign(this, { reason, status });
  }
}

export const session = {
  get token() {
    return sessionStorage.getItem(TOKEN);
  },
  signIn: (token) => sessionStorage.setItem(TOKEN, token),
  signOut() {
    sessionStorage.removeItem(TOKEN);
    dispatchEvent(new Event("signedout"));
  },
};

// A number that JavaScript would round keeps its digits, and is written back as it came.
export function parseJson(text) {
  return JSON.parse(text, (_, value, context) =>
    typeof value === "number" && context && String(value) !== context.source
      ? JSON.rawJSON(context.source)
      : value,
  );
}

export const numeric = (value) => Number(value?.rawJSON ?? value);

async function send(method, path, { body, headers, signal } = {}) {
  let response;
  try {
    const authorization = { Authorization: `Bearer ${session.token}` };
    response = await fetch(`v1/${path}`, { method, body, signal, headers: { ...authorization, ...headers } });
  } catch (error) {
    if (signal?.aborted) throw error;
    throw new Problem({ reason: "UNAVAILABLE", detail: "The gateway cannot be reached." });
  }
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({ reason: "UNAVAILABLE", detail: response.statusText }));
  if (response.status === 401) {
    sessionStorage.setItem("signed-out-because", problem.detail);
    session.signOut();
  }
  throw new Problem(problem);
}

const read = async (response) => parseJson(await (await response).text());

export function get(path, query = {}) {
  const stated = Object.entries(query).filter(([, value]) => value);
  return read(send("GET", `${path}?${new URLSearchParams(stated)}`));
}

export const post = (path, body = {}, headers = {}) =>
  read(send("POST", path, { headers, body: typeof body === "string" ? body : JSON.stringify(body) }));

// Returns a function that calls a skill. A call that got no answer keeps its key, so that neither
// the browser's own resend nor a second click runs it twice.
export function submitter() {
  let unanswered, key;
  return async (call) => {
    const body = JSON.stringify(call);
    if (body !== unanswered) key = crypto.getRandomValues(new Uint32Array(4)).join("-");
    unanswered = body;
    const task = await post("tasks", body, { "Idempotency-Key": key });
    unanswered = undefined;
    return task;
  };
}

export async function download({ file_id, task_id, sha256 }) {
  return (await send("GET", `files/${encodeURIComponent(file_id)}?${new URLSearchParams({ task_id, sha256 })}`)).blob();
}

export const remove = (path) => read(send("DELETE", path));

export async function getAll(path, field, query = {}) {
  const items = [];
  for (let token = ""; ; ) {
    const page = await get(path, { ...query, page_token: token });
    items.push(...page[field]);
    token = page.next_page_token;
    if (!token) return items;
  }
}

// Yields a task's events in batches. EventSource cannot send a token, so this reads the stream.
export async function* follow(taskId, signal) {
  let last = "0";
  while (!signal.aborted) {
    try {
      const path = `tasks/${encodeURIComponent(taskId)}/events`;
      const response = await send("GET", path, { headers: { "Last-Event-ID": last }, signal });
      if (response.status === 204) return;
      const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
      let pending = "";
      for (let piece; !(piece = await reader.read()).done; ) {
        const frames = (pending + piece.value).split("\n\n");
        pending = frames.pop();
        const events = frames.filter((frame) => frame.startsWith("id: "))
          .map((frame) => parseJson(frame.slice(frame.indexOf("\ndata: ") + 7)));
        if (events.length) {
          last = String(events.at(-1).sequence);
          yield events;
        }
      }
    } catch (error) {
      if (signal.aborted) return;
      if (error.status < 500) throw error;
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    }
  }
}
