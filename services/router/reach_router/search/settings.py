"""The REACH_SEARCH_* variables."""

from importlib.util import find_spec
from pathlib import Path
from typing import Self

from pydantic import HttpUrl, SecretStr, model_validator

from reach_router.search.messages import Setup
from reach_server.settings import ServiceSettings

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
_EXTRA = ("onnxruntime", "tokenizers", "huggingface_hub")


class SearchSettings(ServiceSettings):
    # A Hugging Face repository, a folder, the name of a model at `search_url`, or "off".
    search_model: str | None = None
    # The base URL of an OpenAI-compatible API, such as https://api.openai.com/v1.
    search_url: HttpUrl | None = None
    search_api_key: SecretStr = SecretStr("")
    search_cache_dir: Path = Path("~/.cache/agent-reach")

    @model_validator(mode="after")
    def _check_endpoint(self) -> Self:
        if self.search_url and not self.search_model:
            raise ValueError("REACH_SEARCH_URL needs REACH_SEARCH_MODEL, the name of a model there")
        return self

    def search_setup(self) -> Setup:
        model, why_lexical = self.search_model or DEFAULT_MODEL, ""
        if model.lower() == "off":
            model, why_lexical = "", "REACH_SEARCH_MODEL is off"
        elif not (self.search_url or all(map(find_spec, _EXTRA))):
            model, why_lexical = "", "the router has no embedder; install agent-reach-mesh[search]"
        return Setup(
            model=model,
            why_lexical=why_lexical,
            url=str(self.search_url or ""),
            api_key=self.search_api_key.get_secret_value().strip(),
            cache_dir=str(self.search_cache_dir),
            log_level=self.log_level,
        )
