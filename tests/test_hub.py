"""Checkpoints and exports on the Hub."""

import pytest

from optimum_neuron_nxd import NeuronError, NeuronModelForCausalLM
from tests import tiny
from tests.hub import TOKEN

REPOSITORY = tiny.Tiny("team/model")


def test_revision_and_token_and_only_the_files_needed(tmp_path, hub, llama):
    tuned = tiny.checkpoint(tmp_path / "tuned", "llama", seed=1)
    for spare in ("pytorch_model.bin", "consolidated.safetensors"):
        (tuned.folder / spare).write_bytes(b"the same weights again")
    hub.add_folder("team/model", llama.folder)
    commit = hub.add_folder("team/model", tuned.folder, branch="v2")

    model = tiny.export(REPOSITORY, revision="v2", token=TOKEN)
    tiny.assert_matches(model, tuned, lengths=[5])
    assert (model.neuron_config.checkpoint_id, model.neuron_config.checkpoint_revision) == ("team/model", commit)
    assert set(hub.downloads) == {"config.json", "generation_config.json", "model.safetensors"}

    hub.revisions.clear()
    tiny.assert_matches(tiny.export(REPOSITORY, revision="v2", local_files_only=True), tuned, lengths=[5])


def test_an_export_loads_from_the_hub(tmp_path, hub, model, llama, caplog):
    model.save_pretrained(tmp_path / "out")
    hub.add_folder("team/model", tmp_path / "out")
    tiny.assert_matches(NeuronModelForCausalLM.from_pretrained("team/model", token=TOKEN, backend="cpu"), llama, [5])
    assert "made again" not in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [({"token": False}, "set HF_TOKEN"), ({"token": TOKEN, "revision": "v9"}, "no revision 'v9'")],
)
def test_what_cannot_be_reached(hub, llama, options, message):
    hub.add_folder("team/model", llama.folder)
    with pytest.raises(NeuronError, match=message):
        tiny.export(REPOSITORY, **options)
