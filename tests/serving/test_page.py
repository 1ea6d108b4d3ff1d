"""The page for the bench, in a real browser. With ALMA_SCREENS, each screen is saved in that folder."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pytest
from playwright.sync_api import expect, sync_playwright

from alma_lightning import ALMAController, Cascade, load
from tests.support import ROOT, trainer, with_stored_classifier

NASTY = '<img src=x onerror="window.hit=1"> 蜂/#%'
WIDTHS = {"wide": 1100, "narrow": 360}


@contextmanager
def opened(client):
    """It may load nothing from elsewhere, and no script may fail."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        page, asked, errors = playwright.chromium.launch(executable_path=chromium).new_page(), [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(client.address)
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


def measure(page, modality, case):
    """By keyboard alone, but for choosing a file."""
    heading = page.get_by_role("heading", name=f"Measure {modality['name']}, at a price of {modality['cost']:.2f}")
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
    expect(page.locator(".steps > li")).to_have_count(len(decided.bought.split("|")))
    promise = {"yes": "The promise covers", "no": "No promise covers"}[decided.promised]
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
        shows(page, "Open cases", "empty")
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
    assert [file.read_bytes() for file in Path("log.sqlite.files").glob("*/*")] == [Path(case.file).read_bytes()]


def test_a_case_outlives_a_restart_a_slip_and_a_failed_test(serve, run):
    client = serve(run / "alma.ckpt")
    look, scale, lab = client.ask("/model")["modalities"]
    with opened(client) as page:
        start(page, NASTY)
        measure(page, look, {"length": 5.5, "colour": "blue"})
        serve.stop()
        page.get_by_role("button", name="It failed").first.click()
        shows(page, "The service does not answer", "down")
        client = serve(run / "alma.ckpt", port=client.port)
        page.goto(client.address)
        shows(page, NASTY, "waiting")
        page.get_by_role("link", name=NASTY).click()
        page.get_by_label("weight").fill("heavy")
        page.keyboard.press("Enter")
        shows(page, 'The cell in column "weight"', "slip")
        expect(page.get_by_label("weight")).to_have_value("heavy")
        page.get_by_role("button", name="It failed").first.click()
        measure(page, lab, {"gene_a": 0, "gene_b": 1})
        shows(page, f'The measurement "{scale["name"]}" failed.', "failed")
        expect(page.locator("main")).to_contain_text("Answer: bee")
        expect(page.locator("main")).to_contain_text("No promise covers")
        page.get_by_label("kind, once it is known").select_option("bee")
        page.get_by_role("button", name="Save the outcome").click()
        shows(page, "The outcome is saved", "outcome")
        page.get_by_role("link", name="all cases").click()
        shows(page, "1 with a known outcome", "monitor")
        with page.expect_download() as download:
            page.get_by_role("button", name="Download").click()
        assert pd.read_csv(download.value.path()).specimen.tolist() == [NASTY]
        assert page.evaluate("window.hit") is None


def test_the_page_asks_for_the_token(serve, run):
    with opened(client := serve(run / "alma.ckpt", token="secret")) as page:
        for token, words in {"wrong": "That token is not", "secret": "Open cases"}.items():
            page.get_by_label("Token").fill(token)
            page.keyboard.press("Enter")
            shows(page, words, f"token-{token}")
        page.goto(f"{client.address}docs")
        shows(page, "POST /decide", "docs")
