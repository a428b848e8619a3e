// Draws turns. Text only ever enters the page through textContent.

const $ = (id) => document.getElementById(id);

function add(parent, tag, className = "", text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

function addSpans(parent, spans) {
  for (const [text, drafter] of spans) {
    if (!drafter) {
      parent.append(text);
      continue;
    }
    const { colour, source } = describeDrafter(drafter), className = `guess colour-${colour}`, legend = $("legend");
    add(parent, "span", className, text).title = `Guessed from ${source}`;
    if (legend.hidden) Object.assign(legend, { hidden: false, textContent: "Guessed ahead from" });
    if (![...legend.children].some((entry) => entry.textContent === source)) add(legend, "span", className, source);
  }
}

// An answer or a replay.
class AnswerView {
  constructor(parent, className, title) {
    this.box = add(parent, "div", className);
    this.body = add(this.box, title ? "details" : "div");
    if (title) add(this.body, "summary", "", title);
    this.fold = add(this.body, "details");
    add(this.fold, "summary", "", "Reasoning");
    this.reasoning = add(this.fold, "div", "text reasoning");
    this.content = add(this.body, "div", "text content");
    this.foot = add(this.box, "div", "foot");
    this.note = add(this.foot, "p", "note");
    this.row = add(this.foot, "div", "row");
    this.figures = add(this.row, "span", "figures");
  }

  drawText(parts) {
    for (const kind of KINDS) this[kind].replaceChildren();
    this.extend(Object.fromEntries(KINDS.map((kind) => [kind, spansOf(parts, kind)])));
  }

  extend(news) {
    for (const kind of KINDS) addSpans(this[kind], news[kind]);
    this.fold.hidden = !this.reasoning.hasChildNodes();
  }

  // `actions` maps each button's label to what it does.
  drawFoot(answer, note, figures, actions) {
    this.box.dataset.state = answer.state;
    this.box.ariaBusy = answer.state === "running";
    this.note.textContent = note;
    this.note.classList.toggle("problem", answer.state === "failed");
    this.figures.textContent = figures;
    this.row.replaceChildren(this.figures);
    for (const [label, act] of Object.entries(actions)) {
      add(this.row, "button", "", label).onclick = (event) => {
        if (event.detail > 1) return; // The second click of two would land on whichever button came next.
        this.box.parentNode.focus({ preventScroll: true }); // The button is about to go.
        act();
      };
    }
  }

  reveal() {
    this.foot.scrollIntoView({ block: "nearest" });
  }

  // Keeps the end in view through a change, unless the reader has scrolled away from it.
  following(change) {
    const frame = $("chat").parentNode.getBoundingClientRect(), { bottom } = this.foot.getBoundingClientRect();
    change();
    if (bottom >= frame.top && bottom <= frame.bottom + 2) this.reveal();
  }
}

class Card {
  constructor(turn) {
    this.box = add($("chat"), "div");
    add(this.box, "article", "user text", turn.question).ariaLabel = "You";
    const article = Object.assign(add(this.box, "article", "assistant"), { ariaLabel: "The model", tabIndex: -1 });
    this.answer = new AnswerView(article, "answer");
    this.replay = new AnswerView(article, "replay", "The same request without speculation");
    this.answer.drawText(turn.answer.parts);
    this.replay.drawText(turn.replay?.parts ?? []);
  }
}
