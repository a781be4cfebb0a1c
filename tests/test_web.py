"""The web client, in Chromium, against the real binary."""

import json
import os
import subprocess
import sys

import pytest
from harness import MODELS, Server, evenly, eventually, tool
from playwright.sync_api import expect, sync_playwright

MARKUP = '<img src=x onerror="document.title=1"> <b>It\'s $HOME</b> 🌍 and by far the longest sentence.'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        expect.set_options(timeout=20_000)
        yield playwright.chromium.launch(executable_path=tool("chromium"), args=QUIET)


@pytest.fixture
def page(browser):
    """Any script error, or breach of the content policy, fails the test."""
    problems = []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda line: "Failed to load" in line.text or problems.append(line.text))
        yield page
    assert not problems


def writing(first, folder, *flags):
    """A server whose model goes on from `first`, whatever it is asked."""
    return evenly(folder, "{{ messages[0].content }}\n" + first, *flags)


def visit(page, server, document="Short one! " + MARKUP):
    page.goto(server.url)
    page.get_by_label("Document").fill(document)
    page.get_by_label("Question").fill("Which question is longer than every sentence in the text above? " * 3)


def press(page, name):
    page.get_by_role("button", name=name).click()


def answer(page):
    return page.get_by_role("region", name="Answer")


def test_the_first_click_works(page, qwen):
    page.goto(qwen.url)
    page.get_by_label("Most tokens").fill("16")
    press(page, "A warranty")
    expect(page.get_by_role("status")).to_contain_text("flagged")
    expect(page.get_by_label("λ, lambda")).to_have_value("0.5")
    assert answer(page).locator(".chunk").count() > 0


def test_pointing_or_tabbing_highlights_the_source_and_markup_stays_text(page, tmp_path):
    with writing("a", tmp_path) as server:
        visit(page, server, "🌍🌍🌍 Short! " + MARKUP)
        press(page, "Ask")
        expect(answer(page)).to_have_text("bcdefgh🌍jk")
        answer(page).locator(".chunk").first.hover()
        expect(page.locator("mark.best")).to_have_text(MARKUP)
        expect(page.locator("#evidence")).to_contain_text(MARKUP)
        assert page.locator("main img, main b").count() == 0 and page.title() == "game"

        page.get_by_label("Document").press("!")
        page.get_by_label("Document").press("Backspace")
        expect(page.locator("mark")).to_have_count(0)
        page.get_by_label("Side by side").press("Tab")
        expect(page.locator("mark.best")).to_have_text(MARKUP)
        assert "default-src 'none'" in server.http.get("/").headers["content-security-policy"]


def test_chunks_stream_in_and_stop_cancels(page, tmp_path):
    with writing("0", tmp_path) as server:
        visit(page, server)
        page.get_by_label("Most tokens").fill("190000")
        press(page, "Ask")
        expect(answer(page)).to_contain_text("1234567890" * 3)
        press(page, "Stop")
        expect(page.get_by_role("status")).to_have_text("Stopped.")
        eventually(lambda: 'finished_reason="abort"' in server.http.get("/metrics").text)

        press(page, "Ask")
        expect(answer(page)).to_contain_text("123")
        server.process.kill()
        expect(page.get_by_role("alert")).to_contain_text("broke before the answer was complete")


def test_a_regenerated_chunk_opens_to_its_attempts(page, tmp_path):
    with writing("A", tmp_path) as server:
        visit(page, server)
        page.get_by_label("λ, lambda").fill("1")
        page.get_by_label("Chunk size").fill("3")
        press(page, "Ask")
        answer(page).get_by_role("button", name="BCD").press("Enter")
        expect(page.locator("#evidence del")).to_have_text("BCD")
        expect(page.locator("#evidence")).to_contain_text("kept")


def test_side_by_side_marks_what_differs(page, qwen):
    visit(page, qwen)
    page.get_by_label("Mode", exact=True).select_option("steer")
    page.get_by_label("η, eta").fill("10")
    page.get_by_label("Most tokens").fill("32")
    page.get_by_label("Side by side").check()
    with page.expect_request(lambda request: "trace" in (request.post_data or "")) as sent:
        press(page, "Ask")
    expect(page.get_by_role("status")).to_contain_text("flagged")
    body, plain = sent.value.post_data_json | {"stream": False}, page.get_by_role("region", name="Mode off")
    texts = [
        qwen.ask(**body | change)["choices"][0]["message"]["content"]
        for change in ({}, {"game": {"mode": "off"}})
    ]
    assert [answer(page).text_content(), plain.text_content()] == texts and texts[0] != texts[1]
    assert answer(page).locator("ins").count() > 0 and plain.locator("del").count() > 0

    differences = "async (texts) => (await import('./web/diff.js')).differences(...texts)"
    assert page.evaluate(differences, ["It is 41 metres tall.", "It is very tall."]) == [[[6, 15]], [[6, 10]]]


def test_errors_appear_in_words_and_lose_nothing(page, qwen):
    visit(page, qwen, "word " * 2000)
    press(page, "Ask")
    expect(page.get_by_role("alert")).to_contain_text("maximum context length is 1024 tokens")
    expect(page.get_by_label("Document")).to_have_value("word " * 2000)
    page.get_by_label("η, eta").fill("11")
    press(page, "Summarize")
    expect(page.get_by_role("alert")).to_contain_text("from 0 to 10")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_as_people_save_it(page, qwen, encoding):
    visit(page, qwen)
    files = """(bytes) => {
        const data = new DataTransfer();
        data.items.add(new File([new Uint8Array(bytes)], "a.txt"));
        return data;
    }"""
    for data in "Café\r\n🌍".encode(encoding), b"%PDF\x00\xff":
        page.get_by_label("Document").dispatch_event(
            "drop", {"dataTransfer": page.evaluate_handle(files, list(data))}
        )
        expect(page.get_by_label("Document")).to_have_value("Café\n🌍")
    expect(page.get_by_role("alert")).to_contain_text("a.txt is not plain text")


def test_the_key_the_second_tab_and_both_snippets_work(page, tmp_path):
    def output_of_snippets():
        for name, program in ("curl", "bash"), ("Python", sys.executable):
            page.evaluate("navigator.clipboard.writeText('')")
            press(page, f"Copy as {name}")
            snippet = eventually(lambda: page.evaluate("navigator.clipboard.readText()"))
            assert "sesame" not in snippet
            yield subprocess.check_output(
                [program, "-c", snippet], env=os.environ | {"GAME_API_KEY": "sesame"}, text=True
            )

    with writing("U", tmp_path, "--api-key", "sesame") as server:
        visit(page, server)
        page.get_by_label("API key").fill("wrong")
        press(page, "Connect")
        expect(page.get_by_role("alert")).to_have_text("The API key is wrong.")
        page.get_by_label("API key").fill("sesame")
        press(page, "Ask")
        expect(answer(page)).to_have_text("VWXYZ")
        assert all("VWXYZ" in output for output in output_of_snippets())

        page.get_by_role("tab", name="Write").press("ArrowRight")
        page.get_by_label("Response to check").fill("<i>So</i> 東京.")
        press(page, "Check")
        expect(answer(page)).to_have_text("<i>So</i> 東京.")
        answer(page).locator(".chunk").last.hover()
        expect(page.locator("mark.best")).to_have_text(MARKUP)
        from_curl, from_python = output_of_snippets()
        assert json.loads(from_curl)["object"] == "score" and "'<i>So</i'" in from_python


def test_a_phone_needs_no_sideways_scrolling_and_a_server_with_no_profile_still_answers(page):
    page.set_viewport_size({"width": 320, "height": 640})
    with Server("--model", MODELS / "qwen2", "--mode", "off") as server:
        visit(page, server, "x" * 300)
        page.get_by_label("Side by side").check()
        press(page, "Ask")
        expect(page.get_by_role("status")).to_contain_text("Done.")
    assert page.evaluate("document.documentElement.scrollWidth") == 320
