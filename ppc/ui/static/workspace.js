// The values of the page's fields, the selected tab, and the texts that were replaced.
// They are kept in sessionStorage, so they survive a reload, which also follows a lost connection.
window.ppcWorkspace ??= (() => {
  const STORAGE_KEY = "ppc-workspace";
  const MAX_UNDO_COUNT = 30;
  const MAX_TYPED_DELETION = 20; // characters; a longer deletion can be undone
  const UNCHANGED = { __type__: "update" };
  const state = { values: {}, tab: "compress", undo: [], redo: [], ...readState() };
  let fieldNames, textNames; // set by `restore`
  let action = { previous: {} }; // the user's last action, with the values that it has changed

  function readState() {
    try {
      return JSON.parse(sessionStorage.getItem(STORAGE_KEY));
    } catch {
      return {}; // a frame that is refused storage
    }
  }

  function writeState() {
    for (const name of ["undo", "redo"]) {
      state[name] = state[name].slice(-MAX_UNDO_COUNT);
      document.getElementById(name)?.setAttribute("aria-disabled", !state[name].length);
    }
    try {
      sessionStorage.setItem(STORAGE_KEY, JSON.stringify(state));
    } catch {
      // the state lasts as long as the page
    }
  }

  function isReplaced(oldText, newText) {
    let start = 0, end = oldText.length;
    while (start < end && oldText[start] === newText[start]) start++;
    for (let newEnd = newText.length; end > start && newEnd > start && oldText[end - 1] === newText[--newEnd]; ) end--;
    const isEdit = action.isTyping && end - start < Math.max(2, Math.min(MAX_TYPED_DELETION, oldText.length));
    return end > start && !isEdit;
  }

  function record(values) {
    for (const [index, name] of fieldNames?.entries() ?? []) {
      const [oldValue, value] = [state.values[name], values[index]];
      if (JSON.stringify(oldValue) === JSON.stringify(value)) continue;
      state.values[name] = value;
      if (!action) continue;
      if (!(name in action.previous)) action.previous[name] = oldValue;
      const isLost = textNames.includes(name) && isReplaced(oldValue ?? "", value ?? "");
      if (isLost && !state.undo.includes(action.previous)) state.undo.push(action.previous);
    }
    writeState();
  }

  // Returns the outputs of a listener: each field's value, the tab, and a new revision.
  function applyValues(values, tab = UNCHANGED) {
    Object.assign(state.values, values);
    writeState();
    return [...fieldNames.map((name) => (name in values ? values[name] : UNCHANGED)), tab, Date.now()];
  }

  function restore(names, texts, defaults) {
    const savedValues = state.values;
    [fieldNames, textNames] = [names, texts];
    state.values = Object.fromEntries(names.map((name, index) => [name, defaults[index]]));
    return applyValues(savedValues, { ...UNCHANGED, selected: window.ppcLinkedTab ?? state.tab });
  }

  // Exchanges the last entry of the list `source` with the current values, so no text is dropped.
  function swap(source, target) {
    const values = state[source].pop();
    if (values) state[target].push(Object.fromEntries(Object.keys(values).map((name) => [name, state.values[name]])));
    action = null;
    return applyValues(values ?? {});
  }

  for (const type of ["click", "input"]) {
    addEventListener(type, ({ inputType }) => (action = { previous: {}, isTyping: Boolean(inputType) }), true);
  }
  addEventListener("pagehide", () => {
    const button = document.querySelector("#tabs > .tab-wrapper [aria-selected=true]");
    state.tab = button?.dataset.tabId ?? state.tab;
    writeState();
  });

  return { record, restore, swap };
})();
