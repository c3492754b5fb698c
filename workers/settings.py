"""The fleet's settings. Each can be given as a variable: BURNISH_REDIS_URL for `redis_url`."""

from typing import Any

from pydantic import ByteSize, Field, SecretStr, ValidationError, field_validator
from pydantic_core import PydanticCustomError
from pydantic_settings import BaseSettings, SettingsConfigDict

from burnish.pipeline.errors import OptionError


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="BURNISH_", env_ignore_empty=True, frozen=True)

    redis_url: SecretStr | None = None
    lease_seconds: float = Field(default=20, ge=0.5, le=3600)
    """How long a silent worker or producer counts as alive. All other intervals follow from it."""
    keep_seconds: int = Field(default=7 * 24 * 3600, ge=1)
    """How long Redis keeps a batch after its end."""
    gpu_min_bytes: ByteSize = ByteSize(8 * 2**20)
    """Sort jobs of this size or more go to the GPU queue."""
    time_limit: float = Field(default=6 * 3600, gt=0)
    memory_limit: ByteSize | None = None

    @field_validator("memory_limit")
    @classmethod
    def _has_a_unit(cls, limit: ByteSize | None) -> ByteSize | None:
        if limit is not None and limit < 2**20:
            raise PydanticCustomError("too_small", "no job fits in so few bytes; give a unit, as in 8GiB")
        return limit

    @property
    def beat_seconds(self) -> float:
        """How often leases are renewed; also how soon a running job hears that it is cancelled."""
        return min(self.lease_seconds / 10, 2)


def load_settings(**given: Any) -> Settings:
    """The settings from the environment, overridden by those of `given` that are not None."""
    try:
        return Settings(**{name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        label = f"BURNISH_{name.upper()}" if given.get(name) is None else "--" + name.replace("_", "-")
        raise OptionError(f"{label}: {problem['msg']}") from None
