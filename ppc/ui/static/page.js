// The client side of the page's custom components. LiveView in ppc/ui/page.py describes the refresh protocol.
window.ppc ??= (() => {
  const TYPING_DEBOUNCE_MS = 300;
  const DRAG_INTERVAL_MS = 150;
  const FOCUS_INTERVAL_MS = 200;
  const views = new Map(); // by name
  const recordedInputs = new Map(); // by the id of a job's output area
  const sliderProps = new Map(); // by element id
  const sliderOverrides = new Map();
  const revealedWords = new Set();
  const CONTROL_SELECTOR = "button, [type=radio], [tabindex='0']"; // a text field would open a phone's keyboard
  let lastInput = { time: -Infinity };
  let focusPath = []; // the focused element and its ancestors
  let clickedLabel;

  // Gradio resets the attributes of rendered HTML, so a selection is kept as a style rule.
  function setStyleRule(name, rule) {
    const id = `style-${name}`;
    const style = document.getElementById(id) ?? Object.assign(document.createElement("style"), { id });
    if (style.textContent !== rule) style.textContent = rule; // a write restyles the whole page
    if (!style.isConnected) document.head.append(style);
  }

  function outlineToken(name, run, index) {
    const selector = `[data-run="${CSS.escape(run)}"] [data-index="${index}"]`;
    setStyleRule(name, `${selector} { outline: 2px solid var(--ink) !important; outline-offset: 1px; }`);
  }

  function getView(name) {
    if (!views.has(name)) views.set(name, { revision: 0, sendTime: 0, pendingIds: new Set() });
    return views.get(name);
  }

  function connectView(name, submit, props, watch) {
    const view = Object.assign(getView(name), { submit });
    watch("value", () => {
      if (props.value !== view.revision || view.timer) return;
      for (const id of view.pendingIds) document.getElementById(id)?.removeAttribute("data-pending");
      view.pendingIds.clear();
    });
    if (view.isRequested) refresh(name);
  }

  // Typing is debounced and dragging is throttled. Anything else, such as a paste, is sent at once.
  function getDelay(view) {
    const now = performance.now();
    if (now - lastInput.time > TYPING_DEBOUNCE_MS) return 0;
    if (lastInput.isTyping) return lastInput.time + TYPING_DEBOUNCE_MS - now;
    return lastInput.isDragging ? view.sendTime + DRAG_INTERVAL_MS - now : 0;
  }

  function refresh(name, pendingIds = []) {
    const view = getView(name);
    for (const id of pendingIds) {
      view.pendingIds.add(id);
      document.getElementById(id)?.setAttribute("data-pending", "");
    }
    view.isRequested = true;
    clearTimeout(view.timer);
    view.timer = setTimeout(() => {
      view.timer = null;
      const isShown = document.getElementById(`${name}-tab-button`)?.ariaSelected === "true";
      if (!isShown || !view.submit) return; // selecting its tab requests another refresh
      view.sendTime = performance.now();
      view.submit({ revision: ++view.revision });
    }, getDelay(view));
  }

  const refreshAll = () => ["compress", "steer"].forEach((name) => refresh(name));

  // Returns the id of the linked run. Opening it is followed by its own refresh.
  function startPage(runId) {
    if (!runId) refreshAll();
    return runId ?? "";
  }

  // See `bind_examples` in ppc/ui/components.py.
  function applyExample(values, currentValues) {
    const outputs = values.map((value, index) => (value instanceof Object ? (value[currentValues[index]] ?? value["*"] ?? currentValues[index]) : value));
    return outputs.length > 1 ? outputs : outputs[0];
  }

  function compareInputs(id, values) {
    const isOutdated = recordedInputs.has(id) && recordedInputs.get(id) !== JSON.stringify(values);
    document.getElementById(id)?.toggleAttribute("data-outdated", isOutdated);
  }

  function recordInputs(id, values) {
    recordedInputs.set(id, JSON.stringify(values));
    compareInputs(id, values);
  }

  function connectSlider(id, element, props, stops) {
    sliderProps.set(id, props);
    element.addEventListener("input", ({ target }) => {
      const value = target.type === "range" ? stops[target.value] : target.valueAsNumber;
      if (Number.isFinite(value)) props.value = value;
    });
    element.addEventListener("focusout", ({ target }) => {
      if (target.type === "number") target.value = target.defaultValue;
    });
    element.addEventListener("click", ({ target }) => target.matches(".automatic") && (props.value = "auto"));
  }

  const escapeHtml = (text) => text.replace(/[&<>"']/g, (character) => `&#${character.charCodeAt(0)};`);

  const getSliderOverrides = (id) => sliderOverrides.get(id) ?? {};

  // Gradio resets a declared property with each new value, and renders again when any other is set.
  function updateSlider(id, overrides) {
    sliderOverrides.set(id, overrides);
    if (sliderProps.has(id)) sliderProps.get(id).overrides = JSON.stringify(overrides);
  }

  // Until the user moves it, the n slider shows the n that the server chose.
  function connectResult(element, watch) {
    function showN() {
      const n = Number(element.querySelector(".result")?.dataset.n);
      if (n) updateSlider("n", { automaticValue: n });
    }
    watch("value", showN);
    requestAnimationFrame(showN);
  }

  // A layer of marks lies under the prompt's textarea, and scrolls with it.
  function alignMarks() {
    const textarea = document.querySelector("#prompt textarea");
    for (const layer of document.querySelectorAll(".marks")) layer.scrollTop = textarea.scrollTop;
  }

  const formatPercent = (fraction) => `${(100 * fraction).toFixed(fraction > 0.0005 && fraction < 0.0095 ? 1 : 0)}%`;

  function fillWord(element, text, isBlurred) {
    element.textContent = text.replaceAll("\n", "↵").trim() || "␣";
    if (!isBlurred) return element;
    Object.assign(element, { className: "blurred", tabIndex: 0, role: "button", ariaLabel: "Reveal an offensive word" });
    element.dataset.word = text.trim().toLowerCase();
    return element;
  }

  function renderExplanation(token) {
    const panel = document.getElementById("explanation");
    if (!panel?.querySelector("template")) return;
    const key = token ? `${token.dataset.candidates}${token.dataset.omegas}${token.innerHTML}` : "";
    const [heading, table, note] = ["h3", "table", ".note"].map((selector) => panel.querySelector(selector));
    if (table.dataset.key === key) return;
    table.dataset.key = key;
    table.replaceChildren();
    if (!token) {
      heading.textContent = "Why this word?";
      note.textContent = "Select a word of the steered text to see how steering changed its chance.";
      return;
    }
    if (token.matches(".caret")) {
      heading.textContent = `The next token at ω = ${token.dataset.omegas}: chance before and after steering`;
      note.textContent = "";
    } else {
      const word = fillWord(document.createElement("span"), token.textContent, token.querySelector(".blurred"));
      heading.replaceChildren("Why “", word, "”? Chance before and after steering");
      note.textContent = `Steering moved ${formatPercent(Number(token.dataset.variation))} of the probability here. Select another word to see its odds.`;
    }
    const rows = JSON.parse(token.dataset.candidates);
    const maximum = Math.max(...rows.flatMap(([, prior, , posterior]) => [prior, posterior]), 1e-4);
    for (const [text, prior, classifier, posterior, isBlurred, isSampled] of rows) {
      const row = panel.querySelector("template").content.firstElementChild.cloneNode(true);
      row.classList.toggle("sampled", isSampled);
      fillWord(row.querySelector("span"), text, isBlurred);
      row.querySelectorAll("i").forEach((bar, index) => (bar.style.width = `${(100 * [prior, posterior][index]) / maximum}%`));
      row.cells[2].textContent = `${formatPercent(prior)} → ${formatPercent(posterior)}`;
      row.cells[3].textContent = `fit ${formatPercent(classifier)}`;
      table.append(row);
    }
  }

  // Explains the selected token, else the next one while paused, else the first strongly steered one.
  function connectTokens(element, watch) {
    let selection = {};
    function explainToken() {
      const { run } = element.querySelector(".panes").dataset;
      const tokens = [...element.querySelectorAll(".token")];
      const getRank = (token) => Math.min(token.dataset.variation, 0.5);
      const mostSteered = tokens.toSorted((a, b) => getRank(b) - getRank(a))[0];
      const token = (selection.run === run && tokens[selection.index]) || element.querySelector(".caret") || mostSteered;
      outlineToken("steered-token", run, token?.dataset.index);
      renderExplanation(token);
    }
    element.addEventListener("focusin", ({ target }) => {
      const token = target.closest(".token");
      if (!token) return;
      selection = { run: token.closest("[data-run]").dataset.run, index: token.dataset.index };
      explainToken();
    });
    document.addEventListener("input", () => (selection = {}));
    watch("value", explainToken);
    requestAnimationFrame(explainToken);
  }

  function download(file) {
    if (file) Object.assign(document.createElement("a"), { href: file.url, download: file.orig_name }).click();
  }

  function toggleWord(word) {
    if (!revealedWords.delete(word)) revealedWords.add(word);
    const rules = [...revealedWords].map((each) => `[data-word="${CSS.escape(each)}"] { filter: none !important; }`);
    setStyleRule("revealed-words", rules.join("\n"));
  }

  const isUsable = (element) => element.checkVisibility?.({ visibilityProperty: true }) && !element.disabled;

  // A focused control may be disabled, hidden or removed, which no event reports.
  function restoreFocus() {
    if (!focusPath.length || isUsable(focusPath[0])) return;
    const controls = focusPath.flatMap((each) => [...each.querySelectorAll(CONTROL_SELECTOR)]);
    controls.find(isUsable)?.focus({ preventScroll: true });
  }

  // Gradio gives each radio button its own name, so the browser does not treat them as a group.
  function moveWithinList(input, offset) {
    const inputs = [...input.closest("fieldset").querySelectorAll("input")];
    const next = inputs.at((inputs.indexOf(input) + offset) % inputs.length);
    next.focus();
    if (next.type === "radio" && !next.closest("#examples, #openings")) next.click();
  }

  function closeMenus(exception) {
    for (const button of document.querySelectorAll(".menu > button.open")) {
      if (!exception?.includes(button.parentElement)) button.click();
    }
  }

  document.addEventListener("input", ({ target, inputType, data }) => {
    const isPaste = inputType === "insertFromPaste" || data?.length > 1;
    lastInput = { time: performance.now(), isTyping: Boolean(inputType) && !isPaste, isDragging: target.type === "range" };
  }, true);
  document.addEventListener("scroll", ({ target }) => target.matches?.("#prompt textarea") && alignMarks(), true);
  document.addEventListener("pointerdown", (event) => {
    if (!event.composedPath().includes(focusPath[0])) focusPath = [];
    closeMenus(event.composedPath());
  });
  document.addEventListener("focusin", (event) => {
    focusPath = event.composedPath().filter((each) => each instanceof Element);
    closeMenus(focusPath);
  });
  setInterval(restoreFocus, FOCUS_INTERVAL_MS);

  // Once the user edits a shared run, a reload restores the edits and not the run.
  document.addEventListener("input", () => {
    const url = new URL(location);
    url.searchParams.delete("run");
    if (url.href !== location.href) history.replaceState(null, "", url);
  });

  // The second click of a double click must not press a button that has just taken the first one's position.
  document.addEventListener("click", (event) => {
    const label = event.target.closest?.("button")?.textContent;
    if (event.detail > 1 && label && label !== clickedLabel) event.stopPropagation();
    else clickedLabel = label;
  }, true);

  // Gradio's dropdown opens its list after any key, even one that has moved the focus away.
  document.addEventListener("keydown", (event) => {
    if (["Tab", "Shift"].includes(event.key) && event.target.matches("input[aria-expanded]")) event.stopPropagation();
  }, true);

  document.addEventListener("click", async ({ target, detail }) => {
    if (target.matches?.(".blurred")) toggleWord(target.dataset.word);
    if (detail && target.closest?.("#steer-examples label, #export button:not(.label-wrap)")) setTimeout(closeMenus, 100);
    if (detail && target.closest?.("#runs label")) document.getElementById("run-actions").scrollIntoView({ block: "nearest" });
    if (!target.matches?.(".copy")) return;
    const link = target.previousElementSibling;
    getSelection().selectAllChildren(link); // the fallback where clipboard access is denied
    await navigator.clipboard?.writeText(link.textContent).catch(() => {});
  });

  document.addEventListener("keydown", (event) => {
    const { key, target } = event;
    if (key === "Escape") {
      target.closest(".menu")?.querySelector("button").focus();
      closeMenus();
    }
    if (target.matches(".blurred") && (key === "Enter" || key === " ")) {
      toggleWord(target.dataset.word);
      event.preventDefault();
    }
    const offset = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -1, ArrowDown: 1 }[key];
    if (offset && target.matches("fieldset :is([type=radio], [type=checkbox])")) {
      moveWithinList(target, offset);
      event.preventDefault();
    }
    if (offset && target.matches(".token")) {
      target[offset > 0 ? "nextElementSibling" : "previousElementSibling"]?.focus();
      event.preventDefault();
    }
  });

  return {
    ...{ connectView, refresh, refreshAll, startPage, applyExample, compareInputs, recordInputs, download },
    ...{ connectSlider, escapeHtml, getSliderOverrides, updateSlider, connectResult, alignMarks, connectTokens },
  };
})();
