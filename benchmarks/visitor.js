// One visitor, who drags a slider until `deadline`, and saves after every third drag.
async ({ isSteering, opening, deadline }) => {
  const TIMEOUT_MS = 120_000;
  const [view, slider, save, status] = isSteering
    ? ["#steering", "#omega-toxicity", "#steer-save", "#steer-save-status"]
    : ["#comparison", "#n", "#save", "#export-status"];
  const report = (window.report = { waits: [], saveCount: 0, errors: [], dragTime: null });
  const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
  const getText = (selector) => document.querySelector(selector)?.textContent.trim() ?? "";

  async function waitUntil(condition) {
    const startTime = performance.now();
    while (!condition()) {
      const error = getText("[data-state=failed], .toast-body.error");
      if (error || performance.now() > startTime + TIMEOUT_MS) throw new Error(error || `Timeout in ${view}: ${getText("#result")}`);
      await sleep(100);
    }
    return (performance.now() - startTime) / 1000;
  }

  // Moves three stops, toward the stops 3 to 11, and returns the new value.
  async function dragSlider() {
    const range = () => document.querySelector(`${slider} input[type=range]`);
    const position = range().valueAsNumber;
    const direction = position < 6 || (position < 9 && Math.random() < 0.5) ? 1 : -1;
    for (let step = 1; step <= 3; step++) {
      range().value = position + direction * step;
      range().dispatchEvent(new Event("input", { bubbles: true }));
      await sleep(60);
    }
    return document.querySelector(`${slider} input[type=number]`).valueAsNumber;
  }

  while (Date.now() < deadline) {
    await sleep(2000 + 6000 * Math.random());
    try {
      const oldRun = document.querySelector(`${view} .panes`).dataset.run;
      const pattern = new RegExp(`[=→]\\s+${await dragSlider()}(?![\\d.]|\\s*→)`);
      const isCurrent = () =>
        pattern.test(getText(`${view} .accent h3`)) &&
        getText(`${view} .accent .continuation`) &&
        (isSteering || document.querySelector(`${view} .panes`).dataset.run !== oldRun);
      report.dragTime = Date.now() / 1000;
      report.waits.push(await waitUntil(isCurrent));
      report.dragTime = null;
      if (getText(`${view} .opening`) !== opening) throw new Error(`Crossed state: ${getText(view)}`);
      if (report.waits.length % 3) continue;
      document.querySelector(save).click();
      await waitUntil(() => getText(status).includes("Saved in History"));
      report.saveCount++;
    } catch (error) {
      report.errors.push(error.message);
      if (report.dragTime) report.waits.push(Date.now() / 1000 - report.dragTime);
      report.dragTime = null;
    }
  }
}
