from tercet.cluster.download import has_encoder
from tercet_core.models.family import family_of
from tests.cluster.test_download import fetch  # noqa: F401 (a fixture)


def test_the_three_folders_of_a_vila_are_fetched_and_no_others(fetch):  # noqa: F811
    folder = fetch("nvila", {"runs/state.json": "{}", "llm/pytorch_model.bin": ""})
    family = family_of(folder)
    assert [file.parent.name for file in family.files(folder)] == ["llm", "vision_tower", "mm_projector"]
    assert has_encoder(folder) and family.processor(folder).tokenizer.chat_template
    assert not (folder / "runs").exists() and not (folder / "llm/pytorch_model.bin").exists()
