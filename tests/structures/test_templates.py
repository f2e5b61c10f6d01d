import pytest

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.structures.loading import built_in_templates, load_protocol, load_template
from nnunet_pelvic.structures.received import received_protocol
from nnunet_pelvic.structures.sources import require_known_sources
from nnunet_pelvic.structures.template import Template

PELVIS = load_protocol("pelvis")


def template(*entries):
    return Template.model_validate({"structures": entries})


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ('{name="A", from=["B"]}, {name="B", from=["C"]}, {name="C", from=["A"]}', "cycle: . needs . needs . needs ."),
        ('{name="A", minus=["B"]}, {name="B", from=["Rectum"]}', "A needs B, which comes after it"),
        ('{name="Bowel_Small_PRV_05"}, {name="Bowel_Small_PRV_07"}', "PRV_05' and 'Bowel_Small_PRV_07' clash"),
        ('{name="PTV"}, {name="ptv"}', "clash"),
        ('{name="A", margin=5}', r"margin of structure 1 \(A\) is no known key \(did you mean margin_mm"),
        ('{name="A", margin_mm="5 mm"}', r"margin_mm of structure 1 \(A\): '5 mm' must be a number"),
        ('{name="A", margin_mm=[1, 2, 3]}', "or a table such as"),
        ('{name="A", margin_mm=nan}', "must be a number"),
        ('{name="A", margin_mm={lateral=3}}', "known: left, right"),
        ('{name="A", wall_mm=0}', "wall_mm of structure 1"),
        ('{name="A", from=[], margin_mm=3}', "nothing to derive it from"),
        ('{name="A", from=[""]}', "names no structure"),
        ('{name="A", kind="external"}, {name="B", kind="EXTERNAL"}', "A and B are each EXTERNAL"),
    ],
)
def test_a_faulty_template_is_refused_with_its_entry(tmp_path, entries, cause):
    (tmp_path / "t.toml").write_text(f"structures = [{entries}]")
    with pytest.raises(InputError, match=cause):
        load_template(tmp_path / "t.toml")


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "t.toml").write_text('format_version = 2\nstructures = [{name="A", smooth=1}]')
    with pytest.raises(InputError, match="upgrade"):
        load_template(tmp_path / "t.toml")


def test_a_file_from_notepad_reads_the_same(tmp_path):
    text = built_in_templates()["prostate-cancer"].read_text().replace('["Bladder"]', '" Bladder"')
    (tmp_path / "t.toml").write_bytes(text.replace("\n", " \r\n").encode("utf-8-sig"))
    assert load_template(tmp_path / "t.toml") == load_template("prostate-cancer")


def test_a_name_pasted_from_a_word_processor_means_the_entry_that_was_typed():
    first, second = template({"name": "Tarm ö"}, {"name": "B", "from": "Tarm\xa0o\u0308"}).structures
    assert second.parts == (first.name,)


@pytest.mark.parametrize(
    ("name", "protocol"),
    [
        ("anal-cancer", "pelvis"),
        ("prostate-cancer", "male-pelvis"),
        ("prostate-cancer", "male-pelvis-general"),
        ("head-neck-cancer", "head-neck"),
        ("head-neck-cancer", "head-neck-general"),
    ],
)
def test_a_built_in_template_gets_all_it_needs_from_its_protocols(name, protocol):
    loaded, protocols = load_template(name), [load_protocol(protocol)]
    require_known_sources(loaded, protocols)
    needed = {entry.name for entry in loaded.structures if not (entry.optional or entry.is_blank)}
    assert needed - {spec.name for spec in received_protocol(loaded, protocols).structures} <= {"External", "PTV"}
    assert max(len(entry.name) for entry in loaded.structures) <= 16


@pytest.mark.parametrize(
    ("source", "models", "cause"),
    [
        ("Rectumm", 1, "PRV needs 'Rectumm', which is no earlier entry .* Did you mean Rectum?"),
        ("Rectum", 2, 'more than one model draws. Write "1:Rectum" or "2:Rectum"'),
        ("pelvis:Rectum", 2, "more than one model"),
        ("2:Rectum", 1, "no such model"),
        ("Parotid_L", 1, "takes none of these structures"),
    ],
)
def test_a_source_that_cannot_be_told_is_refused(source, models, cause):
    with pytest.raises(InputError, match=cause):
        require_known_sources(template({"name": "PRV", "from": source, "margin_mm": 3}), [PELVIS] * models)


def test_what_only_some_patients_have_is_no_mistake():
    entry = {"name": "Less", "from": "2:Rectum", "minus": ["PTV_54", "Prostate", "patient:Boost", "Dose*"]}
    require_known_sources(template(entry), [PELVIS, PELVIS])


def test_the_protocol_of_what_is_received_keeps_open_ends_and_former_names():
    entries = {"name": "Darm", "from": "Bowel"}, {"name": "Darm+5", "from": "Darm", "margin_mm": 5}, {"name": "PTV"}
    protocol = received_protocol(template(*entries), [PELVIS])
    assert [(spec.name, spec.open_ends) for spec in protocol.structures] == [
        ("Darm", ("superior",)),
        ("Darm+5", ("superior",)),
    ]
    assert "Bowel" in protocol["Darm"].aliases


def test_the_command_copies_a_template_and_checks_the_copy(cli, tmp_path):
    assert cli("protocols", "anal-cancer", "-o", tmp_path / "ours.toml").status == 0
    assert load_template(tmp_path / "ours.toml") == load_template("anal-cancer")
    (tmp_path / "ours.toml").write_text((tmp_path / "ours.toml").read_text().replace("envelope_mm =", "envelop ="))
    assert (
        "is not a valid template: envelop of structure 12 (Bag_Bowel)" in cli("protocols", tmp_path / "ours.toml").err
    )
