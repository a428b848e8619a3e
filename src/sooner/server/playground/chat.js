// The chat as data. The page and the model's history are both made from it, so they cannot disagree.
//
// A turn is { question, answer, replay }. An answer, like a replay, is { state, problem, parts, kept }.
// Each request writes one part, so an answer that went on has several; the latest request built on `kept` of them.
// A part's reasoning and content are lists of spans, and a span is [text, the drafter that guessed it or null].

const KINDS = ["reasoning", "content"];

const newAnswer = () => ({ state: "running", problem: "", parts: [], kept: 0 });
const newPart = (options) => ({ options, model: "", reasoning: [], content: [], tokens: 0, guessed: 0, seconds: null });
const sum = (parts, field) => parts.reduce((total, part) => total + part[field], 0);
const joined = (spans) => spans.map(([text]) => text).join("");

function trimmed(spans) {
  const last = spans.findLastIndex(([text]) => text.trim());
  return last < 0 ? [] : [...spans.slice(0, last), [spans[last][0].trimEnd(), spans[last][1]]];
}

// A part goes on from the last word before it: some templates drop the space after that, and the model writes it anew.
const spansOf = (parts, kind) => parts.reduce((spans, part) => {
  return [...(kind === "content" ? trimmed(spans) : spans), ...part[kind]];
}, []);
const textOf = (parts, kind) => joined(spansOf(parts, kind));

function messagesOf(question, parts) {
  const [reasoning, content] = KINDS.map((kind) => textOf(parts, kind));
  const said = { role: "assistant", content, ...(reasoning && { reasoning_content: reasoning }) };
  return [{ role: "user", content: question }, ...(reasoning || content ? [said] : [])];
}

// The request for the part of `turn`'s answer that follows the parts `before`.
function requestFor(turns, turn, before, options) {
  const earlier = turns.slice(0, turns.indexOf(turn)).flatMap((one) => messagesOf(one.question, one.answer.parts));
  const messages = [...earlier, ...messagesOf(turn.question, before)];
  if (!before.length) return { messages, ...options };
  messages.at(-1).content = messages.at(-1).content.trimEnd();
  return { messages, ...options, continue_final_message: true, add_generation_prompt: false };
}

// Fills a part from a stream's events.
class PartReader {
  ending = null;
  // Tokens also spell the markers around reasoning, so each delta is looked up in them to learn who guessed it.
  #unmatched = "";
  #drafters = [];

  constructor(part) {
    this.part = part;
  }

  // Returns the new spans of each kind.
  read({ model, choices: [choice], usage, metrics }) {
    const { part } = this;
    part.model = model;
    for (const { text, drafter } of choice?.guesses ?? []) {
      this.#unmatched += text;
      this.#drafters.push(...Array(text.length).fill(drafter));
      part.tokens += 1;
      part.guessed += drafter ? 1 : 0;
    }
    const { reasoning = "", content = "" } = choice?.delta ?? {};
    const news = {
      reasoning: this.#take(reasoning, this.#unmatched.indexOf(reasoning)),
      content: this.#take(content, this.#unmatched.lastIndexOf(content)),
    };
    for (const kind of KINDS) part[kind].push(...news[kind]);
    if (choice?.finish_reason) this.ending = { stop: "done", length: "cut" }[choice.finish_reason];
    if (this.ending === "cut" && usage?.completion_tokens < part.options.max_tokens) this.ending = "full";
    const speed = metrics?.speculative_decoding.tokens_per_second;
    if (metrics) part.seconds = speed && (part.tokens - 1) / speed;
    return news;
  }

  #take(text, start) {
    if (!text) return [];
    if (start < 0) return [[text, null]];
    const spans = [], drafters = this.#drafters.splice(0, start + text.length).slice(start);
    this.#unmatched = this.#unmatched.slice(start + text.length);
    drafters.forEach((drafter, place) => {
      if (spans.at(-1)?.[1] === drafter) spans.at(-1)[0] += text[place];
      else spans.push([text[place], drafter]);
    });
    return spans;
  }
}
