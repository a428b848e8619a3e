// Keeps the chat for a reload. Each tab has its own, which goes when the tab does. The API key is never stored.

const STORE_NAME = `sooner-playground ${ROOT}`;
const STORE_VERSION = 1;

// Returns whether it was kept.
function store(state) {
  try {
    sessionStorage.removeItem(STORE_NAME); // If the new one does not fit, an older one must not pass for it.
    sessionStorage.setItem(STORE_NAME, JSON.stringify({ version: STORE_VERSION, ...state }));
    return true;
  } catch {
    return false;
  }
}

// Returns null if there is none, and throws if it cannot be read.
function stored() {
  let text;
  try {
    text = sessionStorage.getItem(STORE_NAME);
  } catch {
    return null;
  }
  if (!text) return null;
  const state = JSON.parse(text);
  if (state.version !== STORE_VERSION) throw new Error("another version");
  for (const answer of state.turns.flatMap((turn) => [turn.answer, turn.replay])) {
    if (answer?.state === "running") answer.state = "interrupted";
  }
  return state;
}
