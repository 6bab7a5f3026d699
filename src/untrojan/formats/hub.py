"""Models on the Hugging Face Hub."""

from pathlib import Path

from untrojan.core.errors import explained
from untrojan.formats.budget import read_config
from untrojan.formats.encoders import TOKENIZER_FILES
from untrojan.formats.names import ADAPTER_WEIGHTS, CONFIG


def download(repository: str, revision: str | None, trust_code: bool) -> Path:
    """The folder of the files that the model's library would fetch. Its name is the commit's hash."""
    from huggingface_hub import snapshot_download

    with explained(f"{repository} is not a file or folder, and the Hugging Face Hub did not give it", "check the name"):
        wanted = ["*.json", "model*.safetensors", *TOKENIZER_FILES, *ADAPTER_WEIGHTS, *(["*.py"] if trust_code else [])]
        folder = Path(snapshot_download(repository, revision=revision, allow_patterns=wanted))
        if (folder / CONFIG).is_file() and read_config(folder / CONFIG).get("transformers_weights"):
            snapshot_download(repository, revision=folder.name, allow_patterns=["*.safetensors"])
        elif not any(folder.glob("model*.safetensors")):
            snapshot_download(repository, revision=folder.name, allow_patterns=["pytorch_model*.bin"])
    return folder
