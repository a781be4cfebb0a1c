"""`game calibrate` on a tiny random model, with a judge that has a rule it can learn."""

import gzip
import json
import random
import zlib

import pytest
from harness import MODELS, Server, fails, game, import_lens, succeeds, user
from judge_server import JudgeServer, no_digits, no_long_documents, verdict

MODEL = ["--model", MODELS / "qwen2", "--weights", "f32", "--threads", 1]
WORDS = ["zebra", "quartz", "harbour", "violin", "Lima", "1871", "café", "north", "eleven", "moss"]


def text(rng, words):
    return " ".join(rng.choices(WORDS, k=words)) + "."


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def documents(folder, count=150):
    rng = random.Random(0)
    forms = [
        lambda words: {"context": text(rng, words)},
        lambda words: {"context": f"{text(rng, words)}\n\n{text(rng, 2)}", "question": text(rng, 3)},
        lambda words: {"prompt": text(rng, words)},
        lambda words: {"messages": user(text(rng, words))},
    ]
    return write(folder / "documents.jsonl", [forms[i % 4](rng.choice([6, 50])) for i in range(count)])


def command(data, out, judge, *flags):
    return [
        "calibrate",
        *MODEL,
        "--data",
        data,
        "--out",
        out,
        "--judge",
        judge.url,
        "--max-tokens",
        16,
        *flags,
    ]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    with JudgeServer() as judge:
        flags = command(documents(folder), folder / "profile.json", judge, "--judge-concurrency", 3)
        result = game(*flags, env={"GAME_JUDGE_API_KEY": "sesame"})
    assert result.returncode == 0, result.stderr
    return folder / "profile.json", result, judge


def test_a_profile_holds_its_results_and_nothing_private(made):
    path, result, judge = made
    profile = json.loads(path.read_text())
    assert profile["results"]["chunk AUROC"] > 0.6 and 0 < profile["results"]["flag precision"] <= 1
    assert (len(profile["detector"]["weights"]), len(profile["lookback_detector"]["weights"])) == (66, 8)
    assert [(file["name"], file["rows"]) for file in profile["data"]] == [("documents.jsonl", 150)]
    assert "model-labelled by strict" in profile["origin"] and "under 1000" in result.stderr
    for private in "zebra", "sesame", "127.0.0.1", str(path.parent), str(MODELS):
        assert private not in path.read_text()
    assert (judge.keys, judge.most_running) == ({"Bearer sesame"}, 3) and "sesame" not in result.stderr
    assert len({json.dumps(material) for material in judge.asked}) == len(judge.asked)


def test_the_profile_serves_answer_scores_and_warnings(made):
    with Server(*MODEL, "--profile", made[0]) as server:
        ask = {"messages": user(text(random.Random(1), 8)), "max_tokens": 12, "n": 2}
        reply, frames = server.ask(**ask)["game"], server.frames(**ask)
        assert [answer["choice"] for answer in reply["answers"]] == [0, 1] and "warnings" not in reply
        last = [frame["game"] for frame in frames if frame["choices"][0]["finish_reason"]]
        assert len(last) == 2 and all(
            [answer] in [game["answers"] for game in last] for answer in reply["answers"]
        )
        assert sum("answers" in frame.get("game", {}) for frame in frames) == 2

        outside = server.ask(prompt="A", temperature=1.5, game={"chunk_size": 3})["game"]["warnings"]
        assert [warning.split(" is ")[0] for warning in outside] == [
            "chunk_size",
            "temperature",
            "the prompt's length in tokens",
        ]
        # A mode that a request names has its own λ, even where the default mode never retries.
        doubtful = {"messages": user(text(random.Random(1), 50)), "max_tokens": 8}
        replies = [server.ask(**doubtful, game={"mode": mode}) for mode in ("steer", "edit")]
        assert [reply["game"]["chunks"][0]["attempts"] for reply in replies] == [1, 2]


def test_refining_goes_on_from_the_edit_and_keeps_the_detector_for_responses(made, tmp_path):
    before = json.loads(made[0].read_text())
    # Far more than one pass could learn, so it can only have been carried over.
    before["learned_edit"][0][0] = [0, 0, 3, 0]
    before["response_detector"] = {"detector": before["detector"], "flag_below": 0.25}
    before["coverage"]["prompt_tokens"] = [1, 999]
    (base := tmp_path / "base.json").write_text(json.dumps(before))
    data, out = documents(tmp_path), tmp_path / "out.json"
    with JudgeServer() as judge:
        succeeds(*command(data, out, judge, "--refine", "--profile", base, "--seed", 1))
        assert "needs a profile with a learned edit" in fails(*command(data, out, judge, "--refine"))
        assert "cannot go with" in fails(*command(data, out, judge, "--refine", "--preset", "paper"))
    after = json.loads(out.read_text())
    assert after["learned_edit"] != before["learned_edit"] and after["detector"] != before["detector"]
    assert after["learned_edit"][0][0] == pytest.approx([0, 0, 3, 0], abs=0.5)
    assert after["response_detector"]["flag_below"] == 0.25 and after["data"] == before["data"]
    assert after["coverage"]["prompt_tokens"] == [1, 999]
    assert after["origin"].startswith(before["origin"]) and "Refined" in after["origin"]


def test_a_second_pass_draws_anew_and_is_recorded(made, tmp_path):
    data, out = documents(tmp_path), tmp_path / "out.json"
    with JudgeServer() as judge:
        assert "--passes must be" in fails(*command(data, out, judge, "--passes", 0))
        succeeds(*command(data, out, judge, "--passes", 2))
    # A verdict is never asked for twice.
    assert len(judge.asked) > 1.5 * len(made[2].asked)
    assert "--passes 2 from 150 rows" in json.loads(out.read_text())["origin"]


def test_a_run_that_was_cut_off_resumes_to_the_same_profile(made, tmp_path):
    out, data = tmp_path / "profile.json", documents(tmp_path)
    out.write_text("precious")
    with JudgeServer(
        lambda material: 401 if len(judge.asked) > 300 else no_long_documents(material)
    ) as judge:
        assert "401" in fails(*command(data, out, judge)) and out.read_text() == "precious"
        judge.decide, judge.asked = no_long_documents, []
        succeeds(*command(data, out, judge))
        assert len(judge.asked) <= len(made[2].asked) - 290
    assert out.read_text() == made[0].read_text()


def test_a_file_as_people_save_it_and_a_judge_that_stumbles_change_nothing(made, tmp_path):
    lines = documents(tmp_path).read_text().replace("\n", "\r\n\r\n")
    (tmp_path / "saved.JSONL.GZ").write_bytes(gzip.compress(("\ufeff" + lines).encode()))

    def stumbles(material):
        first_time = judge.asked.count(material) == 1
        return (
            [429, 503][len(judge.asked) % 2]
            if first_time and len(judge.asked) < 40
            else no_long_documents(material)
        )

    with JudgeServer(stumbles) as judge:
        succeeds(*command(tmp_path / "saved.JSONL.GZ", tmp_path / "out.json", judge))
    assert (tmp_path / "out.json").read_text().replace("saved.JSONL.GZ", "documents.jsonl") == made[
        0
    ].read_text()


def test_an_unreadable_verdict_is_counted_and_never_taken_as_faithful(tmp_path):
    out = tmp_path / "out.json"

    def mumbles(material):
        return (
            "Looks fine to me."
            if zlib.crc32(material["response"].encode()) % 9 == 0
            else no_long_documents(material)
        )

    with JudgeServer(mumbles) as judge:
        succeeds(*command(documents(tmp_path), out, judge))
        assert json.loads(out.read_text())["results"]["verdicts dropped"] >= len(judge.asked) // 15
    with JudgeServer(lambda _: verdict(["not in the response"])) as judge:
        error = fails(*command(documents(tmp_path, 30), tmp_path / "none.json", judge))
    assert "verdicts could not be read" in error and not (tmp_path / "none.json").exists()


def test_labels_that_nothing_predicts_give_no_profile(tmp_path):
    def coin(material):
        return verdict([material["response"]] * (zlib.crc32(json.dumps(material).encode()) % 2))

    with JudgeServer(coin) as judge:
        error = fails(*command(documents(tmp_path, 700), tmp_path / "out.json", judge, "--preset", "paper"))
    assert "AUROC is 0." in error and not (tmp_path / "out.json").exists()


def test_with_nothing_to_gain_the_mode_is_detect(tmp_path):
    """The verdict depends on the document alone, so no edit can change it."""
    rows = [{"prompt": f"{i} " + "ab"[i % 2] * 40} for i in range(150)]

    def by_document(material):
        return verdict([material["response"]] * material["document"].endswith("a"))

    with JudgeServer(by_document) as judge:
        result = game(*command(write(tmp_path / "rows.jsonl", rows), tmp_path / "out.json", judge))
    assert "no setting beat plain decoding" in result.stderr, result.stderr
    assert json.loads((tmp_path / "out.json").read_text())["defaults"]["mode"] == "detect"


def test_the_papers_preset_has_its_detector_and_settings(tmp_path):
    rows = [{"context": f"{i} " + "ab"[i % 2] * (20 + 200 * (i % 2))} for i in range(150)]
    with JudgeServer(lambda m: verdict([m["response"]] * m["document"].endswith("a"))) as judge:
        succeeds(
            *command(write(tmp_path / "rows.jsonl", rows), tmp_path / "out.json", judge, "--preset", "paper")
        )
    profile = json.loads((tmp_path / "out.json").read_text())
    assert (len(profile["detector"]["weights"]), profile["learned_edit"]) == (8, None)
    assert [profile["defaults"][key] for key in ("mode", "prior", "lambda")] == ["edit", "decay", 0.9]


@pytest.mark.parametrize("labelled", [True, False])
def test_written_responses_add_a_detector_to_a_profile(tmp_path, labelled):
    rng, rows = random.Random(2), []
    for _ in range(100):
        response = "é" * 8 + rng.choice(["77777777", "nonsense"]) + "and more"
        spans = {"spans": [[8, 16]] if "7" in response else []} if labelled else {}
        rows.append({"prompt": text(rng, 8), "response": response} | spans)
    base, out = import_lens(MODELS / "qwen2", tmp_path), tmp_path / "out.json"
    with JudgeServer(no_digits) as judge:
        succeeds(*command(write(tmp_path / "rows.jsonl", rows), out, judge, "--profile", base))
        assert bool(judge.asked) != labelled
    profile = json.loads(out.read_text())
    assert profile["results"]["response chunk AUROC"] > 0.95
    assert profile["detector"] == json.loads(base.read_text())["detector"]
    with Server(*MODEL, "--profile", out) as server:
        for prompt in {"prompt": text(rng, 8)}, {"messages": user(text(rng, 8))}:
            reply = server.ask(**prompt, response="é" * 8 + "77777777" + "nonsense", game={"sources": True})
            assert [chunk["text"] for chunk in reply["game"]["chunks"] if chunk["flagged"]] == ["77777777"]


def test_rows_to_answer_add_source_heads_to_a_profile_and_nothing_else(tmp_path):
    base, out = import_lens(MODELS / "qwen2", tmp_path), tmp_path / "out.json"
    with JudgeServer() as judge:
        succeeds(*command(documents(tmp_path, 30), out, judge, "--profile", base))
        assert not judge.asked
    before, after = json.loads(base.read_text()), json.loads(out.read_text())
    assert {key for key in after if after[key] != before[key]} - {"results", "model"} == {
        "origin",
        "data",
        "source_heads",
    }


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"context": 5}, "context: invalid type"),
        ({"context": " "}, "context is empty"),
        ({"question": "Why?"}, "needs context, prompt or messages"),
        ({"context": "a", "question": "b", "answers": "c"}, "answers: invalid type"),
        ({"context": "a", "question": "b", "answer": "c"}, "give answers"),
        ({"context": "a", "question": "b", "answers": []}, "answers must hold"),
        ({"context": "a", "Question": "b"}, 'must be spelt "question"'),
        ({"messages": [{"role": "user"}]}, "messages[0]"),
        ({"prompt": "a", "response": "é", "spans": [[0, 2]]}, "spans[0] is 0 to 2"),
        ({"context": "word " * 5000}, "maximum context length"),
        ({"prompt": "a", "response": "word " * 5000, "spans": []}, "maximum context length"),
    ],
)
def test_a_bad_row_is_reported_before_any_work(tmp_path, row, words):
    data = documents(tmp_path, 30)
    good = [{"prompt": f"{i}", "response": "b"} for i in range(20)] if "response" in row else []
    data.write_text(data.read_text() + "".join(json.dumps(row) + "\n" for row in [row, *good]))
    with JudgeServer() as judge:
        error = fails(*command(data, tmp_path / "out.json", judge))
        assert f"{data}, line 31" in error and words in error and not judge.asked


def test_the_output_is_checked_first(tmp_path):
    data = documents(tmp_path, 30)
    with JudgeServer() as judge:
        assert "would be lost" in fails(*command(data, data, judge))
        assert "does not exist" in fails(*command(data, tmp_path / "no" / "out.json", judge))
        assert "different documents" in fails(*command(documents(tmp_path, 5), tmp_path / "out.json", judge))
