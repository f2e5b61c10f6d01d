import pytest

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.structures.loading import built_in_protocols, built_in_templates, load_protocol
from nnunet_pelvic.structures.protocol import Protocol


@pytest.fixture
def load(tmp_path):
    def load(text: str, encoding: str = "utf-8") -> Protocol:
        (tmp_path / "own.toml").write_bytes(text.encode(encoding))
        return load_protocol(tmp_path / "own.toml")

    return load


def structures(*tables: str) -> str:
    return "structures = [" + ", ".join(f"{{{table}}}" for table in tables) + "]\n"


def test_the_built_in_protocols_have_the_papers_numbers_of_structures():
    assert {name: len(load_protocol(name).structures) for name in built_in_protocols()} == {
        "pelvis": 10,
        "pelvis-general": 11,
        "male-pelvis-general": 8,
        "male-pelvis": 11,
        "head-neck-general": 8,
        "head-neck": 19,
        "abdomen": 12,
    }


@pytest.mark.parametrize("name", built_in_protocols())
def test_a_built_in_protocol_survives_being_stored(name):
    protocol = load_protocol(name)
    assert Protocol.model_validate(protocol.model_dump(mode="json", exclude_none=True)) == protocol


@pytest.mark.parametrize("name", built_in_protocols())
def test_the_structures_of_a_built_in_protocol_differ_in_colour(name):
    colors = [spec.color for spec in load_protocol(name).structures]
    assert len(set(colors) - {None}) == len(colors)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (structures('name="A"', 'name="a"'), r"'a' \(name\) and 'A'"),
        (structures('name="A", aliases=["x y"]', 'name="B", aliases=["X_Y"]'), "aliases of B"),
        (structures('name="Lens_L"', 'name="B", aliases=["Left lens"]'), "aliases of B"),
        (structures('name="Lens_L", aliases=["Lens right"]'), "mixes the sides"),
        (structures('name="A", union_of=["B"]'), "union_of of A has 'B'"),
        (structures('name="A", overlaps=["B"]'), "overlaps of A has 'B'"),
        (structures('name="A", union_of=["B"]', 'name="B", union_of=["A"]'), "union_of goes in a circle"),
        (structures('name="A", union_of=["A"]'), "union_of goes in a circle"),
        (structures('name="A"') + 'refine = {structures=["B"]}', "refine.structures has 'B'"),
        (structures('name="A"') + 'refine = {structures=["A"], landmarks=["B"]}', "refine.landmarks has 'B'"),
        (structures('name="A", kind="liver"'), r"kind of structure 1 \(A\)"),
        (structures('name="A", color="red"'), "color of structure 1"),
        (structures('name="A", color=[0, 0, 256]'), "color of structure 1"),
        (structures('name="A", colour="#000000"'), "did you mean color"),
        (structures('name="A", open_ends=["top"]'), "open_ends of structure 1"),
        (structures('name="Background"'), "reserves"),
        (structures('name="ignore"'), "reserves"),
        (structures("name='A\\B'"), "backslash"),
        (structures('name="Seventeen_letters"'), "name of structure 1.*16"),
        (structures('name="External", outline=true'), "at least one must be something else"),
        (structures('name="A"') + "recipe = {patch=[1, 2]}", "recipe.patch has too few"),
        ("format_version = 2\nnovelty = 1\n" + structures('name="A"'), "format_version is 2.*upgrade"),
        ("", "structures is missing"),
        ('[structures]\nname = "A"', "structures: .*list"),
        ("name = pelvis", "not valid TOML.*line 1"),
        ("#" * 300_000, "larger than"),
    ],
    ids=lambda value: value[:40],
)
def test_a_faulty_protocol_is_refused_by_field(load, text, message):
    with pytest.raises(InputError, match=f"own.toml.*{message}"):
        load(text)


@pytest.mark.parametrize(
    "names",
    [
        ("Hip_L", "Hip_R"),
        ("LeftHip", "RightHip"),
        ("HIPL", "HIPR"),
        ("lt hip", "rt hip"),
        ("Anca_Sx", "Anca_Dx"),
        ("Hanche G", "Hanche D"),
        ("leftovary",),
        ("parotidl",),
    ],
)
def test_sides_are_never_mirrored(load, names):
    with pytest.raises(InputError, match=r"recipe\.mirror"):
        load(structures(*(f'name="{name}"' for name in names)) + 'recipe = {mirror=["left-right"]}')


def test_midline_organs_can_be_mirrored(load):
    names = ("Vertebra_L5", "BoneMarrow^LS", "Bowel_Large", "Rectum", "Larynx", "Sinus")
    assert not load(structures(*(f'name="{name}"' for name in names)) + 'recipe = {mirror=["left-right"]}').has_sides


def test_a_colour_can_be_hexadecimal(load):
    assert load(structures('name="A", color="#FF8001"'))["A"].color == (255, 128, 1)


def test_a_union_is_open_where_a_part_is(load):
    protocol = load(structures('name="All", union_of=["A"]', 'name="A", open_ends="superior"'))
    assert protocol["All"].open_ends == ("superior",)


def test_dropping_an_inner_union_keeps_its_parts_in_the_outer_one(load):
    protocol = load(structures('name="A", union_of=["B"]', 'name="B", union_of=["C"]', 'name="C"'))
    assert protocol.without(["B"])["A"].union_of == ("C",)


def test_a_file_from_notepad_reads_the_same(load):
    assert load(built_in_protocols()["pelvis"].read_text().replace("\n", "\r\n"), "utf-8-sig") == load_protocol(
        "pelvis"
    )


def test_another_encoding_is_refused_by_name(load):
    with pytest.raises(InputError, match="UTF-8"):
        load(structures('name="Urinblåsa"'), "cp1252")


def test_an_unknown_protocol_lists_the_known_ones():
    with pytest.raises(InputError, match=r"'pelvic'.*male-pelvis"):
        load_protocol("pelvic")


def test_the_command_lists_every_protocol(cli):
    assert [line.split()[0] for line in cli("protocols").out.splitlines()] == [
        *built_in_protocols(),
        *built_in_templates(),
    ]


def test_a_printed_protocol_loads(cli, load):
    assert load(cli("protocols", "head-neck").out) == load_protocol("head-neck")
