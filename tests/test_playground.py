"""The playground and the API page in headless Chromium. CHROMIUM may name the program."""

import json
import os
import shlex
import shutil

import pytest

from served import Gate, chooser, classifier, embedder, filler, one_of_each, serving, until, writer

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

MARKUP = "<img src=x onerror=alert(1)><b>it's</b>"


@pytest.fixture(scope="module")
def browser():
    if not (program := os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    expect.set_options(timeout=120_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"], timeout=300_000)


@pytest.fixture(scope="module")
def tab(browser):
    tab = browser.new_page()
    tab.set_default_timeout(120_000)
    return tab


@pytest.fixture
def page(tab):
    """Fails the test on a script's error, on a request for anything outside, and on text that became markup."""
    faults, requests = [], []
    listeners = {"pageerror": lambda error: faults.append(error), "request": lambda each: requests.append(each.url)}
    for event, listener in listeners.items():
        tab.on(event, listener)
    yield tab
    assert not tab.locator("main img").count()
    assert not faults and len({url.split("/")[2] for url in requests}) == 1
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)


@pytest.fixture(scope="module")
def server():
    with serving(one_of_each()) as client:
        yield client


def run(page, server, name, **fields):
    page.goto(f"{server.url}/#{name}")
    expect(page.locator("h2")).to_have_text(name)
    for field, text in fields.items():
        page.fill(f"[name={field}]", text)
    page.click("button.primary")
    page.wait_for_selector(".facts, .error")


def test_entities_are_marked_by_code_point_and_the_curl_line_repeats_the_request(page, server):
    text = f"🙂🙂 {MARKUP} Zed saw Quito"
    run(page, server, "ner", text=text)
    expect(page.locator("mark")).to_have_text(["ZedPER", "QuitoLOC"])
    expect(page.locator(".passage")).to_contain_text(MARKUP)
    expect(page.locator(".facts")).to_contain_text("tokens")
    words = shlex.split(page.inner_text(".curl pre"))
    assert (words[:2], json.loads(words[-1])) == (["curl", f"{server.url}/models/ner"], {"inputs": text})


def test_keys_type_into_the_form_and_ctrl_enter_sends_it(page, server):
    run(page, server, "ner", text="Zed")
    page.focus("[name=text]")
    page.keyboard.press("End")
    page.keyboard.type(" saw\nQuito")
    assert page.input_value("[name=text]") == "Zed saw\nQuito"
    page.keyboard.press("Control+Enter")
    expect(page.locator("mark")).to_have_text(["ZedPER", "QuitoLOC"])


def test_the_answer_is_marked_in_its_context(page, server):
    run(page, server, "qa", question="Where?", context=f"🙂 {MARKUP} in Quito.")
    expect(page.locator(".passage mark")).to_have_text("Quito")


def test_the_heat_map_and_the_warning_of_cut_text(page, server):
    run(page, server, "vectors", texts=f"{MARKUP}\n\n{MARKUP}\n" + "tide " * 99)
    cells = page.locator(".heat td").all_inner_texts()
    assert len(cells) == 9 and cells[0] == cells[1] == cells[8] == "1.00" != cells[2]
    expect(page.locator(".warning")).to_contain_text("1 of the inputs")


def test_bars_options_and_errors(page, server):
    run(page, server, "mood", text="+ +")
    expect(page.locator(".bars")).to_have_text("GOOD81.8%BAD18.2%")
    run(page, server, "rerank", text="q", text_pair=f"{MARKUP}\n+ +")
    expect(page.locator(".bars")).to_have_text(f"+ +2.000{MARKUP}0.000")
    run(page, server, "mlm", text="no mask")
    expect(page.locator(".error")).to_contain_text("it has no mask")
    page.click("summary:text('Options')")
    page.locator("[name=top_k]").press_sequentially("2e")
    page.click("button.primary")
    expect(page.locator(".error")).to_have_text("top_k must be a number.")
    page.fill("[name=top_k]", "2")
    page.locator(".example").last.click()
    expect(page.locator(".output h3")).to_have_text(["Mask 1", "Mask 2"])
    expect(page.locator(".bar")).to_have_count(4)


def test_chat_streams_remembers_and_stops(page):
    gate, first = Gate(), f"u:Ha</s>\n\na:{MARKUP}"
    models = {"chat": writer(f"{first}</s>\n\nu:More</s>\n\na:" + "b" * 99, gate=gate), "gpt": writer(template=None)}
    with serving(models) as server:
        run(page, server, "chat", message="Ha")
        gate.shut()
        page.fill("[name=message]", "More")
        page.press("[name=message]", "Enter")
        gate.let(3)
        expect(page.locator(".chat p")).to_have_text(["Ha", MARKUP, "More", "bbb"])
        page.click("text=Stop >> visible=true")
        expect(page.locator(".facts")).to_have_text("Stopped")
        until(lambda: server.service.models["chat"].model.pipeline.scheduler._running[0].job.cancelled)
        gate.open()
        run(page, server, "gpt", text="Say:")
        expect(page.locator(".passage mark")).to_have_text(" 🦉 猫")


def test_another_plugin_gets_a_general_form(page, install):
    install("taskzoo-choice", "[taskzoo.tasks]\nchoice = taskzoo_choice\n")
    with serving({"pick": chooser()}) as server:
        run(page, server, "pick", choices="a, b")
        expect(page.locator(".error")).to_contain_text("choices must be JSON")
        run(page, server, "pick", choices='["a", "b", "c +"]')
        assert json.loads(page.inner_text(".output pre"))["index"] == 2


def test_markup_in_a_bundles_labels_and_in_a_servers_message_stays_text(page):
    with serving({"m": classifier([MARKUP, "BAD"]), "mlm": filler()}) as server:
        run(page, server, "m", text="+")
        expect(page.locator(".bars")).to_contain_text(MARKUP)
        run(page, server, "mlm", text="a [MASK]")
        page.click("summary:text('Options')")
        page.fill("[name=targets]", MARKUP)
        page.click("button.primary")
        expect(page.locator(".error")).to_contain_text("<img src=x")


def test_it_asks_for_the_key_and_never_shows_it(page):
    with serving({"m": embedder()}, key="sesame") as server:
        page.goto(server.url)
        for key, then in (("wrong", ".error"), ("sesame", ".example")):
            page.fill("[name=key]", key)
            page.press("[name=key]", "Enter")
            page.wait_for_selector(then)
        run(page, server, "m")
        assert "$TASKZOO_API_KEY" in page.inner_text(".curl") and "sesame" not in page.content()


def test_the_api_page_lists_and_sends_requests(page, server):
    page.goto(f"{server.url}/docs")
    operation = page.locator(".operation", has_text="/models/rerank/rerank")
    operation.locator("summary").click()
    expect(operation.locator(".fields")).to_contain_text("raw_scores")
    operation.locator("text=Send this").click()
    expect(operation.locator(".reply")).to_contain_text('"index":1')
    # The scripted decoder does not know the example's prompt, and OpenAI's errors have a shape of their own.
    operation = page.locator(".operation", has_text="/v1/completions")
    operation.locator("summary").click()
    operation.locator("text=Send this").click()
    expect(operation.locator(".reply")).to_contain_text("NaN")
