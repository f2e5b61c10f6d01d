import socket
import ssl
import subprocess

import pytest

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.service.config import Setup, load_config
from nnunet_pelvic.service.status import status

SETTINGS = 'state = "state"\nmodel = "m"\nallow = ["CT1"]\nsend_to = "TPS@127.0.0.1:104"\n'


def test_only_listed_senders_get_in(clinic):
    with clinic.node(allow=["CT1", "CT2@127.0.0.2", "CT3@127.0.0.1"]):
        for title, called, welcome in [
            ("CT1", "NNUNET_PELVIC", True),
            ("CT3", "NNUNET_PELVIC", True),
            ("CT2", "NNUNET_PELVIC", False),
            ("STRANGER", "NNUNET_PELVIC", False),
            ("CT1", "ANOTHER", False),
        ]:
            with clinic.association(title, called=called) as association:
                assert association.is_established == welcome, title


def test_associations_are_limited(clinic):
    with clinic.node(max_associations=1), clinic.association() as first, clinic.association() as second:
        assert first.is_established and not second.is_established


@pytest.mark.parametrize(("rows", "answer"), [(2**10, 0xC000), (2**16 - 1, None)])
def test_a_large_object_is_refused_and_a_huge_one_cut_off(clinic, rows, answer):
    image = clinic.slices()[0]
    image.Rows, image.PixelData = rows, bytes(rows * image.Columns * 2)
    with clinic.node(max_object_mb=0.01):
        assert clinic.send([image]) == [answer]
    assert not list(clinic.state.rglob("*.dcm"))


def test_slices_are_limited(clinic):
    with clinic.node(max_slices=10):
        assert clinic.send(clinic.slices()) == [0] * 10 + [0xA700] * 2
        clinic.job("receiving", "refused")


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_uids_do_not_become_paths(clinic):
    image = clinic.slices()[0]
    image.SeriesInstanceUID, image.SOPInstanceUID = "../../series", "../../slice"
    with clinic.node():
        clinic.send([image])
    (stored,) = (file for file in clinic.folder.rglob("*.dcm") if "scanner" not in file.parts)
    assert stored.parent == clinic.state / "images" / status(clinic.state)[0].id


def test_tls_carries_both_directions_and_needs_a_certificate(clinic):
    certificate, key = clinic.folder / "node.pem", clinic.folder / "node.key"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([clinic.tool("openssl"), *request.split(), *names], check=True, capture_output=True)
    client, server, nameless = map(
        ssl.SSLContext, (ssl.PROTOCOL_TLS_CLIENT, ssl.PROTOCOL_TLS_SERVER, ssl.PROTOCOL_TLS_CLIENT)
    )
    for context in (client, server, nameless):
        context.load_verify_locations(certificate)
        context.verify_mode = ssl.CERT_REQUIRED
        if context is not nameless:
            context.load_cert_chain(certificate, key)
    clinic.start_planning_system(server)
    with clinic.node(tls={"certificate": certificate, "key": key, "authority": certificate}):
        for context in (None, nameless):
            with clinic.association(tls=context) as association:
                assert not association.is_established
        with socket.create_connection(("127.0.0.1", clinic.port)):  # a silent client holds up nobody
            clinic.send(clinic.slices(), tls=client)
        clinic.job("sent")
    assert clinic.sizes() == [12]


def test_a_settings_file_is_read_from_its_own_folder_and_defaults_to_loopback(tmp_path):
    (file := tmp_path / "node.toml").write_text(SETTINGS + "port = 104")
    config = load_config(file, port=105, host=None)
    assert (config.state, config.port, config.host) == (tmp_path / "state", 105, "127.0.0.1")


def test_a_rule_takes_a_list_of_models_and_a_template_by_name_or_path(tmp_path):
    rules = 'rules = [{match = {Modality = "CT"}, model = ["a", "b"], template = "t.toml"}]\n'
    (file := tmp_path / "node.toml").write_text(SETTINGS + rules + 'template = "prostate-cancer"')
    assert load_config(file).setups == [
        Setup((tmp_path / "m",), "prostate-cancer"),
        Setup((tmp_path / "a", tmp_path / "b"), tmp_path / "t.toml"),
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("allow", "alow", r"alow is no known key \(did you mean allow"),
        ('["CT1"]', "[]", "allow="),
        ('"m"', '["a", 5]', r"file: model: it takes one path in quotes, not 5\. Correct"),
        ('"m"', "[]", "file: model: .*at least 1"),
        ('model = "m"', 'rules = [{match = {Modality = "CT"}, model = [5]}]', "file: model of rule 1: it takes one"),
        ('model = "m"', 'template = "t"\nrules = [{match = {Modality = "CT"}, model = "m"}]', "give it in each rule"),
        ('model = "m"', 'model = "m"\nholes = "round"', "holes: .*'keyholes', 'nested' or 'xor'"),
        ("CT1", "A_TITLE_THAT_IS_TOO_LONG", "16"),
        (":104", "", "AET@HOST:PORT"),
        ('"m"', r'"C:\new"', "single quotes"),
        ('model = "m"', 'rules = [{match = {BodyPart = "PELVIS"}, model = "m"}]', "no DICOM keyword"),
        ('model = "m"', 'model = "m"\nformat_version = 2', "format_version"),
    ],
)
def test_bad_settings_are_named(tmp_path, old, new, message):
    (file := tmp_path / "node.toml").write_text(SETTINGS.replace(old, new))
    with pytest.raises(InputError, match=message):
        load_config(file)
