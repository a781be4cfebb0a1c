"""Importing profiles, and matching them to models."""

import json

import numpy as np
import pytest
from harness import FIXTURES, LENS, MODELS, Server, copy_model, edit_json, fails, import_lens, succeeds
from safetensors.numpy import load_file, save_file


def generate(model, profile):
    return ["generate", "--model", model, "--profile", profile, "--max-tokens", 4, "Hi"]


def shown(*args):
    return {line[:20].strip(): line[20:] for line in succeeds("profile", "show", *args).splitlines()}


def test_an_import_has_the_papers_settings_and_its_own_threshold(tmp_path):
    fields = shown(import_lens(MODELS / "llama2", tmp_path, LENS | {"threshold": 0.7}))
    assert [fields[key] for key in ("mode", "prior", "lambda", "flag_below", "learned edit")] == [
        "edit",
        "decay",
        "0.7",
        "0.7",
        "yes",
    ]
    assert "Made by game calibrate" in shown()["origin"]


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("profile-format-*.json")), ids=lambda path: path.name)
def test_stored_profiles_still_open_and_fit_their_model(path):
    assert shown(path)["detectors"].startswith("1 for plain attention, 1 for edits")
    game = json.loads(succeeds(*generate(MODELS / "llama2", path), "--json", "--mode", "steer"))["game"]
    # The detector stored for this edit has only an intercept, of 1.
    assert [chunk["score"] for chunk in game["chunks"]] == [pytest.approx(0.731059)]
    if shown(path)["format"] == "1":
        assert "answers" not in game and not game["chunks"][0]["flagged"]
    else:
        # Its answer's is -1, and this mode has a `flag_below` of its own.
        assert (
            game["answers"] == [{"choice": 0, "score": pytest.approx(0.2689414)}]
            and game["chunks"][0]["flagged"]
        )


def test_source_heads_come_with_format_3_and_are_checked(tmp_path):
    stored = [FIXTURES / f"profile-format-{format}.json" for format in (2, 3)]
    assert "game calibrate --profile" in fails(*generate(MODELS / "llama2", stored[0]), "--sources")
    reply = json.loads(succeeds(*generate(MODELS / "llama2", stored[1]), "--sources", "--json"))
    assert [(source["start"], source["end"]) for source in reply["game"]["chunks"][0]["sources"]] == [(0, 2)]
    for heads in [8], [2, 1], [1, 1]:
        edit_json(profile := import_lens(MODELS / "llama2", tmp_path), source_heads=heads)
        assert "source_heads must ascend" in fails("profile", "show", profile)


def test_neighbours_come_with_format_4_and_are_checked(tmp_path):
    scores = {}
    for format in 3, 4:
        stored = FIXTURES / f"profile-format-{format}.json"
        with Server("--model", MODELS / "llama2", "--profile", stored) as server:
            chunks = server.ask(prompt="Hi", response="one two three four " * 4)["game"]["chunks"]
            scores[format] = {round(chunk["score"], 4) for chunk in chunks}
    # They have only an intercept, of -2.
    assert scores[4] == {0.1192} != scores[3]
    profile = json.loads(stored.read_text())
    profile["response_detector"]["neighbours"]["weights"].pop()
    (path := tmp_path / "short.json").write_text(json.dumps(profile))
    assert "neighbours needs 4 weights" in fails("profile", "show", path)


def test_with_no_profile_nothing_is_served_as_guarded():
    error = fails("serve", "--model", MODELS / "chain", "--port", 0)
    assert "game calibrate" in error and "--mode off" in error
    with Server("--model", MODELS / "chain", "--mode", "off") as server:
        assert "game" not in server.ask(prompt="A")
        assert server.post(prompt="A", game={"mode": "detect"}).json()["error"]["param"] == "game.mode"


@pytest.mark.parametrize("part", ["config", "chat template", "weights"])
def test_another_models_profile_needs_allow_transfer(tmp_path, part):
    profile, model = (
        import_lens(MODELS / "llama2", tmp_path),
        copy_model("llama2", tmp_path, transformers_version="9"),
    )
    tensors = load_file(model / "model.safetensors")
    save_file(
        {name: tensor.astype(np.float32) for name, tensor in tensors.items()}, model / "model.safetensors"
    )
    succeeds(*generate(model, profile))

    if part == "config":
        edit_json(model / "config.json", rms_norm_eps=1e-3)
    elif part == "chat template":
        (model / "chat_template.jinja").write_text("{{ messages[0].content }}")
    else:
        tensors["model.layers.1.self_attn.v_proj.weight"] *= 1.1
        save_file(tensors, model / "model.safetensors")
    assert f"differs in its {part}" in fails(*generate(model, profile))
    succeeds(*generate(model, profile), "--allow-transfer")
    succeeds(*generate(model, profile), "--random-weights")


def test_transfer_needs_the_same_shape(tmp_path):
    profile, model = (
        import_lens(MODELS / "llama2", tmp_path),
        copy_model("llama2", tmp_path, num_hidden_layers=1),
    )
    assert "the model has 1 layers of 4 heads" in fails(*generate(model, profile), "--allow-transfer")


def test_importing_needs_only_a_config(tmp_path):
    (tmp_path / "config.json").write_bytes((MODELS / "llama2" / "config.json").read_bytes())
    profile = import_lens(tmp_path, tmp_path, LENS | {"edit": None})
    assert shown(profile)["fingerprint of"] == "config"
    succeeds(*generate(MODELS / "llama2", profile))
    assert "no learned edit" in fails(*generate(MODELS / "llama2", profile), "--prior", "learned")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"weights": [1] * 7}, "weights has 7 numbers"),
        ({"weights": [1e99] * 8}, "finite"),
        ({"intercept": "0"}, "intercept"),
        ({"threshold": 2}, "threshold"),
        ({"edit": [[[0] * 4] * 4]}, "edit must have 2 layers of 4 heads"),
        ({"edit": [[[0] * 3] * 4] * 2}, "edit[0][0]"),
        ({"Edit": []}, "Edit"),
    ],
)
def test_a_bad_lens_is_refused_and_nothing_is_overwritten(tmp_path, change, words):
    lens, out = tmp_path / "lens.json", tmp_path / "out.json"
    lens.write_text(json.dumps(LENS | change))
    out.write_text("precious")
    error = fails("profile", "import", lens, "--model", MODELS / "llama2", "--out", out)
    assert words in error and str(lens) in error and out.read_text() == "precious"


def test_a_lens_is_not_imported_over_itself(tmp_path):
    import_lens(MODELS / "llama2", tmp_path)
    lens = tmp_path / "lens.json"
    assert "would be lost" in fails("profile", "import", lens, "--model", MODELS / "llama2", "--out", lens)


def test_a_file_that_is_not_a_profile_says_what_it_is(tmp_path):
    profile = import_lens(MODELS / "llama2", tmp_path)
    assert "game profile import" in fails("profile", "show", tmp_path / "lens.json")
    edit_json(profile, format=99)
    assert "format 99" in fails("profile", "show", profile)
