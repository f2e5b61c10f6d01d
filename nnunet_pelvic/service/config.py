"""What a node is told, by a TOML file, by options, or by both."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from ipaddress import ip_address
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from nnunet_pelvic.schema import Table, read_toml, validated

if TYPE_CHECKING:
    from pydicom import Dataset

DEFAULT_TITLE = "NNUNET_PELVIC"
DEFAULT_PORT = 11112


def _title(text: str) -> str:
    if not re.fullmatch(r"[ -\[\]-~]{1,16}", text):
        raise ValueError(f"{text!r} is no AE title, which has 1 to 16 ASCII characters and no backslash")
    return text


def _place(value: object, info: ValidationInfo) -> object:
    """Paths in a file are relative to that file."""
    if not isinstance(value, str | Path):
        raise ValueError(f"it takes one path in quotes, not {value!r:.80}")
    if not (text := str(value).strip()) or not text.isprintable():
        raise ValueError(f"{value!r} is no path; write a Windows path in single quotes")
    return ((info.context or Path()) / Path(text).expanduser()).absolute()


def _model(value: object, info: ValidationInfo) -> object:
    """TotalSegmentator keeps its name. Anything else is a path."""
    return Path(str(value).strip()) if _is_named_model(value) else _place(value, info)


def _is_named_model(value: object) -> bool:
    from nnunet_pelvic.model.totalsegmentator import variant_named

    return isinstance(value, str | Path) and variant_named(Path(str(value).strip())) is not None


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _template(value: object, info: ValidationInfo) -> object:
    """A built-in template keeps its name. Anything else is a path."""
    from nnunet_pelvic.structures.loading import built_in_templates

    is_built_in = isinstance(value, str) and value.strip().lower() in built_in_templates()
    return value if is_built_in else _place(value, info)


Title = Annotated[str, AfterValidator(_title)]
Port = Annotated[int, Field(ge=1, le=65535)]
Place = Annotated[Path, BeforeValidator(_place)]
Models = Annotated[tuple[Annotated[Path, BeforeValidator(_model)], ...], BeforeValidator(_as_list), Field(min_length=1)]
TemplateName = Annotated[str | Path, BeforeValidator(_template)]


@dataclass(frozen=True)
class Setup:
    """What a series is contoured with: models that fill one structure set, and the template that shapes it."""

    models: tuple[Path, ...]
    template: Path | str | None = None

    @property
    def name(self) -> str:
        return " + ".join(model.name for model in self.models)


class Peer(Table):
    """Another DICOM node, written ``AET@HOST:PORT``."""

    title: Title
    host: str
    port: Port

    @model_validator(mode="before")
    @classmethod
    def _parse(cls, value: object) -> object:
        if not isinstance(value, str):
            return value
        if not (match := re.fullmatch(r"(?P<title>.+)@\[?(?P<host>[\w.:%-]+)\]?:(?P<port>\d+)", value.strip())):
            raise ValueError(f"{value!r} is not written like AET@HOST:PORT")
        return match.groupdict()

    def __str__(self) -> str:
        return f"{self.title}@{self.host}:{self.port}"


class Sender(Table):
    """Who may send, written ``AET`` or ``AET@ADDRESS``."""

    title: Title
    address: Annotated[str, AfterValidator(lambda text: str(ip_address(text)))] | None = None

    @model_validator(mode="before")
    @classmethod
    def _parse(cls, value: object) -> object:
        return dict(zip(("title", "address"), value.rsplit("@", 1), strict=False)) if isinstance(value, str) else value


class Tls(Table):
    """PEM files: this node's certificate and key, and the authority that signs its peers' certificates."""

    certificate: Place
    key: Place
    authority: Place
    incoming: bool = True
    outgoing: bool = True


class Rule(Table):
    """Series whose headers fit every pattern of `match` get `model` and `template`, or are left alone by "skip"."""

    match: dict[str, str] = Field(min_length=1)
    model: Annotated[Literal["skip"] | Models, Field(union_mode="left_to_right")]
    template: TemplateName | None = None

    @property
    def setup(self) -> Setup | Literal["skip"]:
        return "skip" if isinstance(self.model, str) else Setup(self.model, self.template)

    @field_validator("model", mode="before")
    @classmethod
    def _skip_in_any_case(cls, model: object) -> object:
        return "skip" if str(model).strip().casefold() == "skip" else model

    @field_validator("match")
    @classmethod
    def _known_keywords(cls, match: dict[str, str]) -> dict[str, str]:
        from pydicom.datadict import tag_for_keyword

        if unknown := [keyword for keyword in match if not keyword or tag_for_keyword(keyword) is None]:
            raise ValueError(f"{unknown[0]!r} is no DICOM keyword, such as BodyPartExamined or SeriesDescription")
        return match

    def fits(self, header: "Dataset") -> bool:
        for keyword, pattern in self.match.items():
            count = header[keyword].VM if keyword in header else 0
            values = header[keyword].value if count > 1 else [header[keyword].value if count else ""]
            glob = pattern.casefold().replace("[", "[[]")
            if not any(fnmatchcase(str(value).strip().casefold(), glob) for value in values):
                return False
        return True


class Endpoint(Table):
    """This program's own side of a DICOM connection."""

    ae_title: Title = DEFAULT_TITLE
    port: Port = DEFAULT_PORT
    tls: Tls | None = None
    max_object_mb: PositiveFloat = 200
    max_associations: PositiveInt = 8
    min_free_gb: NonNegativeFloat = 1


class NodeConfig(Endpoint):
    """The settings of ``serve``; docs/reference/node.md describes each."""

    format_version: Literal[1] = 1
    state: Place
    model: Models | None = None
    template: TemplateName | None = None
    rules: tuple[Rule, ...] = ()
    device: str | None = None
    orientation: str | None = None
    holes: Literal["keyholes", "nested", "xor"] = "keyholes"
    host: str = Field("127.0.0.1", min_length=1)
    allow: tuple[Sender, ...] = ()
    send_to: Peer | None = None
    watch: Place | None = None
    import_folder: Place | None = None
    send_quality_page: bool = False
    quiet_seconds: PositiveFloat = 30
    give_up_minutes: PositiveFloat = 60
    retry_seconds: PositiveFloat = 2
    attempts: PositiveInt = 10
    keep_days: PositiveFloat = 7
    keep_contours_days: PositiveFloat = 90
    max_slices: PositiveInt = 3000

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not self.setups:
            raise ValueError("there is no model; give -m MODEL, or rules")
        if self.template and not self.model:
            raise ValueError("this template goes with the default model, and there is none; give it in each rule")
        if not self.allow and not self.watch:
            raise ValueError("nothing can arrive; give --allow AET for each sender, or --watch DIR")
        if not self.send_to and not self.import_folder:
            raise ValueError("results have nowhere to go; give --send-to AET@HOST:PORT, or --import-folder DIR")
        if self.watch and self.state.resolve().is_relative_to(self.watch.resolve()):
            raise ValueError("the state folder lies in the watched folder; keep them apart")
        return self

    @property
    def default(self) -> Setup | None:
        return Setup(self.model, self.template) if self.model else None

    @property
    def setups(self) -> list[Setup]:
        choices = (self.default, *(rule.setup for rule in self.rules))
        return list(dict.fromkeys(choice for choice in choices if isinstance(choice, Setup)))

    def setup_for(self, header: "Dataset") -> Setup | Literal["skip"] | None:
        """What the first rule that fits says; otherwise the default, if there is one."""
        return next((rule.setup for rule in self.rules if rule.fits(header)), self.default)


def _from_here(value: object) -> object:
    """A path among the options is relative to the working folder, and not to the file."""
    if isinstance(value, list | tuple):
        return [_from_here(entry) for entry in value]
    return value.expanduser().absolute() if isinstance(value, Path) and not _is_named_model(value) else value


def load_config(file: Path | str | None = None, **options: Any) -> NodeConfig:
    """The settings in `file`, where `options` other than None do not replace them."""
    path = Path(file) if file else None
    values = read_toml(path, "Correct it; a Windows path needs single quotes.") if path else {}
    given = {name: _from_here(value) for name, value in options.items() if value is not None}
    return validated(NodeConfig, values | given, path)
