"""In Chromium: the page keeps what the user made, and each control does what its label says."""

import re
from dataclasses import replace

from conftest import PROMPT, build_run
from msgspec import structs
from page_fixtures import *  # noqa: F403
from page_fixtures import (
    download_file,
    enter_prompt,
    get_text,
    open_from_history,
    set_number,
    upload_file,
)
from playwright.sync_api import expect

import ppc
from ppc.config import SamplingParams
from ppc.jobs.inspection import run_comparison
from ppc.jobs.job import Job
from ppc.ui import example_runs
from scripts.browser import select_tab, wait_for_preview, wait_for_steering

PHONE_VIEWPORT = {"width": 390, "height": 844}


def get_field(page, name):
    return page.locator(f"#{name}").locator("textarea, input:not([type=range])").first


def test_the_workspace_survives_a_reload_and_a_network_cut(page, browser_errors):
    expect(get_field(page, "n")).to_have_value("13")
    enter_prompt(page, PROMPT * 2)
    expect(get_field(page, "n")).to_have_value("25")
    set_number(page, "n", 5)
    get_field(page, "compare-opening").fill("So")
    select_tab(page, "Test it on your task")
    get_field(page, "cases").fill("Who? | fox")
    page.locator("#examples").get_by_text("Recipe").click()
    expect(get_field(page, "compare-opening")).to_have_value("")
    expect(page.locator(".soft .opening")).to_have_text(example_runs.EXAMPLES["Recipe"].opening)
    wait_for_preview(page, 5)
    shared_id = page.locator("#comparison .panes").get_attribute("data-run")
    select_tab(page, "Steer")
    page.locator("#directions > button").click()
    get_field(page, "toward").fill("Sunny days.")
    panel, text = (page.locator(each).bounding_box() for each in ("#directions", "#steering"))
    assert panel["y"] + panel["height"] <= text["y"]
    get_field(page, "away").fill("Storms.")
    expect(page.locator("#omega-own")).to_be_visible()
    assert browser_errors == []
    page.reload()
    expect(page.locator("#omega-own")).to_be_visible()
    expect(page.locator("#steering .accent h3")).to_contain_text("ω = 32, 32")
    page.locator("#directions > button").click()
    expect(get_field(page, "toward")).to_have_value("Sunny days.")
    page.click("#copy-pair")
    expect(get_field(page, "toward")).not_to_have_value("Sunny days.")
    page.click("#undo")
    expect(get_field(page, "away")).to_have_value("Storms.")
    select_tab(page, "Compress")
    page.click("#undo")
    expect(get_field(page, "prompt")).to_have_value(PROMPT * 2)
    expect(page.locator(".soft .opening")).to_have_text("So")
    wait_for_preview(page, 5)
    page.click("#redo")
    expect(get_field(page, "prompt")).to_have_value(example_runs.EXAMPLES["Recipe"].text)
    expect(page.locator("#comparison .panes")).to_have_attribute("data-run", shared_id)
    page.context.set_offline(True)
    try:
        get_field(page, "prompt").fill("Typed while offline")
        page.wait_for_timeout(2500)
    finally:
        page.context.set_offline(False)
    expect(page.locator("#headline")).to_contain_text("19 tokens in, 5 out")
    browser_errors.clear()  # of the streams that the reload and the cut aborted
    select_tab(page, "Test it on your task")
    expect(get_field(page, "cases")).to_have_value("Who? | fox")


def test_a_stopped_refinement_is_labelled_kept_and_saved_as_displayed(page, server_store):
    page.locator("#form").get_by_text("Embedding").click()
    page.locator("#compress-options > button").click()
    page.locator("#effort").get_by_text("Thorough").click()
    page.keyboard.press("Escape")
    page.dblclick("#refine", delay=200)
    expect(page.locator("#refine-curve .scatterlayer .point").first).to_be_attached()
    page.click("#refine-stop")
    expect(page.locator("#refine-status")).to_contain_text("Stopped early")
    ratio = page.locator("#result .ratio")
    expect(ratio).to_contain_text("embedding · training was stopped early")
    expect(page.locator("#result .estimate")).to_contain_text("±")
    get_field(page, "prompt").press("x")
    expect(ratio).to_contain_text("adaptive")
    get_field(page, "prompt").press("Backspace")
    expect(ratio).to_contain_text("embedding")
    wait_for_preview(page)
    page.reload()
    expect(ratio).to_contain_text("embedding")
    get_field(page, "compare-opening").fill("Quite so")
    expect(page.locator(".soft .opening")).to_have_text("Quite so")
    wait_for_preview(page)
    for _ in range(2):
        page.click("#save")
        expect(page.locator("#export-status")).to_contain_text("Saved in History")
    (summary,) = server_store.search_runs("Quite")
    assert (
        "".join(server_store.get_run(summary.id).result.none)
        == get_text(page, "none").text_content()
    )


def test_history_actions_repeat_harmlessly_by_touch_and_keyboard(page, url, server_store):
    for index in range(10):
        server_store.add_run(run := build_run(), [f"Run {index}"])
    server_store.set_shared(run.id)
    page.set_viewport_size(PHONE_VIEWPORT)
    page.locator("#compress-options > button").click()
    for field in page.locator("#compress-options input[type=number]").all():
        box = field.bounding_box()
        assert box["x"] >= 0 and box["x"] + box["width"] <= PHONE_VIEWPORT["width"]
    page.keyboard.press("Escape")
    get_field(page, "model").focus()
    page.keyboard.press("Tab")
    expect(page.get_by_role("listbox")).to_have_count(0)

    page.once("dialog", lambda dialog: dialog.accept())
    page.goto(f"{url}/#history={'s' * 20}")
    page.locator("#runs label").first.click()
    assert page.evaluate("[localStorage.ppc_visitor, location.hash]") == ["s" * 20, ""]
    expect(page.locator("#withdraw")).to_be_in_viewport()
    page.dblclick("#withdraw", delay=200)
    expect(page.locator("#withdraw")).to_be_disabled()
    assert not server_store.get_summary(run.id).shared
    page.locator("#runs input").first.press("ArrowDown")
    expect(page.locator("#runs input").nth(1)).to_be_checked()
    page.click("#delete")
    page.dblclick("#confirm")
    expect(page.locator("#history-status")).to_have_text("Deleted.")
    expect(page.locator("#runs label")).to_have_count(9)
    page.wait_for_function("document.activeElement !== document.body")


def test_dragging_omega_keeps_a_rewrite_paused(page):
    select_tab(page, "Steer")
    select_tab(page, "Options")
    set_number(page, "steer-length", 0)
    expect(page.locator("#steering")).to_contain_text("Length must be a number from 1 to 256")
    set_number(page, "steer-length", 30)
    wait_for_steering(page, "32")
    # The button is pressed in the frame that first shows it, since a tiny model rewrites quickly.
    page.locator("#pause").evaluate(
        """(button) => new MutationObserver((_, observer) => {
          if (button.textContent.trim() === "Pause") observer.disconnect(), button.click();
        }).observe(button, { subtree: true, characterData: true, childList: true })"""
    )
    set_number(page, "omega-toxicity", 8)
    expect(page.locator("#pause")).to_have_text("Resume")
    set_number(page, "omega-toxicity", 2)
    expect(page.locator("#explanation")).to_contain_text("The next token at ω = 2")
    expect(page.locator("#pause")).to_have_text("Resume")


def test_errors_use_the_pages_words_and_a_copy_without_its_text_opens(page, tmp_path):
    select_tab(page, "Test it on your task")
    page.click("#check")
    expect(page.locator("#check-status")).to_have_text("Type at least one input, or choose a file.")
    get_field(page, "cases").fill("Who? | a long answer")
    expect(page.locator("#check-status")).to_contain_text("Each input runs")
    page.click("#check")
    expect(page.locator("#check-result td", has_text="✗")).to_have_count(4)
    path = download_file(page, "#without-text").rename(tmp_path / "private.safetensors")
    (tmp_path / "notes.safetensors").write_text(PROMPT)
    select_tab(page, "History")
    upload_file(page, "#import", tmp_path / "notes.safetensors")
    expect(page.locator("#history-status")).to_have_text(re.compile(r"that ppc can read\.\s*$"))
    upload_file(page, "#import", path)
    expect(page.locator("#runs label").first).to_contain_text("private.safetensors")
    page.click("#reopen")
    expect(page.locator("#comparison h3")).to_have_text(["Soft prompt, n = 13", "No prompt"])
    wait_for_preview(page)
    expect(page.locator(".text.none")).to_be_visible()


def test_a_chat_replys_numbers_are_marked_as_stated_or_invented(
    page, server_store, model_directories
):
    model = ppc.load_model(model_directories["gpt2-chat"])
    soft = ppc.compress(model, "We open at 7am, and a bike is $18.", effort="instant")
    run = run_comparison(Job(is_preview=True), model.name, soft, "When?", SamplingParams.create(5))
    result = structs.replace(run.result, hard=["At", " 7", ":00 AM", ", for", " $20"])
    server_store.add_run(replace(run, result=result), ["A reply"])
    open_from_history(page, "A reply")
    expect(page.locator(".hard .stated")).to_have_text(["7", ":00 AM"])
    expect(page.locator(".hard .invented")).to_have_text(["$20"])
