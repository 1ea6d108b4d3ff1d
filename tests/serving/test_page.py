"""The page for the bench, in a real browser. With ALMA_SCREENS, each screen is saved in that folder."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from alma_lightning import ALMAController, Cascade, load
from alma_lightning.report.words import money
from tests.serving.bench import cells_of, logged
from tests.serving.test_history import CHART
from tests.serving.test_routes import as_sent, outcomes
from tests.support import MODALITIES, ROOT, config, specimens, succeeds, trainer, with_stored_classifier

NASTY = '<img src=x onerror="window.hit=1"> 蜂/#%'
EVERY_KIND = ROOT / "tests" / "format-2" / "every-kind" / "alma.ckpt"
WIDTHS = {"wide": 1100, "narrow": 360}


@contextmanager
def opened(client, query=""):
    """It may load nothing from elsewhere, and no script may fail."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        page, asked, errors = playwright.chromium.launch(executable_path=chromium).new_context().new_page(), [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.set_default_timeout(20_000)
        page.goto(client.address + query)
        yield page
        assert all(url.startswith((client.address, f"blob:{client.address}", "data:")) for url in asked) and not errors


def shows(page, words, screen):
    """And it fits a phone."""
    expect(page.locator("body")).to_contain_text(words, timeout=20_000)
    for name, width in WIDTHS.items():
        page.set_viewport_size({"width": width, "height": 500})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        if folder := os.environ.get("ALMA_SCREENS"):
            page.screenshot(path=Path(folder) / f"{screen}-{name}.png", full_page=True)


def start(page, name):
    """By keyboard alone."""
    expect(page.get_by_label("Case id")).to_be_focused()
    page.keyboard.type(name)
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Start this case")).to_be_focused()
    page.keyboard.press("Enter")


def press(page, name, within=None):
    (within or page).get_by_role("button", name=name, exact=True).first.click()


def confirm(page, name):
    press(page, name, page.get_by_role("dialog"))


def form(page, modality):
    """Unfolded."""
    found = page.get_by_role("form", name=modality, exact=True, include_hidden=True)
    found.evaluate("form => { for (let up = form; up; up = up.parentElement) up.open = true }")
    return found


def go_to(page, name):
    page.evaluate("name => location.hash = name", name)
    expect(page.get_by_role("heading", level=1)).to_contain_text(name or "Cases")


def measure(page, modality, case):
    """By keyboard alone, but for choosing a file."""
    heading = page.get_by_role("heading", name=f"Measure {modality['name']}, at a price of {money(modality['cost'])}")
    expect(heading).to_be_visible(timeout=20_000)
    for column in modality["columns"]:
        cell = case[column]
        if modality["kind"] == "image":
            page.locator(":focus").set_input_files(cell)
        else:
            page.keyboard.type(str(cell.tolist() if modality["kind"] == "array" else cell))
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(heading).to_be_hidden(timeout=20_000)


def goes_to_a_decision(page, client, case, checkpoint, screen):
    decided = load(checkpoint).decide(pd.DataFrame([case])).iloc[0]
    modalities = {each["name"]: each for each in client.ask("/model")["modalities"]}
    for name in decided.bought.split("|"):
        shows(page, f"Measure {name},", f"{screen}-{name}")
        measure(page, modalities[name], case)
    shows(page, f"Answer: {decided.label}" if decided.label else "No answer", f"{screen}-decided")
    expect(page.locator(".results > li")).to_have_count(len(decided.bought.split("|")))
    promise = {"yes": "The guarantee covers", "no": "No guarantee covers"}[decided.promised]
    expect(page.locator("main")).to_contain_text(promise)
    return decided


@pytest.mark.slow
def test_a_thyroid_case_goes_from_nothing_to_a_decision(serve, real):
    source = real.thyroid()
    trainer(callbacks=[ALMAController()]).fit(Cascade(alpha=0.015), datamodule=source)
    client, case = (
        serve("out/alma.ckpt"),
        pd.read_csv(source.path, dtype="str").query("`class` == '1'").iloc[0],
    )
    with opened(client) as page:
        shows(page, "Find a case", "empty")
        start(page, "T-1")
        assert "TSH" in goes_to_a_decision(page, client, case, "out/alma.ckpt", "thyroid").bought


@with_stored_classifier
def test_a_case_with_a_photo_goes_from_nothing_to_a_decision(serve):
    shutil.copytree(ROOT / "tests" / "format-2" / "every-kind", ".", dirs_exist_ok=True)
    client, bought = serve("alma.ckpt"), pd.read_parquet("decisions.parquet").bought
    case = pd.read_parquet("cases.parquet")[bought.str.endswith("photo")].iloc[0]
    with opened(client) as page:
        start(page, "P-1")
        goes_to_a_decision(page, client, case, "alma.ckpt", "photo")
        page.wait_for_function("() => document.querySelector('.results img').naturalWidth")
    assert [file.read_bytes() for file in Path("log.sqlite.files").glob("*/*")] == [Path(case.file).read_bytes()]


def test_a_case_is_worked_by_keyboard_alone_and_no_banner_hides_the_focus(serve, run):
    client = serve(run / "alma.ckpt")
    look, _, lab = client.ask("/model")["modalities"]
    is_in_view = """element => { const box = element.getBoundingClientRect()
        return element.contains(document.elementFromPoint(box.x + 5, box.y + box.height / 2)) }"""

    def tab_to(target, *keys, key="Tab"):
        expect(target).to_be_visible()
        for _ in range(40):
            if target.evaluate("element => element === document.activeElement"):
                break
            page.keyboard.press(key)
        expect(target).to_be_focused()
        assert target.evaluate(is_in_view)
        for each in keys:
            page.keyboard.press(each)

    with opened(client) as page:
        page.set_viewport_size({"width": WIDTHS["narrow"], "height": 500})
        start(page, "7")
        measure(page, look, {"length": 5.5, "colour": "blue"})
        tab_to(page.get_by_role("button", name="It failed").first, "Enter")
        tab_to(page.get_by_role("button", name="scale failed"), "Enter")
        measure(page, lab, {"gene_a": 0, "gene_b": 1})
        expect(page.locator("main")).to_contain_text("Answer: bee")
        tab_to(page.get_by_label("kind, once it is known"), *"bee", "Enter")
        expect(page.locator("#notice")).to_have_text("The outcome is saved.")
        tab_to(page.get_by_text("Correct lab"), "Enter", key="Shift+Tab")
        tab_to(page.get_by_label("gene_b"), "2", "Enter")
        expect(page.locator("main")).to_contain_text("gene_b: changed from 1 to 2")
        tab_to(page.get_by_role("button", name="Cancel this case"), "Enter")
        tab_to(page.get_by_role("dialog").get_by_role("button").last, "Enter")
        tab_to(page.get_by_role("button", name="Restore it"), "Enter")
        expect(page.locator("main")).to_contain_text("Answer: bee")
    assert cells_of(client, "7").items() >= {"weight": "failed", "gene_b": "2", "kind": "bee"}.items()


@pytest.mark.slow
def test_a_case_outlives_a_restart_a_slip_and_a_failed_test(serve, run):
    client = serve(run / "alma.ckpt")
    look, scale, lab = client.ask("/model")["modalities"]
    with opened(client) as page:
        start(page, NASTY)
        measure(page, look, {"length": 5.5, "colour": "blue"})
        serve.stop()
        page.get_by_label("weight").fill("heavy")
        page.keyboard.press("Enter")
        shows(page, "The service does not answer", "down")
        client = serve(run / "alma.ckpt", port=client.port)
        page.goto(client.address)
        shows(page, NASTY, "waiting")
        page.get_by_role("link", name=NASTY).click()
        expect(page.get_by_label("weight")).to_have_value("heavy")
        for slip, words in {"heavy": '"heavy" is not a number', "n/a": "It needs a value"}.items():
            page.get_by_label("weight").fill(slip)
            page.keyboard.press("Enter")
            shows(page, words, "slip")
            expect(page.get_by_label("weight")).to_have_attribute("aria-invalid", "true")
            expect(page.get_by_label("weight")).to_be_focused()
        page.get_by_role("button", name="It failed").first.dblclick()
        shows(page, "Did scale fail", "confirm")
        page.keyboard.press("Escape")
        assert "weight" not in cells_of(client, NASTY)
        press(page, "It failed")
        confirm(page, "scale failed")
        measure(page, lab, {"gene_a": 0, "gene_b": 1})
        shows(page, f'The measurement "{scale["name"]}" failed.', "failed")
        expect(page.locator("main")).to_contain_text("Answer: bee")
        expect(page.locator("main")).to_contain_text("No guarantee covers")
        page.get_by_label("kind, once it is known").fill("Bee")
        page.keyboard.press("Enter")
        shows(page, "The outcome is saved", "outcome")
        page.get_by_label("kind, once it is known").fill("")
        page.keyboard.press("Enter")
        shows(page, "or take it back", "no-outcome")
        page.get_by_role("link", name="all cases").click()
        shows(page, "1 with a known outcome", "monitor")
        for button, (column, last) in {"outcomes": ("specimen", NASTY), "decisions": ("label", "bee")}.items():
            with page.expect_download() as download:
                page.get_by_role("button", name=button).click()
            assert pd.read_csv(download.value.path())[column].iloc[-1] == last
        assert page.evaluate("window.hit") is None


def test_a_correction_keeps_every_result_in_view_and_a_refused_one_changes_nothing(client):
    client.decide(CHART | {"weight": 0.5, "gene_a": 0, "gene_b": 1})
    with opened(client, "#7") as page:
        form(page, "lab").get_by_label("gene_b").fill("2o0")
        page.keyboard.press("Enter")
        shows(page, 'Nothing was saved. In the field "gene_b"', "refused")
        assert cells_of(client, "7")["gene_b"] == "1"
        expect(page.get_by_text("A correction is not saved yet")).to_be_visible()
        form(page, "look").get_by_label("length").fill("7,5")
        page.keyboard.press("Enter")
        shows(page, "length: changed from 5.5 to 7.5", "corrected")
        expect(page.locator(".results > li").last).to_contain_text("The route did not ask for it")
        expect(page.locator("main")).to_contain_text(f"Spent so far: {sum(each['cost'] for each in MODALITIES):.2f}")
        expect(page.get_by_label("gene_b")).to_have_value("2o0")
        press(page, "Take back", form(page, "lab"))
        confirm(page, "Take it back")
        shows(page, "It is taken back", "taken-back")
    assert set(cells_of(client, "7")) == {"length", "colour", "weight"}


def test_a_second_tab_is_told_what_changed_and_keeps_what_was_typed(client):
    client.decide(CHART)
    with opened(client, "#7") as page:
        page.get_by_label("weight").fill("0.2")
        other = page.context.new_page()
        other.goto(page.url)
        other.get_by_label("weight").fill("0.9")
        other.keyboard.press("Enter")
        expect(other.locator("#notice")).to_have_text("Saved.")
        page.keyboard.press("Enter")
        shows(page, "Changed since you opened it", "stale")
        expect(page.locator(".box .history")).to_contain_text("weight: 0.9")
        expect(page.get_by_label("weight")).to_have_value("0.2")
        assert cells_of(client, "7")["weight"] == "0.9"
        page.get_by_label("weight").press("Enter")
        shows(page, "weight: changed from 0.9 to 0.2", "stale-saved")


@pytest.mark.slow
def test_saving_one_of_two_requested_forms_leaves_the_other(serve):
    modalities = [MODALITIES[0] | {"given": True}, *MODALITIES[1:]]
    terms = {"order": "adaptive", "max_requests": 1, "alpha": 0.02}
    succeeds("fit", "--config", config(specimens(1000), terms, modalities=modalities))
    client = serve("out/alma.ckpt")
    cases = client.decide(*({"length": length / 10, "colour": "green"} for length in range(48, 73, 3)))
    case = next(case for case in cases if "|" in case["next_modality"])
    with opened(client, f"#{case['id']}") as page:
        first, second = (form(page, name).get_by_role("textbox").first for name in case["next_modality"].split("|")[:2])
        second.fill("0.25")
        first.fill("0.5")
        first.press("Enter")
        shows(page, "Saved.", "two-forms")
        expect(second).to_have_value("0.25")


@with_stored_classifier
@pytest.mark.slow
def test_a_slow_save_stays_with_its_case_and_a_large_photo_is_shrunk(serve):
    client, held = serve(EVERY_KIND), []
    client.decide({"id": "slow"}, {"id": "quick"})
    Image.new("L", (12_000, 9000), 200).save("phone.jpg")  # past the service's limit
    with opened(client, "#slow") as page:
        page.route("**/bench/case?", held.append, times=1)
        form(page, "photo").get_by_label("file").set_input_files("phone.jpg")
        with page.expect_request("**/bench/case?"):
            press(page, "Save the results", form(page, "photo"))
        shows(page, "Saving…", "saving")
        go_to(page, "quick")
        page.get_by_label("lat", exact=True).fill("1° 30' N")
        page.keyboard.press("Enter")
        shows(page, "lat: 1.5", "other-case")
        held[0].continue_()
        shows(page, "Case slow: Saved.", "saved-elsewhere")
        expect(page.get_by_role("heading", level=1)).to_have_text("Case quick")
    succeeds("backup", "--log", "log.sqlite", "--output", "copy.sqlite")
    copied = cells_of(serve(EVERY_KIND, log="copy.sqlite"), "slow")["file"]
    with Image.open(copied) as photo:
        assert photo.size == (2048, 1536) and "copy.sqlite.files" in copied


def test_the_order_and_the_stratum_can_be_seen_and_changed(serve, orders):
    client = serve(orders)
    with opened(client, "#P") as page:
        page.get_by_label("ward").select_option("north")
        shows(page, "There is no case P", "new")
        press(page, "Start this case")
        confirm(page, "Go back")
        assert logged(client).empty
        press(page, "Start this case")
        confirm(page, "None was ordered")
        measure(page, client.ask("/model")["modalities"][0], {"age": 58, "sex": "male"})
        shows(page, "might settle it", "suggested")
        suggested = client.case("P")["decision"]["next_modality"]
        press(page, f"Add {suggested} to the order")
        shows(page, f"Measure {suggested},", "added")
        expect(page.get_by_label(f"{suggested} (added)")).to_be_checked()
        page.get_by_label("ward").select_option("south")
        press(page, "Save these")
        shows(page, "ward: changed from north to south", "moved")
    assert cells_of(client, "P")["ordered"] == f"+{suggested}"


def test_cases_are_found_paged_and_cancelled_and_an_alarm_is_on_every_screen(client):
    later = specimens(300, 1)
    name = next(case["id"] for case in client.decide(*as_sent(later, client)) if case["promised"] == "yes")
    client.ask("/outcomes", outcomes(later.assign(kind=later.kind.to_numpy()[::-1])))
    with opened(client) as page:
        page.get_by_label("Show").select_option("closed")
        for count in (20, 40):
            expect(page.locator(".cases li")).to_have_count(count)
            press(page, "Show older ones")
        expect(page.locator(".cases li")).to_have_count(60)
        assert page.locator(".cases b").all_inner_texts() == later.specimen[::-1][:60].tolist()
        page.get_by_label("Search all ids").fill("0299")
        expect(page.locator(".cases b")).to_have_text(["10299"])
        for screen, words in {"": "Find a case", "1029x": "10299", name: "No guarantee covers"}.items():
            go_to(page, screen)
            shows(page, words, f"alarm-{screen}")
            expect(page.locator("#alarm")).to_be_in_viewport()
        press(page, "Cancel this case")
        confirm(page, "Cancel the case")
        shows(page, "This case was cancelled", "cancelled")
        assert client.ask("/monitor")["cases"] == 299
        press(page, "Restore it")
        shows(page, "Answer:", "restored")


def test_an_outcome_is_suggested_and_a_new_class_is_confirmed(serve):
    client = serve(ROOT / "tests" / "format-2" / "species" / "alma.ckpt")
    client.decide({"id": "7"})
    with opened(client, "#7") as page:
        outcome = page.get_by_label("once it is known")
        outcome.fill("g1 s")
        fitting = [name for name in client.service.model.classes if name.startswith("G1 s")]
        assert page.locator("datalist option").evaluate_all("all => all.map(one => one.value)") == fitting
        for answer, kept in {"Go back": [], "It is a new class": ["G1 s0x"]}.items():
            outcome.fill("G1 s0x")
            outcome.press("Enter")
            shows(page, "? If it is a new class", "new-class")
            confirm(page, answer)
            kept and shows(page, "The outcome is saved", "new-class-saved")
            assert list(cells_of(client, "7").values()) == kept


def test_a_yes_or_no_column_is_a_menu_even_if_training_hardly_saw_a_yes(serve):
    table = specimens().assign(rare=["t"] + ["f"] * 399, flag=[0, 1] * 200)
    succeeds("fit", "--config", config(table, modalities=[{"name": "chart", "cost": 1, "columns": ["rare", "flag"]}]))
    client = serve("out/alma.ckpt")
    client.decide({"id": "7"})
    with opened(client, "#7") as page:
        expect(page.get_by_label("rare").get_by_role("option")).to_have_text(["", "f", "t"])
        expect(page.get_by_label("flag").get_by_role("option")).to_have_text(["", "0", "1"])


def test_the_page_takes_the_token_from_its_link_or_asks_for_it(serve, run):
    with opened(client := serve(run / "alma.ckpt", token="secret"), "?token=wrong") as page:
        shows(page, "That token is not", "token")
        assert page.url == client.address
        page.get_by_label("Token").fill("secret")
        page.keyboard.press("Enter")
        shows(page, "Find a case", "token-right")
        page.goto(f"{client.address}docs")
        shows(page, "POST /decide", "docs")
