"""The base of every TOML table and stored record."""

from pydantic import BaseModel, ConfigDict


class Table(BaseModel):
    """A TOML table. A misspelt key is an error, not a silent default."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, str_strip_whitespace=True)
