// What the page says of drafters, answers and speeds.

const DRAFTERS = new Map([
  ["suffix", { colour: 0, source: "earlier text" }],
  ["recycle", { colour: 1, source: "the model's past choices" }],
  ["grammar", { colour: 2, source: "the required format" }],
  ["ngram", { colour: 3, source: "repeats in this chat" }],
  ["mtp", { colour: 4, source: "the model's own look-ahead" }],
]);
const OTHER_COLOURS = [5, 6, 7];

// A colour depends on the name alone, so it is the same in every answer and on every visit.
function describeDrafter(name) {
  const hash = [...name].reduce((total, letter) => total + letter.codePointAt(0), 0);
  return DRAFTERS.get(name) ?? { colour: OTHER_COLOURS[hash % OTHER_COLOURS.length], source: `the drafter ${name}` };
}

const counted = (tokens) => `${tokens.toLocaleString("en")} token${tokens === 1 ? "" : "s"}`;
const isTimed = (parts) => parts.length > 0 && parts.every((part) => part.seconds !== null);

function noteOn({ state, problem, parts }, isFirstTurn) {
  const hasText = textOf(parts, "content").trim();
  switch (state) {
    case "done":
      return hasText ? "" : "The model ended without an answer.";
    case "cut":
      return `Cut short at the token limit${hasText || !textOf(parts, "reasoning") ? "" : ", while still reasoning"}.`;
    case "full":
      return isFirstTurn && !parts.length
        ? "This message is longer than the model's context, which is all that it can read at once. Shorten it."
        : "This chat has filled the model's context, which is all that it can read at once. Start a new chat.";
    case "stopped":
      return "Stopped.";
    case "interrupted":
      return "Interrupted when the page was reloaded or left.";
    default:
      return problem;
  }
}

// The speed is the server's own figure, which leaves out reading the prompt.
function figuresOf(parts) {
  const tokens = sum(parts, "tokens"), guessed = sum(parts, "guessed"), seconds = sum(parts, "seconds");
  if (!tokens) return "";
  const speed = isTimed(parts) && seconds ? ` at ${((tokens - parts.length) / seconds).toFixed(1)} tokens/s` : "";
  return `${counted(tokens)}${speed}${guessed ? `, ${guessed.toLocaleString("en")} guessed ahead` : ""}`;
}

const isSameText = (one, other) => KINDS.every((kind) => textOf(one.parts, kind) === textOf(other.parts, kind));

function verdictOn(answer, replay) {
  if (!isSameText(answer, replay)) return "The texts differ. The server's settings may have changed, or allow that.";
  if (!sum(answer.parts, "guessed")) return "Same text. No token of this answer was guessed ahead.";
  const ratio = sum(replay.parts, "seconds") / sum(answer.parts, "seconds");
  if (!ratio || !Number.isFinite(ratio)) return "Same text, too short to time.";
  const times = Math.max(ratio, 1 / ratio).toFixed(1);
  if (times === "1.0") return "Same text, at about the same speed.";
  return `Same text, ${times}x ${ratio > 1 ? "faster" : "slower"} with speculation.`;
}
