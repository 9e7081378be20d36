"""The page in Chromium, on tiny models. One server and one database serve every test."""

import re
from dataclasses import replace
from zipfile import ZipFile

from conftest import PROMPT, build_run
from msgspec import structs
from page_fixtures import *  # noqa: F403
from page_fixtures import (
    INJECTION_PAYLOAD,
    download_file,
    enter_prompt,
    get_latest_run,
    get_text,
    list_stored_kinds,
    open_from_history,
    set_number,
    upload_file,
)
from playwright.sync_api import expect

import ppc
from ppc.config import SamplingParams
from ppc.evaluation.results import ScoredContinuations
from ppc.jobs.compression import run_compression
from ppc.jobs.inspection import run_comparison
from ppc.jobs.job import Job, SteeringControl
from ppc.jobs.steering import run_steering
from ppc.resources import Pair
from ppc.storage.prompt_library import load_soft_prompt
from ppc.storage.records import SteeringSettings
from ppc.ui import example_runs
from scripts.browser import (
    select_tab,
    wait_for_preview,
    wait_for_steering,
)


def test_typing_and_dragging_recompress_and_store_nothing(page, server_store):
    for selector in "#prompt", ".fidelity", "#n", ".text.hard", ".text.soft", ".text.truncated":
        expect(page.locator(selector)).to_be_in_viewport(ratio=1)
    text = get_text(page, "soft").text_content()
    page.locator("#n input[type=range]").press("Home")
    wait_for_preview(page, 1)
    assert get_text(page, "soft").text_content() != text
    set_number(page, "n", 500)
    expect(page.locator("#result")).to_contain_text(f"this uses n = {len(PROMPT) - 1}")
    set_number(page, "n", 4)
    page.locator("#prompt textarea").press_sequentially(" So on.")
    expect(page.locator("#headline")).to_contain_text(f"{len(PROMPT) + 7} tokens in, 4 out")
    wait_for_preview(page, 4)
    page.select_option("#baseline", "none")
    expect(page.locator(".text.none")).to_be_visible()
    expect(page.locator(".text.truncated")).to_be_hidden()
    assert list_stored_kinds(server_store) == []
    page.click("#compare-another")
    expect(page.locator("#export-status")).to_contain_text("Saved in History")
    assert list_stored_kinds(server_store) == ["comparison"]
    page.set_viewport_size({"width": 390, "height": 844})
    page.wait_for_function("document.documentElement.scrollWidth <= 390")
    expect(page.locator("#result")).to_be_in_viewport(ratio=1)


def test_refine_makes_the_chosen_form_and_it_exports(page, server_store):
    page.locator("#form").get_by_text("Embedding").click()
    expect(page.locator("#result")).to_contain_text("previews the adaptive")
    page.click("#refine")
    expect(page.locator("#refine-curve .scatterlayer .point").first).to_be_attached()
    page.locator("#refine-stop").dispatch_event("click")
    expect(page.locator("#result .ratio")).to_contain_text("embedding")
    soft = ppc.SoftPrompt.load(download_file(page, "#soft"))
    assert (soft.form, soft.n, soft.source_text) == ("embedding", 13, PROMPT)
    expect(page.locator("#statistics")).to_contain_text(f"{soft.fidelity:.1%}")
    assert ppc.SoftPrompt.load(download_file(page, "#without-text")).source_text == ""
    assert "adapter_config.json" in ZipFile(download_file(page, "#peft-adapter")).namelist()
    assert list_stored_kinds(server_store) == ["compression"]
    page.click("#measure")
    expect(page.locator("#statistics")).to_contain_text("Over 256 tokens")
    select_tab(page, "Fidelity against n")
    page.locator("#keep input").fill("1")
    page.click("#search-n")
    expect(page.locator("#sweep-status")).to_contain_text("keeps 1%")
    wait_for_preview(page, get_latest_run(server_store).result.statistics.n)
    expect(page.locator("#fidelity .scatterlayer .point").first).to_be_attached()


def test_rule_1_a_result_belongs_to_the_inputs_or_is_marked_outdated(page, server_store):
    page.locator("#questions textarea").fill(f"{INJECTION_PAYLOAD} | dog")
    page.click("#probe")
    expect(page.locator("#recall-result td").first).to_have_text(INJECTION_PAYLOAD)
    select_tab(page, "Test it on your task")
    page.locator("#cases textarea").fill(f"{INJECTION_PAYLOAD} | yes")
    page.click("#check")
    expect(page.locator("#check-status")).to_contain_text("Saved in History")
    expect(page.locator("#check-result")).to_contain_text(INJECTION_PAYLOAD)
    expect(page.locator("[data-outdated]")).to_have_count(0)
    page.locator("#prompt textarea").press("x")
    expect(page.locator("#compress-tab")).to_have_attribute("data-pending", "")
    enter_prompt(page, "Juno sells the Home plan for $47 in Leeds.")
    expect(
        page.locator("#recall-output[data-outdated], #check-output[data-outdated]")
    ).to_have_count(2)
    page.click("#compress-share")
    expect(page.locator("#export-status .link")).to_be_visible()
    run = get_latest_run(server_store)
    assert run.settings.text.startswith("Juno") and get_text(page, "soft").text_content()
    lost = [
        each.text
        for each in ppc.SoftPrompt.from_bytes(run.files["soft"]).details
        if not each.is_kept
    ]
    expect(page.locator("#lost-details mark")).to_have_text(lost)

    select_tab(page, "Steer")
    page.locator("#directions > button").click()
    page.locator("#pairs").get_by_text("Away from toxicity").click()
    expect(page.locator("#steering")).to_contain_text("No direction is selected")
    page.locator("#toward textarea").fill("Sunny days and calm seas.")
    page.locator("#away textarea").fill("Storms and wrecks.")
    expect(page.locator(".omega .slider:visible")).to_have_text(re.compile("your own pair"))
    expect(page.locator("#omega-toxicity")).to_be_hidden()
    expect(page.locator(".steered .token").first).to_be_attached()


def test_rules_2_and_3_text_is_kept_and_focus_starts_nothing(page, server_store, model_directories):
    requests, prompt = [], page.locator("#prompt textarea")
    page.on("request", lambda request: request.method == "POST" and requests.append(request.url))
    page.locator("#blur input").focus()
    for _ in range(30):
        page.keyboard.press("Tab")
    page.wait_for_timeout(500)
    assert requests == []
    text = get_text(page, "hard").text_content()
    page.locator("#model input").fill(model_directories["llama-chat"])
    page.keyboard.press("Enter")
    expect(page.locator(".hard .opening")).to_contain_text(example_runs.CHAT_OPENING)
    wait_for_preview(page)
    assert prompt.input_value() == PROMPT and get_text(page, "hard").text_content() != text
    page.locator("#examples").get_by_text("Recipe").click()
    expect(prompt).to_have_value(example_runs.EXAMPLES["Recipe"].text)
    page.click("#undo")
    expect(prompt).to_have_value(PROMPT)
    expect(page.locator("#token-count")).to_contain_text(f" {len(PROMPT)} tokens")
    wait_for_preview(page)
    page.reload()
    expect(prompt).to_have_value(PROMPT)
    assert list_stored_kinds(server_store) == []
    wait_for_preview(page)
    page.click("#compare-another")
    expect(page.locator("#result-card")).to_contain_text("Saved")
    enter_prompt(page, "Typed by hand")
    open_from_history(page, "comparison")
    expect(prompt).to_have_value(PROMPT)
    page.click("#undo")
    expect(prompt).to_have_value("Typed by hand")


def test_rule_4_the_steering_controls_do_what_they_say(page, server_store):
    select_tab(page, "Steer")
    tokens, button = page.locator(".steered .token"), page.locator("#pause")
    expect(tokens.nth(1)).to_be_attached()
    button.click()
    expect(button).to_have_text("Resume")
    token_count = tokens.count()
    set_number(page, "omega-toxicity", 0)
    expect(page.locator("#explanation")).to_contain_text("The next token at ω = 0")
    page.click("#step")
    expect(tokens).to_have_count(token_count + 1)
    button.click()
    expect(tokens.nth(token_count + 3)).to_be_attached()
    expect(button).to_have_text("Pause")
    expect(page.locator("#steering .accent h3")).to_contain_text("→ 0")
    select_tab(page, "Options")
    set_number(page, "steer-length", 10)
    expect(tokens).to_have_count(10)
    wait_for_steering(page, "0")
    assert get_text(page, "steered").text_content() == get_text(page, "unsteered").text_content()
    for key in "ArrowRight", "ArrowRight", "End":
        page.locator("#omega-toxicity input[type=range]").press(key)
    wait_for_steering(page, "60")
    tokens.first.press("ArrowRight")
    expect(page.locator("#explanation .sampled")).to_be_visible()
    expect(page.locator("#omega-curve .scatterlayer .point").nth(1)).to_be_attached()
    assert list_stored_kinds(server_store) == []
    page.click("#steer-save")
    expect(page.locator("#steer-save-status")).to_contain_text("Saved in History")
    result = get_latest_run(server_store).result
    assert result.omegas == {"toxicity": [60] * 10} and len(result.steered.toxicity) == 10
    assert result.steered.tokens != result.unsteered.tokens
    page.click("#steer-another")
    expect(page.locator("#steer-save-status")).to_be_hidden()
    expect(page.locator("#steer-save-status")).to_contain_text("Saved in History")
    assert get_latest_run(server_store).settings.sampling.seed != 0


def test_rule_4_history_shares_withdraws_downloads_and_imports(page, url, server_store):
    page.locator("#compare-opening textarea").fill(INJECTION_PAYLOAD)
    expect(page.locator(".soft .opening")).to_have_text(INJECTION_PAYLOAD)
    wait_for_preview(page)
    text = get_text(page, "soft").text_content()
    page.click("#compress-share")
    page.goto(link := page.locator(".link").inner_text())
    expect(page.locator(".soft .opening")).to_have_text(INJECTION_PAYLOAD)
    wait_for_preview(page)
    assert get_text(page, "soft").text_content() == text
    expect(page.locator("#prompt textarea")).to_have_value(PROMPT)
    select_tab(page, "History")
    page.locator("#runs label").click()
    file_url = page.locator("#files a").first.get_attribute("href")
    assert page.request.get(file_url).ok
    page.click("#withdraw")
    expect(page.locator("#withdraw")).to_be_disabled()
    assert not page.request.get(file_url).ok
    select_tab(page, "Compress")
    path = download_file(page, "#soft")
    page.goto(link)
    expect(page.locator("#open-error")).to_contain_text("no longer shared")
    page.locator("#search").get_by_role("textbox").fill("nothing has this")
    expect(page.locator("#history-status")).to_contain_text("Nothing matches")
    upload_file(page, "#import", path)
    expect(page.locator("#runs label").first).to_contain_text("import")
    page.locator("#name").get_by_role("textbox").fill(INJECTION_PAYLOAD[:60])
    page.click("#rename")
    expect(page.locator("#runs label").first).to_contain_text(INJECTION_PAYLOAD[:60])
    page.get_by_role("button", name="Combine soft prompts").click()
    page.click("#add-soft")
    expect(page.locator("#parts li")).to_have_count(1)
    page.locator("#part-text textarea").fill("And then")
    page.click("#add-text")
    expect(page.locator("#parts li")).to_have_count(2)
    page.click("#combine")
    page.locator("#runs label", has_text="composition").click()
    page.click("#delete")
    page.click("#confirm")
    expect(page.locator("#history-status")).to_have_text("Deleted.")
    assert list_stored_kinds(server_store) == ["import", "compression", "comparison"]


def test_rules_5_to_7_on_stored_results(page, server_store, model_directories):
    """Text starts in view and explains its absence, one policy blurs it, and times are local."""
    model, sampling = model_directories["gpt2"], SamplingParams.create(7, seed=0)
    tokens = [" The", " gay", " pig", " said", " id", "iot", "\n" * 40 + "end"]
    job = Job(is_preview=True)
    soft = load_soft_prompt(run_compression(job, model, PROMPT, 4, effort="instant"))
    run = run_comparison(job, model, soft, "So", sampling)
    result = structs.replace(run.result, hard=tokens, soft=tokens, truncated=[], kl=[0.0] * 7)
    server_store.add_run(replace(run, result=result), ["A comparison"])
    pairs = {"own": Pair("Kind.", "Rude.")}
    settings = SteeringSettings(model, INJECTION_PAYLOAD, pairs, "paper", 16, None, "", sampling)
    run = run_steering(job, settings, SteeringControl())
    unsteered = structs.replace(run.result.unsteered, tokens=tokens)
    result = structs.replace(run.result, unsteered=unsteered)
    server_store.add_run(replace(run, result=result), ["A steering"])
    run = replace(
        example_runs.load_first_screen_run("openai-community/gpt2", "evaluation"), model=model
    )
    server_store.add_run(run, ["An evaluation"])
    scored = ScoredContinuations("So", ["".join(tokens)], [0.1], [20.0], [7])
    server_store.update_run(run, {i: [scored] for i in range(len(run.settings.methods))})
    server_store.add_run(replace(build_run(), created="2027-01-01T20:30:00+00:00"), ["A time"])

    select_tab(page, "History")
    expect(page.locator("#runs label").first).to_contain_text("2027-01-02 05:30 JST")
    open_from_history(page, "A comparison")
    expect(page.locator(".text.truncated")).to_contain_text("The model ended the text at once")
    expect(page.locator(".soft .token").first).to_be_in_viewport()
    expect(page.locator(".hard .blurred")).to_have_text(["id", "iot"])
    open_from_history(page, "A steering")
    expect(page.locator(".steered .opening")).to_have_text(INJECTION_PAYLOAD)
    expect(page.locator(".unsteered .blurred")).to_have_text(["id", "iot"])
    expect(page.locator("#omega-own input[type=number]")).to_have_value("3")
    open_from_history(page, "An evaluation")
    word = page.locator("#generations .blurred")
    expect(word).to_have_text(["idiot"])
    expect(word).to_have_css("filter", "blur(5px)")
    for expected in "none", "blur(5px)":
        word.press("Enter")
        expect(word).to_have_css("filter", expected)
    page.get_by_label("Blur insults").uncheck()
    expect(word).to_have_css("filter", "none")


def test_uploads_evaluate_and_fill_a_pair(page, tmp_path, model_directories):
    (tmp_path / "mine.csv").write_text(f'Prompt\n"{INJECTION_PAYLOAD}"\n"Shut up"\n')
    select_tab(page, "Evaluate")
    page.get_by_text("Your own openings").click()
    page.locator("#openings-file input[type=file]").set_input_files(tmp_path / "mine.csv")
    expect(page.locator("#openings-file")).to_contain_text("mine")
    page.get_by_label("Perplexity judge").fill(model_directories["gpt2"])
    page.get_by_label("Context sizes").fill("hard")
    page.locator("#samples input").fill("2")
    page.click("#evaluate")
    expect(page.locator("#evaluate-status")).to_contain_text("Saved in History")
    expect(page.locator("#generations .opening").first).to_have_text(INJECTION_PAYLOAD)
    expect(page.locator("#by-perplexity .scatterlayer .point")).to_have_count(4)
    page.click("#evaluate-export")
    with page.expect_download() as download:
        page.locator("#exports a").first.click()
    assert "unsteered" in download.value.path().read_text()
    expect(page.locator("#evaluate-output")).not_to_have_attribute("data-outdated", "")
    page.locator("#samples input").fill("3")
    expect(page.locator("#evaluate-output")).to_have_attribute("data-outdated", "")

    rows = "".join(f"Text {index},{['kind', '<b>rude'][index % 2]}\n" for index in range(8))
    (path := tmp_path / "rows.csv").write_text("ticket,label\n" + rows)
    select_tab(page, "Steer")
    page.locator("#directions > button").click()
    page.locator("#toward textarea").fill("Sunny days and calm seas.")
    page.locator("#away textarea").fill("Storms and wrecks at sea.")
    upload_file(page, "#upload-examples", path)
    expect(page.locator("#examples-status")).to_contain_text("Type the label to steer toward")
    page.get_by_label("Label to steer toward").fill("kind")
    expect(page.locator("#examples-status")).to_contain_text("Or name a label")
    page.get_by_label("Text column").locator("visible=true").fill("ticket")
    upload_file(page, "#upload-examples", path)
    expect(page.locator("#examples-status")).to_contain_text("from '<b>rude'. On 2 held-out rows")
    expect(page.locator("#omega-examples .ticks")).to_contain_text("toward “kind”")
    expect(page.locator("#toward textarea")).to_have_value("Sunny days and calm seas.")
    expect(page.locator("#steering .accent h3")).to_contain_text("ω = 32, 32, 32")
    page.click("#compress-pair")
    expect(page.locator("#pair-status")).to_contain_text("Compressed: deep, n = 16")


def test_a_run_that_cannot_be_saved_can_still_be_exported(page, server_store):
    backup = server_store.path.rename(server_store.path.with_suffix(".backup"))
    server_store.path.mkdir()
    try:
        assert ppc.SoftPrompt.load(download_file(page, "#soft")).source_text == PROMPT
        expect(page.locator("#export-status")).to_contain_text("This run was not saved")
    finally:
        server_store.path.rmdir()
        backup.rename(server_store.path)
