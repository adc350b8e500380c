"""The base class of the configuration's sections."""

from pydantic import BaseModel, ConfigDict


class ConfigSection(BaseModel):
    """An immutable group of settings that rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)
