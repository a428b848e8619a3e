// What the reader can do, and when.

const FIELDS = ["prompt", "temperature", "limit"];
const cards = new WeakMap();
let turns = [];
let model = "";
let running = null;

const apiKey = () => $("key").value.trim();

function save() {
  const isKept = store({ turns, fields: FIELDS.map((id) => $(id).value) });
  const warning = isKept || !turns.length ? "" : "The browser's storage is full or blocked: a reload will lose this chat.";
  if ($("unsaved").textContent !== warning) $("unsaved").textContent = warning;
}

// Only the last answer can change, since later ones were written with the earlier ones in view.
function actionsFor(turn) {
  const { state, parts, kept } = turn.answer, actions = {}, hasText = textOf(parts, "content").trim();
  const isSameModel = parts.every((part) => !model || part.model === model);
  if (turn === turns.at(-1) && state !== "done") {
    if (state === "full") {
      if (parts.length || turns.length > 1) actions["Start a new chat"] = () => clear(parts.length ? "" : turn.question);
    } else if (state !== "failed" && hasText) {
      actions["Go on"] = () => answer(turn, parts.length);
    } else if (state === "cut") {
      // Reasoning cannot be taken up midway, but the same seed leads through it again.
      const options = { ...parts[0].options, max_tokens: Math.max(2 * parts[0].tokens, $("limit").valueAsNumber || 0) };
      actions[`Try again with ${counted(options.max_tokens)}`] = () => answer(turn, 0, options);
    } else {
      actions["Try again"] = () => answer(turn, kept);
    }
    if (!hasText) actions["Edit the question"] = takeBack;
  }
  if (isTimed(parts) && isSameModel) actions["Replay without speculation"] = () => replay(turn);
  return actions;
}

function draw() {
  $("model").textContent = model;
  $("send").disabled = Boolean(running);
  $("stop").disabled = !running;
  for (const turn of turns) {
    if (!cards.has(turn)) cards.set(turn, new Card(turn));
    const card = cards.get(turn), { answer, replay } = turn;
    const others = new Set(answer.parts.map((part) => part.model));
    const author = [...others].some((name) => name !== model) ? `, by ${[...others].join(" and ")}` : "";
    const note = noteOn(answer, turn === turns[0]);
    card.answer.drawFoot(answer, note, figuresOf(answer.parts) + author, running ? {} : actionsFor(turn));
    card.replay.box.hidden = !replay;
    if (!replay) continue;
    const isDone = replay.state === "done";
    card.replay.body.open = !isDone || !isSameText(answer, replay);
    card.replay.drawFoot(replay, isDone ? verdictOn(answer, replay) : noteOn(replay), figuresOf(replay.parts), {});
  }
}

// Streams one part, to follow the first `kept`. What it replaces stays until there is something to replace it with.
async function write(answer, view, kept, request, options) {
  const reader = new PartReader(newPart(options)), { part } = reader, { signal } = running;
  const say = (note) => view.following(() => (view.note.textContent = note));
  say("Waiting for the server…");
  const onSilence = () => say("The server has been silent for a while. Keep waiting, or press Stop.");
  for await (const event of completion(request, apiKey(), signal, onSilence)) {
    signal.throwIfAborted();
    model = event.model;
    const progress = event.prompt_progress;
    if (progress) {
      if (progress.processed) say(`Reading the chat: ${Math.floor((100 * progress.processed) / progress.total)}%`);
      continue;
    }
    view.following(() => {
      if (answer.parts[kept] !== part) view.drawText((answer.parts = [...answer.parts.slice(0, kept), part]));
      view.extend(reader.read(event));
      view.note.textContent = part.reasoning.length && !part.content.length ? "Reasoning…" : "Writing…";
      view.figures.textContent = figuresOf(answer.parts);
    });
  }
  if (!reader.ending) throw new Problem("The server ended the answer before it was finished.");
  return reader.ending;
}

// Runs the one job that there can be, which gives the state in which it leaves `turn[which]`.
async function run(turn, which, job) {
  const answer = Object.assign(turn[which], { state: "running", problem: "" });
  const { signal } = (running = new AbortController());
  $("error").textContent = "";
  $("spoken").textContent = "Waiting for the answer.";
  draw();
  save();
  const view = cards.get(turn)[which];
  view.drawText(answer.parts);
  view.reveal();
  try {
    answer.state = await job(view);
  } catch (error) {
    answer.state = signal.reason ?? (error.code === "context_length_exceeded" ? "full" : "failed");
    if (answer.state === "failed") answer.problem = explain(error);
  }
  running = null;
  view.following(draw);
  save();
  const text = which === "answer" ? view.content.textContent : "";
  $("spoken").textContent = turns.includes(turn) ? `${text} ${view.note.textContent}` : "";
}

function explain(error) {
  if (error.code === "invalid_api_key") {
    $("key-form").hidden = false;
    $("key").focus();
  }
  if (error instanceof Problem) return error.message;
  console.error(error);
  return "The server sent something that this page cannot read. Reload the page.";
}

function chosenOptions() {
  const [seed] = crypto.getRandomValues(new Uint32Array(1));
  return { temperature: $("temperature").valueAsNumber, max_tokens: $("limit").valueAsNumber, seed };
}

function answer(turn, kept, options = chosenOptions()) {
  if (!$("ask").reportValidity()) return;
  turn.answer.kept = kept;
  turn.replay = null;
  const request = requestFor(turns, turn, turn.answer.parts.slice(0, kept), options);
  run(turn, "answer", (view) => write(turn.answer, view, kept, request, options));
}

function replay(turn) {
  const { parts } = turn.answer;
  turn.replay = newAnswer();
  run(turn, "replay", async (view) => {
    for (const [place, { options, model }] of parts.entries()) {
      const request = { ...requestFor(turns, turn, parts.slice(0, place), options), model, speculate: false };
      await write(turn.replay, view, place, request, options);
    }
    return "done";
  });
}

function keepTurns(count, question) {
  for (const turn of turns.splice(count)) cards.get(turn)?.box.remove();
  if (!count) $("legend").hidden = true;
  $("prompt").value = [question, $("prompt").value].filter(Boolean).join("\n\n");
  $("prompt").focus();
  draw();
  save();
}

function takeBack() {
  keepTurns(turns.length - 1, turns.at(-1).question);
}

function clear(question) {
  stop();
  keepTurns(0, question);
}

function stop() {
  running?.abort("stopped");
}

async function connect() {
  try {
    model = await servedModel(apiKey());
    $("error").textContent = "";
    if ($("key-form").contains(document.activeElement)) $("prompt").focus();
    $("key-form").hidden = true;
    $("model").textContent = model;
    if (!running) draw();
  } catch (error) {
    $("error").textContent = explain(error);
  }
}

function restore() {
  try {
    const state = stored();
    if (!state) return;
    turns = state.turns;
    FIELDS.forEach((id, place) => ($(id).value = state.fields[place]));
    draw();
    $("chat").scrollIntoView({ block: "end" });
  } catch {
    turns = [];
    $("chat").replaceChildren();
    $("unsaved").textContent = "The stored chat could not be read, so this is a new one.";
  }
}

$("ask").onsubmit = (event) => {
  event.preventDefault();
  const question = $("prompt").value;
  if (running || !question.trim()) return;
  $("prompt").value = "";
  turns.push({ question, answer: newAnswer(), replay: null });
  answer(turns.at(-1), 0);
};
$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("ask").requestSubmit();
};
$("key-form").onsubmit = (event) => {
  event.preventDefault();
  connect();
};
for (const example of $("welcome").querySelectorAll("button")) {
  example.onclick = () => {
    $("prompt").value = example.textContent;
    $("prompt").focus();
    $("ask").requestSubmit();
  };
}
$("stop").onclick = () => {
  stop();
  $("prompt").focus();
};
$("clear").onclick = () => clear("");
addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && stop());
// Otherwise the browser would end the request itself, and that would look like a lost connection.
addEventListener("beforeunload", () => running?.abort("interrupted"));
addEventListener("pagehide", save);
document.addEventListener("visibilitychange", save); // A phone may drop a hidden tab without another event.
restore();
connect();
