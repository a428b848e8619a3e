// Talks to the server, and puts whatever goes wrong into plain words.

// A proxy may serve the page at /name as well as at /name/.
const ROOT = location.origin + location.pathname.replace(/\/?$/, "/");
const SILENCE_MS = 15_000; // The server sends something every few seconds, however busy it is.

class Problem extends Error {
  constructor(message, code) {
    super(message);
    this.code = code;
  }
}

function problemOf({ code, message }, key) {
  const known = {
    invalid_api_key: key
      ? "The server did not accept this API key. Correct it below."
      : "This server needs an API key. Enter it below.",
    model_not_found: "The server now runs another model than the one that wrote this answer.",
  };
  return new Problem(known[code] ?? `The server reported a problem: ${message}`, code);
}

function foreignReply({ ok, status }) {
  return new Problem(ok
    ? "Something other than Sooner replied, perhaps a proxy's sign-in page. Reload this page."
    : `A proxy in front of Sooner replied with error ${status}. Check the proxy, and that Sooner is running.`);
}

async function call(path, key, type, options) {
  if (/[^ -~]/.test(key)) throw problemOf({ code: "invalid_api_key" }, key); // No header could carry it.
  // Authorization is left to a proxy that has a password of its own.
  const headers = { "Content-Type": "application/json", ...(key && { "x-api-key": key }) };
  const response = await fetch(ROOT + path, { headers, ...options }).catch(() => {
    throw new Problem("The server cannot be reached. Check that it is running.");
  });
  if (response.ok && response.headers.get("Content-Type")?.startsWith(type)) return response;
  const body = await response.json().catch(() => null);
  throw body?.error?.message ? problemOf(body.error, key) : foreignReply(response);
}

async function servedModel(key) {
  const response = await call("v1/models", key, "application/json");
  return (await response.json()).data[0].id;
}

// Yields a chat completion's events. It throws unless the stream reaches its proper end.
async function* completion(request, key, signal, onSilence) {
  const asked = { stream: true, stream_options: { include_usage: true }, return_guesses: true, return_progress: true };
  const options = { method: "POST", body: JSON.stringify({ ...request, ...asked }), signal };
  const watched = (promise) => {
    const timer = setTimeout(onSilence, SILENCE_MS);
    return promise.finally(() => clearTimeout(timer));
  };
  const response = await watched(call("v1/chat/completions", key, "text/event-stream", options));
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let held = ""; ; ) {
    const { done, value } = await watched(reader.read()).catch(() => {
      throw new Problem("The connection to the server was lost before the answer was finished.");
    });
    if (done) throw new Problem("The server, or a proxy, ended the answer before it was finished.");
    const lines = (held + value).split("\n");
    held = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice(5).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw problemOf(event.error, key);
      yield event;
    }
  }
}
